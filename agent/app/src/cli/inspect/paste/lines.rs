//! Telling a line of YAML from the text around it.

use crate::cli::inspect::kubelet::keys;

pub fn indent(line: &str) -> usize {
    line.len() - line.trim_start_matches([' ', '\t']).len()
}

pub fn is_blank_or_comment(line: &str) -> bool {
    line.trim_start().chars().next().is_none_or(|first| first == '#')
}

pub fn is_item(line: &str) -> bool {
    line.trim_start().starts_with("- ") || line.trim() == "-"
}

/// The key that the line begins with. A word with a capital, as in `Note: it fails`, is taken for prose.
pub fn key(line: &str) -> Option<&str> {
    let (name, after) = line.trim_start().trim_start_matches("- ").split_once(':')?;
    let name = name.trim().trim_matches(['"', '\'']);
    let is_word = name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.chars().all(|letter| letter.is_ascii_alphanumeric() || "_-./+".contains(letter));
    let is_prose = name.starts_with(char::is_uppercase) && keys::in_any_case(name).is_none();
    (after.chars().next().is_none_or(char::is_whitespace) && (name == "<<" || (is_word && !is_prose)))
        .then_some(name)
}

/// Follows the left edge of YAML. What stands further in is a value, even if it looks like a prompt or like JSON.
#[derive(Default)]
pub struct Margin(Option<usize>);

impl Margin {
    /// Takes each line in turn.
    pub fn encloses(&mut self, line: &str) -> bool {
        if self.0.is_some_and(|margin| indent(line) > margin) {
            return true;
        }
        if !is_blank_or_comment(line) {
            self.0 = (key(line).is_some() || (self.0.is_some() && is_item(line))).then(|| indent(line));
        }
        false
    }
}
