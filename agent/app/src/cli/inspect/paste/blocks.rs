//! The stretches of a paste between prompts, fences, and the other lines that terminals and tickets put around a file.

use std::borrow::Cow;

use anyhow::Result;

use super::lines::{self, Margin};
use super::{Excerpt, add};
use crate::cli::inspect::kubelet::flags;
use crate::text;

const FENCE: &str = "```";
const MAX_PROMPT_BYTES: usize = 200;

/// The prompt that the line begins with, up to its sign. A bare `#` is left to be a comment.
fn prompt(line: &str) -> Option<&str> {
    let is_sign =
        |(at, sign): &(usize, &str)| line[at + sign.len()..].chars().next().is_none_or(|next| next == ' ');
    let (at, sign) = line.match_indices(['$', '#', '%', '>', '❯', '➜']).find(is_sign)?;
    let lead = &line[..at];
    let is_data =
        lead.contains(": ") || lead.contains(['=', '"', '\'', ',', '{']) || lead.starts_with(['-', '#']);
    let names_place = lead.contains(['@', '~', '/', '\\']);
    let names_shell = matches!(sign, "$" | "#") && !lead.ends_with([' ', ']']);
    let is_prompt = match lead {
        "" => sign != "#",
        _ => {
            !is_data && at < MAX_PROMPT_BYTES && lead.split(' ').count() <= 5 && (names_place || names_shell)
        }
    };
    is_prompt.then(|| &line[..at + sign.len()])
}

/// Markdown's and Jira's fences, the headings of `head` and `kubectl describe`, and HTML's folds.
fn is_divider(line: &str) -> bool {
    let starts = [FENCE, "~~~", "{code", "{noformat}", "==> ", "<pre>", "</pre>", "<details", "</details>"];
    let is_rule = |letter| line.len() > 3 && line.chars().all(|each| each == letter);
    starts.iter().any(|start| line.starts_with(start)) || is_rule('-') || is_rule('=') || line == "EOF"
}

/// The line that will end a here-document, or a part of a MIME message, which this line announces.
fn announced_end(line: &str) -> Option<String> {
    let word = |text: &str| Some(text.split(['"', '\'', ' ', ';']).find(|word| !word.is_empty())?.to_owned());
    match line.split_once("boundary=") {
        Some((_, boundary)) => word(boundary).map(|boundary| format!("--{boundary}")),
        None => word(line.split_once("<<")?.1.trim_start_matches('-'))
            .filter(|tag| tag.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_')),
    }
}

/// Takes off the marks of a quotation, which are also a shell's prompt within a here-document.
fn unquoted(mut line: &str) -> &str {
    while let Some(rest) = line.strip_prefix("> ").or(line.strip_prefix('>')) {
        line = rest;
    }
    line
}

#[derive(Default)]
struct Splitter<'a> {
    blocks: Vec<Excerpt>,
    open: Excerpt,
    margin: Margin,
    last_prompt: Option<&'a str>,
    /// The line that ends the here-document or the MIME part that was last announced.
    end: Option<String>,
}

impl<'a> Splitter<'a> {
    /// The next block begins at this line.
    fn cut(&mut self, number: usize) -> Result<()> {
        self.margin = Margin::default();
        let mut ended = std::mem::replace(&mut self.open, Excerpt::empty_at(number));
        // zsh marks a missing final newline with a percent sign.
        let unmarked = ended.text.trim_end().strip_suffix('%');
        if let Some(text) = unmarked.filter(|text| !text.ends_with(|last: char| last.is_ascii_digit())) {
            ended.text.truncate(text.len());
        }
        if ended.text.trim().is_empty() { Ok(()) } else { add(&mut self.blocks, ended) }
    }

    fn take(&mut self, mut line: &'a str, number: usize) -> Result<()> {
        // In a chat, a fence stands on the first or the last line of what it holds.
        if let Some(first) = line.strip_prefix(FENCE).filter(|first| text::is_content(first)) {
            self.cut(number)?;
            line = first;
        }
        if let Some(last) = line.strip_suffix(FENCE).filter(|last| last.contains([':', '}'])) {
            self.open.push_line(last);
            return self.cut(number + 1);
        }
        // After a file with no final newline, the next prompt is on the file's last line.
        let glued = self.last_prompt.and_then(|prompt| line.find(prompt));
        if let Some((last, rest)) = glued.filter(|at| *at > lines::indent(line)).map(|at| line.split_at(at)) {
            self.open.push_line(last);
            self.cut(number)?;
            line = rest;
        }
        let is_yaml =
            self.margin.encloses(line) || lines::is_blank_or_comment(line) || lines::key(line).is_some();
        if is_yaml || !self.cut_if_boundary(line.trim(), number)? {
            self.open.push_line(line);
        }
        Ok(())
    }

    /// Returns whether the line was one.
    fn cut_if_boundary(&mut self, line: &'a str, number: usize) -> Result<bool> {
        let prompt = prompt(line);
        let command = line[prompt.map_or(0, str::len)..].trim_start();
        // A string in JSON or in a list may hold a script.
        let announced = announced_end(command).filter(|_| !command.starts_with(['{', '[', '"', '-']));
        let is_end = matches!(self.end.as_deref().and_then(|end| line.strip_prefix(end)), Some("" | "--"));
        if prompt.is_none() && announced.is_none() && !is_end && !is_divider(line) {
            return Ok(false);
        }
        // A lone sign is too common inside a line to mean a prompt there.
        self.last_prompt = prompt.filter(|prompt| prompt.chars().count() > 2).or(self.last_prompt);
        self.end = announced.or(self.end.take());
        if prompt.is_some() && flags::are_passed_by(command) {
            self.cut(number)?;
            self.open.push_line(command);
        } else {
            self.cut(number + 1)?;
        }
        Ok(true)
    }
}

pub fn split(pasted: &str) -> Result<Vec<Excerpt>> {
    let pasted = match pasted.contains("\x1b[") {
        true => Cow::Owned(anstream::adapter::strip_str(pasted).to_string()),
        false => Cow::Borrowed(pasted),
    };
    let mut splitter = Splitter { open: Excerpt::empty_at(1), ..Splitter::default() };
    pasted.lines().map(unquoted).zip(1..).try_for_each(|(line, number)| splitter.take(line, number))?;
    splitter.cut(0)?;
    Ok(splitter.blocks)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prompts_are_told_from_the_lines_of_files() {
        for known in [
            "$",
            "❯",
            "me@host:~/a$",
            "[me@host tmp]#",
            "sh-5.1#",
            "/ #",
            "host:~ #",
            "(env) me@mac ~ %",
            r"PS C:\a>",
        ] {
            assert_eq!(prompt(&format!("{known} cat file # why")), Some(known));
        }
        for line in [
            "# cat file",
            "[[workload]] # a/b",
            "[[workload]]# a",
            "cgroup = '/a' # b",
            "a: /b # c",
            "- /a # b",
            "%YAML 1.1",
        ] {
            assert_eq!(prompt(line), None, "{line}");
        }
    }
}
