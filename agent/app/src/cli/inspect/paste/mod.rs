//! Cutting a paste into the files that it holds: first at prompts and fences, then at JSON, then at YAML's prose.
//!
//! A line that may belong to a file is never dropped, since the rest would then be shown as if it were all. It stays,
//! and the parser names it.

pub mod blocks;
pub mod json;
mod lines;
pub mod yaml;

use anyhow::{Result, ensure};

const MAX_EXCERPTS: usize = 1000;

#[derive(Default)]
pub struct Excerpt {
    /// The number of its first line in the paste.
    pub line: usize,
    pub text: String,
}

impl Excerpt {
    fn empty_at(line: usize) -> Self {
        Self { line, text: String::new() }
    }

    fn push_line(&mut self, line: &str) {
        self.text.extend([line, "\n"]);
    }

    /// An error counts its lines from the top of the paste.
    pub fn parse<T>(&self, parse: impl Fn(&str) -> Result<T>) -> Result<T> {
        match parse(&self.text) {
            Err(_) if self.line > 1 => parse(&("\n".repeat(self.line - 1) + &self.text)),
            parsed => parsed,
        }
    }
}

fn add<T>(all: &mut Vec<T>, one: T) -> Result<()> {
    ensure!(all.len() < MAX_EXCERPTS, "it has more than {MAX_EXCERPTS} parts; give only those that matter");
    all.push(one);
    Ok(())
}
