//! The table in `docs/support.md` of what has passed in which guest.

use std::collections::BTreeSet;

use anyhow::Result;
use clap::ValueEnum;

use super::parts::Part;
use super::scenario::Scenario;
use crate::lab::{Machine, Special};
use crate::shell::write_between;

pub const PAGE: &str = "docs/support.md";
const MARK: &str = "<!-- cargo xtask test --full -->\n";
const HEAD: &str = "| Part | Guest | Scenarios passed | Their topics | Sources |\n|---|---|--:|---|---|\n";

/// Small guests that differ only in what a few scenarios need are one row.
fn row_of(machine: &Machine) -> Machine {
    Machine { special: machine.special.filter(|special| *special == Special::Linked), ..*machine }
}

/// Renews the rows of the parts that `passed` covers. The others stay, so parts can run on different machines.
pub fn write(passed: &[(&Machine, &Scenario)], sources: &str) -> Result<()> {
    write_between(PAGE, MARK, |before| table(before, passed, sources))
}

fn table(before: &str, passed: &[(&Machine, &Scenario)], sources: &str) -> String {
    let mut guests = Vec::new();
    for guest in passed.iter().map(|(machine, _)| row_of(machine)) {
        if !guests.contains(&guest) {
            guests.push(guest);
        }
    }
    let mut table = HEAD.to_owned();
    for part in Part::value_variants() {
        let start = format!("| `{part}` |");
        let guests = Vec::from_iter(guests.iter().filter(|guest| Part::of(guest) == *part));
        if guests.is_empty() {
            table.extend(before.split_inclusive('\n').filter(|row| row.starts_with(&start)));
        }
        for guest in guests {
            let own = || passed.iter().filter(|(machine, _)| row_of(machine) == *guest);
            let topics = BTreeSet::from_iter(own().map(|(_, scenario)| scenario.topic().replace('_', " ")));
            let topics = Vec::from_iter(topics).join(", ");
            table += &format!("{start} {guest} | {} | {topics} | `{sources}` |\n", own().count());
        }
    }
    table
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_guest_has_one_row() {
        let [write, pci, node] =
            ["kernel::audit_log::a", "kernel::pci::b Iommu", "node::rollout::c Node"].map(Scenario::parse);
        let with_iommu = Machine { special: Some(Special::Iommu), ..Machine::SMALL };
        let passed = [(&Machine::TWO_NODES, &node), (&Machine::SMALL, &write), (&with_iommu, &pci)];
        let table = table("", &passed, "abc");
        let rows: Vec<_> = table.lines().skip(2).collect();
        assert_eq!(rows[0], "| `kernels` | Linux 6.12 | 2 | audit log, pci | `abc` |");
        assert!(rows.len() == 2 && rows[1].ends_with("two nodes | 1 | rollout | `abc` |"), "{table}");
    }

    #[test]
    fn a_part_renews_all_of_its_rows_and_no_others() {
        let scenario = Scenario::parse("node::cpus::a");
        let run = |page: &str, machines: &[Machine], sources| {
            table(page, &Vec::from_iter(machines.iter().map(|machine| (machine, &scenario))), sources)
        };
        let old = run("", &[Machine::SMALL, Machine::NODE, Machine::TWO_NODES, Machine::HOST], "old");
        let new = run(&old, &[Machine::NODE], "new");
        let [old, new] = [&old, &new].map(|table| Vec::from_iter(table.lines().skip(2)));
        assert_eq!(new, [old[0], &old[1].replace("`old`", "`new`"), old[3]]);
    }

    #[test]
    fn a_row_of_another_table_on_the_page_stays_out() {
        let (page, other) = (tempfile::NamedTempFile::new().unwrap(), "| `hosts` | Docker and Podman |\n");
        let text = format!("{other}{MARK}\n{HEAD}| `nomad` | old |\n\n{MARK}{other}");
        std::fs::write(&page, &text).unwrap();
        write_between(&page, MARK, |before| table(before, &[], "new")).unwrap();
        assert_eq!(std::fs::read_to_string(&page).unwrap(), text);
    }
}
