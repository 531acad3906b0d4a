//! The declaration that makes a pin exclusive, for authorities that have no such notion.

use anyhow::{Result, bail};

pub const KEY: &str = "allocguard.exclusive";

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Exclusive {
    pub cpus: bool,
    pub devices: bool,
}

impl Exclusive {
    /// A label that is given without a value is empty.
    pub fn parse(value: Option<&str>) -> Result<Self> {
        let (cpus, devices) =
            match value.map(|value| value.trim().trim_matches(['"', '\'']).to_lowercase()).as_deref() {
                None | Some("false" | "no" | "0") => (false, false),
                Some("" | "true" | "yes" | "1") => (true, true),
                Some("cpus") => (true, false),
                Some("devices") => (false, true),
                Some(other) => {
                    let start = String::from_iter(other.chars().take(40));
                    bail!("its {KEY} is {start:?}, and not true, cpus, devices or false")
                }
            };
        Ok(Self { cpus, devices })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_counts_as_people_type_it_and_a_mistake_is_named() {
        let parse = |value| Exclusive::parse(value).map(|found| (found.cpus, found.devices)).unwrap();
        let values = [None, Some("False"), Some(""), Some(" \"True\"\r"), Some("cpus"), Some("devices")];
        let expected =
            [(false, false), (false, false), (true, true), (true, true), (true, false), (false, true)];
        assert_eq!(values.map(parse), expected);
        assert!(Exclusive::parse(Some("ture")).unwrap_err().to_string().contains(r#"is "ture""#));
    }
}
