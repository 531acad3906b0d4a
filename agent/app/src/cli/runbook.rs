//! The runbook, for a terminal.

use allocguard_core::model::Rule;

use crate::text;

const RUNBOOK: &str = include_str!("../../../../docs/runbook.md");
const WIDTH: usize = 100;

/// The rule's section, with the text of each link in place of the link.
pub fn entry(rule: Rule) -> String {
    let section = RUNBOOK.split("\n## ").find_map(|section| section.strip_prefix(&format!("{rule}\n")));
    let (mut plain, mut rest) = (String::new(), section.unwrap_or_default().trim());
    while let Some((before, after)) = rest.split_once("](") {
        plain.push_str(
            &before.rsplit_once('[').map_or_else(|| before.to_owned(), |parts| [parts.0, parts.1].concat()),
        );
        rest = after.split_once(')').map_or("", |(_, rest)| rest);
    }
    plain.push_str(rest);
    let item = |(index, item): (usize, &str)| {
        let (lead, item) =
            item.strip_prefix("- ").map_or((if index == 0 { "" } else { "- " }, item), |own| ("- ", own));
        text::wrap(lead, &Vec::from_iter(item.split_whitespace()).join(" "), WIDTH)
    };
    let paragraph = |lines: &str| lines.split("\n- ").enumerate().map(item).collect::<String>();
    plain.split("\n\n").map(paragraph).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_entry_is_its_own_section_and_has_no_link() {
        for name in RUNBOOK.lines().filter_map(|line| line.strip_prefix("## ")) {
            let entry = entry(text::parse_name(name).unwrap());
            assert!(entry.len() > 100 && !entry.contains(".md") && !entry.contains("## "), "{name}: {entry}");
        }
        assert!(entry(Rule::MemsDrift).contains("AllowedMemoryNodes"));
    }
}
