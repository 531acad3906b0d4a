//! What several nodes have said, with like texts as one.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use serde::{Serialize, Serializer};

use crate::text;

pub const WIDTH: usize = 100;
const MOST_NAMES: usize = 4;

#[derive(Serialize)]
struct Group {
    /// The first node's.
    text: String,
    nodes: BTreeSet<String>,
}

#[derive(Default)]
pub struct Groups(BTreeMap<String, Group>);

/// The first few, and how many more there are.
pub fn some_of(names: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let mut names = names.into_iter();
    let first = text::joined(names.by_ref().take(MOST_NAMES).map(|name| name.as_ref().to_owned()));
    match names.count() {
        0 => first,
        more => format!("{first} and {more} more"),
    }
}

impl Groups {
    /// Texts are alike if they differ only in the words that have digits, and in the node's name.
    pub fn add(&mut self, node: &str, text: &str) {
        let words = text
            .split(' ')
            .filter(|word| !word.contains(|letter: char| letter.is_ascii_digit()) && *word != node);
        let group = self
            .0
            .entry(words.collect())
            .or_insert_with(|| Group { text: text.to_owned(), nodes: BTreeSet::new() });
        group.nodes.insert(node.to_owned());
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn largest_first(&self) -> impl Iterator<Item = &Group> {
        self.0.values().sorted_by_key(|group| Reverse(group.nodes.len()))
    }

    /// Nothing at all if there is none.
    pub fn text(&self, title: &str) -> String {
        let item =
            |Group { text, nodes }: &Group| text::wrap("  - ", &format!("{}: {text}", some_of(nodes)), WIDTH);
        if self.is_empty() {
            String::new()
        } else {
            format!("\n{title}\n{}", self.largest_first().map(item).join(""))
        }
    }
}

impl Serialize for Groups {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.largest_first())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn texts_that_differ_only_in_numbers_are_one() {
        let mut groups = Groups::default();
        groups.add("z", "no \u{1b}BTF");
        for (number, node) in ["a", "b", "c", "d", "e", "f"].into_iter().enumerate() {
            groups.add(node, &format!("down since 10:0{number}"));
        }
        assert_eq!(
            groups.text("Gaps"),
            "\nGaps\n  - a, b, c, d and 2 more: down since 10:00\n  - z: no \\u{1b}BTF\n"
        );
    }
}
