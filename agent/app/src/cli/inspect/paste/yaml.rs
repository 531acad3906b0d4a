//! The YAML documents in a text, and the prose around them.

use std::collections::BTreeSet;

use anyhow::Result;

use super::{Excerpt, add, lines};
use crate::cli::inspect::kubelet::keys;

pub struct Document {
    pub excerpt: Excerpt,
    /// Its author has left lines out, and put dots in their place.
    pub is_abridged: bool,
    /// The first line of prose that was dropped from between its keys.
    pub skipped_line: Option<usize>,
    /// A `---` parts it from an earlier document.
    pub is_later: bool,
}

struct Open<'a> {
    document: Document,
    margin: usize,
    is_list: bool,
    keys: BTreeSet<&'a str>,
    /// The first line of the prose since its last line.
    prose_since: Option<usize>,
    /// The blank lines since its last line.
    gap: usize,
}

#[derive(Default)]
struct Splitter<'a> {
    documents: Vec<Document>,
    prose: String,
    open: Option<Open<'a>>,
    follows_marker: bool,
    follows_dots: bool,
}

fn is_ellipsis(line: &str) -> bool {
    let bare = line.trim_matches([' ', '\t', '#', '(', ')', '[', ']', '<', '>']);
    matches!(bare, "…" | "snip") || (bare.len() >= 3 && bare.chars().all(|letter| letter == '.'))
}

/// Whether a line that is not YAML was meant to be, as `maxPods 110` and a template's `{{ end }}` were.
fn is_slip(line: &str) -> bool {
    let bare = line.trim().trim_start_matches(['+', '-', '"', '\u{200b}', '\u{2060}', '\u{feff}']);
    let (word, after) =
        bare.split_at(bare.find(|letter: char| !letter.is_alphanumeric()).unwrap_or(bare.len()));
    let is_assigned = after.trim_start_matches(['"', ' ']).starts_with([':', '=']);
    bare.starts_with("{{") || (keys::is_exact(word) && (is_assigned || after.split_whitespace().count() == 1))
}

impl<'a> Open<'a> {
    fn takes(&self, line: &str) -> bool {
        let is_inside = lines::indent(line) > self.margin || lines::is_item(line);
        let is_sentence =
            line.split_whitespace().count() > 2 || line.trim_start().starts_with(char::is_uppercase);
        lines::key(line).is_some_and(|key| !self.is_more_prose(key, line))
            || is_slip(line)
            || (self.prose_since.is_none() && (is_inside || (self.gap == 0 && !is_sentence)))
    }

    /// Lines of a log that follow a kubelet's keys can look like keys too, as `error: ...` does.
    fn is_more_prose(&self, key: &str, line: &str) -> bool {
        let is_kubelets = || keys::OF_ALLOCATION.iter().any(|own| self.keys.contains(own));
        let has_sentence = || line.split_whitespace().count() > 3;
        self.prose_since.is_some() && is_kubelets() && has_sentence() && keys::meant_by(key).is_none()
    }

    /// Whether the line begins another document, although no `---` says so.
    fn ends_before(&self, line: &str) -> bool {
        let Some(key) = lines::key(line) else { return false };
        let is_head = ["apiVersion", "kind"].contains(&key);
        match self.prose_since {
            Some(_) if lines::indent(line) != self.margin => {
                is_head || lines::indent(line) < self.margin || self.keys.contains(key)
            }
            Some(_) => self.keys.contains(key) || self.is_list != lines::is_item(line),
            // Where one fence ended and the next began, only blank lines are left.
            None => self.gap > 1 && is_head && lines::indent(line) <= self.margin && self.keys.contains(key),
        }
    }

    fn push(&mut self, line: &'a str) {
        self.document.skipped_line = self.document.skipped_line.or(self.prose_since.take());
        self.keys.extend(lines::key(line).filter(|_| lines::indent(line) == self.margin));
        self.document.excerpt.push_line(line);
        (self.prose_since, self.gap) = (None, 0);
    }
}

impl<'a> Splitter<'a> {
    fn close(&mut self) -> Result<()> {
        let Some(Open { mut document, .. }) = self.open.take() else { return Ok(()) };
        document.excerpt.text = textwrap::dedent(&document.excerpt.text);
        add(&mut self.documents, document)
    }

    fn begin(&mut self, line: &str, number: usize) -> Open<'a> {
        let document = Document {
            excerpt: Excerpt::empty_at(number),
            is_abridged: std::mem::take(&mut self.follows_dots),
            skipped_line: None,
            is_later: self.follows_marker && !self.documents.is_empty(),
        };
        let (margin, is_list) = (lines::indent(line), lines::is_item(line));
        Open { document, margin, is_list, keys: BTreeSet::new(), prose_since: None, gap: 0 }
    }

    /// `is_last` says that no line of this document follows.
    fn take(&mut self, line: &'a str, number: usize, is_last: impl Fn() -> bool) -> Result<()> {
        let is_outermost = self.open.as_ref().is_none_or(|open| lines::indent(line) <= open.margin);
        if is_outermost && line.split('#').next().is_some_and(|marker| marker.trim() == "---") {
            self.follows_marker = true;
            return self.close();
        }
        if self.open.as_ref().is_some_and(|open| open.ends_before(line)) {
            self.follows_marker = false;
            self.close()?;
        }
        if self.open.is_none() && (lines::key(line).is_some() || is_slip(line)) {
            self.open = Some(self.begin(line, number));
        }
        // YAML itself ends a document with dots, but only those who begin it with dashes write them.
        let is_cut = is_ellipsis(line) && !(line == "..." && self.follows_marker && is_last());
        let Some(open) = &mut self.open else {
            self.follows_dots |= is_cut;
            self.prose.extend([line, "\n"]);
            return Ok(());
        };
        open.document.is_abridged |= is_cut;
        let is_remark = is_outermost && lines::is_blank_or_comment(line);
        if line.trim().is_empty() || is_remark || is_ellipsis(line) {
            // Root's prompt looks like a comment, and parts two files as the blank lines of two fences do.
            open.gap +=
                if line.trim_start().starts_with("# cat ") { 2 } else { usize::from(line.trim().is_empty()) };
        } else if open.takes(line) {
            open.push(line);
            return Ok(());
        } else {
            open.prose_since.get_or_insert(number);
            self.prose.extend([line, "\n"]);
        }
        open.document.excerpt.push_line("");
        Ok(())
    }
}

/// Returns the documents, with no indentation of their own, and all other lines.
pub fn split(text: &Excerpt) -> Result<(Vec<Document>, String)> {
    let (mut splitter, mut rest, mut number) = (Splitter::default(), text.text.lines(), text.line);
    while let Some(line) = rest.next() {
        let is_last = || {
            rest.clone()
                .find(|next| !lines::is_blank_or_comment(next))
                .is_none_or(|next| next.starts_with("---"))
        };
        splitter.take(line, number, is_last)?;
        number += 1;
    }
    splitter.close()?;
    Ok((splitter.documents, splitter.prose))
}
