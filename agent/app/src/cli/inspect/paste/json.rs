//! The JSON values in a block, and the text between them.

use anyhow::Result;
use serde::de::IgnoredAny;

use super::lines::{self, Margin};
use super::{Excerpt, add};
use crate::cli::inspect::kubelet::is_mentioned;

pub enum Part {
    /// It begins as JSON does, and may be broken further on.
    Json(Excerpt),
    Text(Excerpt),
}

/// The length of the value that the text begins with, if that is sound.
fn length(text: &str) -> Option<usize> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<IgnoredAny>();
    values.next()?.ok()?;
    Some(values.byte_offset())
}

/// `line` is the first line of `text`, and neither is indented.
fn begins_value(line: &str, text: &str) -> bool {
    let next = || text.get(1..).unwrap_or_default().trim_start();
    match line.chars().next() {
        Some('{') => !next().starts_with(['{', '%']),
        Some('[') => next().starts_with('{') || line.trim_end() == "[]",
        // `jq` prints a file that was a value as one string.
        Some('"') => line.contains("\\n") && length(line) == Some(line.trim_end().len()),
        _ => false,
    }
}

/// Returns the value that the text begins with, and how much of the text that takes.
fn take_value(text: &str) -> (String, usize) {
    // A stray bracket ends a value early, and what follows it would be lost.
    let is_all = |length: &usize| !text[*length..].trim_start().starts_with([',', '}', ']']);
    if let Some(length) = length(text).filter(is_all) {
        return (text[..length].to_owned(), length);
    }
    // A terminal breaks a long line wherever its window ends.
    let joined = text.replace('\n', "");
    let mended = length(&joined).filter(|length| !joined[*length..].contains(['{', '}']));
    (mended.map_or(text.trim_end(), |length| &joined[..length]).to_owned(), text.len())
}

/// The place and the length of a value in the middle of a line, as in a sentence or after the file name that `grep` prints.
fn inside(line: &str) -> Option<(usize, usize)> {
    let at = line.find("{\"").filter(|_| !lines::is_blank_or_comment(line) && lines::key(line).is_none())?;
    let length = length(&line[at..]).unwrap_or(line[at..].trim_end().len());
    is_mentioned(&line[at..at + length]).then_some((at, length))
}

pub fn split(block: &Excerpt) -> Result<Vec<Part>> {
    let (mut parts, mut between, mut margin) = (Vec::new(), Excerpt::empty_at(block.line), Margin::default());
    let (mut rest, mut number) = (&*block.text, block.line);
    while let Some(line) = rest.split_inclusive('\n').next() {
        let indent = lines::indent(line);
        let value = if margin.encloses(line) {
            None
        } else if begins_value(&line[indent..], &rest[indent..]) {
            let (value, length) = take_value(&rest[indent..]);
            Some((value, indent + length))
        } else {
            inside(line).map(|(at, length)| (line[at..at + length].to_owned(), at + length))
        };
        let (taken, after) = rest.split_at(value.as_ref().map_or(line.len(), |(_, end)| *end));
        let next_number = number + taken.matches('\n').count();
        match value {
            Some((text, _)) => {
                add(&mut parts, Part::Text(std::mem::replace(&mut between, Excerpt::empty_at(next_number))))?;
                add(&mut parts, Part::Json(Excerpt { line: number, text }))?;
            }
            None => between.text.push_str(line),
        }
        (rest, number) = (after, next_number);
    }
    add(&mut parts, Part::Text(between))?;
    Ok(parts)
}
