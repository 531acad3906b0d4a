//! Drawing the overview in 80 columns. Colour only repeats what the characters say.

use std::collections::BTreeMap;

use allocguard_core::engine::WorkloadView;
use allocguard_core::model::{CpuSet, Intrusion, Severity};

use crate::cli::intruders;
use crate::monitor::overview::{OpenFinding, Overview};
use crate::text::joined;
use crate::text::{inert, wrap};

const WIDTH: usize = 80;
const MAP_WIDTH: usize = 48;
const LETTERS: &str = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
/// How many items of each list fit on one screen.
const MOST_ITEMS: usize = 6;
const MOST_FINDINGS: usize = 3;
/// An intruder with less would show as nothing.
const LEAST_PERCENT: f64 = 0.05;
const BOLD: &str = "1";
const RED: &str = "1;31";
const GREEN: &str = "32";
const YELLOW: &str = "33";

pub struct Screen<'a> {
    pub overview: &'a Overview,
    pub has_colour: bool,
    pub shows_all: bool,
}

/// Keeps the end, which tells names apart.
fn fit(text: &str, width: usize) -> String {
    let letters: Vec<_> = inert(text).chars().collect();
    match letters.len().checked_sub(width) {
        Some(excess @ 1..) => "...".chars().chain(letters.into_iter().skip(excess + 3)).collect(),
        _ => letters.into_iter().collect(),
    }
}

impl Screen<'_> {
    fn paint(&self, colour: &str, text: &str) -> String {
        if self.has_colour { format!("\x1b[{colour}m{text}\x1b[0m") } else { text.to_owned() }
    }

    fn list(&self, items: Vec<String>, most: usize) -> String {
        let most = if self.shows_all || items.len() == most + 1 { items.len() } else { most };
        let rest = (items.len() > most).then(|| format!("  and {} more; see --all\n", items.len() - most));
        items.into_iter().take(most).chain(rest).collect()
    }

    fn section(&self, title: &str, items: Vec<String>, most: usize) -> String {
        if items.is_empty() {
            String::new()
        } else {
            format!("\n{}\n{}", self.paint(BOLD, title), self.list(items, most))
        }
    }

    pub fn draw(&self) -> String {
        let Overview { devices, let_through, plugins, findings, silences, not_covered, .. } = self.overview;
        let pair = |left: &str, right: &str| format!("  {:<38}  {}\n", fit(left, 38), fit(right, 38));
        let mut devices: Vec<_> = devices.iter().collect();
        devices.sort_by_key(|device| device.owners.is_empty());
        let devices = devices.iter().map(|one| {
            pair(
                &one.path,
                &if one.owners.is_empty() { "free".to_owned() } else { joined(one.owners.iter()) },
            )
        });
        let mut plugins: Vec<_> = plugins.iter().collect();
        plugins.sort_by_key(|plugin| plugin.is_reachable);
        let plugins = plugins.iter().map(|one| {
            pair(&one.name, &format!("{}{}", one.holder, if one.is_reachable { "" } else { " (LOST)" }))
        });
        let bullets =
            |items: &mut dyn Iterator<Item = String>| items.map(|item| wrap("  - ", &item, WIDTH)).collect();
        let findings = match findings.len() {
            0 => format!("\n{}\n", self.paint(GREEN, "No open findings")),
            count => self.section(
                &format!("Open findings: {count}"),
                findings.iter().map(|one| self.finding(one)).collect(),
                MOST_FINDINGS,
            ),
        };
        [
            self.heading(),
            self.cpus(),
            self.section("Intruders, by their share of a CPU", self.intruders(), MOST_FINDINGS),
            self.section("Devices", devices.collect(), MOST_ITEMS),
            self.section(
                "Let through",
                bullets(&mut let_through.iter().map(|(who, why)| format!("{who}: {why}"))),
                MOST_ITEMS,
            ),
            self.section("Plugins", plugins.collect(), MOST_ITEMS),
            findings,
            self.section(
                "Silences",
                bullets(&mut silences.iter().map(|silence| silence.describe())),
                MOST_FINDINGS,
            ),
            self.section("Not covered", bullets(&mut not_covered.iter().cloned()), MOST_FINDINGS),
        ]
        .concat()
    }

    fn heading(&self) -> String {
        let Overview { node, agent_runs, mode, configured_mode, restraint, source, workloads, .. } =
            self.overview;
        let mut state = match agent_runs {
            true if mode == configured_mode => format!("{node}: {mode}"),
            true => format!("{node}: {mode} in place of {configured_mode}"),
            false => format!("{node}: no agent runs, so this is one scan"),
        };
        state.extend(restraint.iter().map(|why| format!(" ({why})")));
        let state: String =
            wrap("", &state, WIDTH).lines().map(|line| self.paint(BOLD, line) + "\n").collect();
        let left = self.overview.left_in_kernel.iter().map(|what| self.paint(YELLOW, &wrap("", what, WIDTH)));
        left.collect::<String>()
            + &state
            + &wrap("", &format!("Workloads: {}. Source: {source}.", workloads.len()), WIDTH)
            + &String::from_iter(
                self.overview
                    .secondary_authorities
                    .iter()
                    .map(|one| wrap(&format!("  {}: ", inert(&one.name)), &one.to_string(), WIDTH)),
            )
    }

    fn intruders(&self) -> Vec<String> {
        let all = Intrusion::ranked(self.overview.isolation.iter().flat_map(|owner| &owner.intrusions));
        let line = |one: &Intrusion| {
            let (who, cpus) = (fit(&one.intruder.to_string(), 48), fit(&one.cpus.to_string(), 14));
            format!("  {:>7}  {who:<48}  CPUs {cpus}\n", intruders::percent(one))
        };
        all.iter().filter(|one| one.percent >= LEAST_PERCENT).map(line).collect()
    }

    fn finding(&self, OpenFinding { finding, silenced_by }: &OpenFinding) -> String {
        let fault = &finding.fault;
        let title = format!("{} {}", fault.severity, fault.rule);
        let title = match fault.severity {
            _ if silenced_by.is_some() => format!("{title} (silenced)"),
            Severity::Critical => self.paint(RED, &title),
            Severity::Warning => self.paint(YELLOW, &title),
            Severity::Info => title,
        };
        let action = Some(fault.action.to_string())
            .filter(|action| action != "none")
            .map(|action| format!(", {action}"));
        let (message, next) =
            (wrap("    ", &fault.message, WIDTH), wrap("    Next: ", self.overview.next_step(fault), WIDTH));
        format!("  {title}{}, id {}\n{message}{next}", action.unwrap_or_default(), inert(&finding.id))
    }

    fn cpus(&self) -> String {
        let Overview { cores, offline_cpus, exclusive_cpus, workloads, .. } = self.overview;
        let conflicts = CpuSet::union_of(workloads.iter().map(|one| &one.intrudes_on));
        let mut owners: Vec<_> = workloads.iter().filter(|one| !one.exclusive_cpus.is_empty()).collect();
        owners.sort_by_key(|one| one.exclusive_cpus.iter().next());
        let mut owners: Vec<_> = LETTERS.chars().chain(std::iter::repeat('#')).zip(owners).collect();
        let mut marks: BTreeMap<u32, String> =
            exclusive_cpus.iter().map(|cpu| (cpu, "+".to_owned())).collect();
        for (letter, owner) in &owners {
            marks
                .extend(owner.exclusive_cpus.iter().map(|cpu| (cpu, self.paint(GREEN, &letter.to_string()))));
        }
        marks.extend(conflicts.iter().map(|cpu| (cpu, self.paint(RED, "!"))));

        let mut text = format!(
            "\n{} by core   . shared   A exclusive   + given, not running   ! conflict\n",
            self.paint(BOLD, "CPUs")
        );
        let threads = cores.values().flatten().map(CpuSet::len).max().unwrap_or(1);
        let per_row = (MAP_WIDTH / (threads + 1)).max(1);
        let longest = cores.values().map(Vec::len).max().unwrap_or(0).min(per_row);
        for (node, cores) in cores {
            for (index, row) in cores.chunks(per_row).enumerate() {
                let core = |core: &CpuSet| {
                    core.iter().map(|cpu| marks.get(&cpu).map_or(".", |mark| mark)).collect::<String>()
                        + &" ".repeat(threads + 1 - core.len())
                };
                let label = if index == 0 { format!("node {node}") } else { String::new() };
                let (map, padding) = (
                    row.iter().map(core).collect::<String>(),
                    " ".repeat((longest - row.len()) * (threads + 1)),
                );
                let all = CpuSet::union_of(row);
                let range = match (all.to_string(), all.iter().next(), all.iter().last()) {
                    (list, Some(first), Some(last)) if list.len() > 20 => format!("{first} .. {last}"),
                    (list, ..) => list,
                };
                text += &format!("  {label:<8} {map}{padding} {range}\n");
            }
        }
        if !offline_cpus.is_empty() {
            text += &wrap("  offline  ", &offline_cpus.to_string(), WIDTH);
        }
        if !self.overview.fenced_cpus.is_empty() {
            text += &wrap("  fenced   ", &self.overview.fenced_cpus.to_string(), WIDTH);
        }
        owners.sort_by_key(|(_, owner)| !owner.exclusive_cpus.intersects(&conflicts));
        let legend = |(letter, owner): &(char, &WorkloadView)| {
            let intruders = joined(
                workloads
                    .iter()
                    .filter(|one| one.intrudes_on.intersects(&owner.exclusive_cpus))
                    .map(|one| &one.name),
            );
            let also = if intruders.is_empty() {
                intruders
            } else {
                format!("    {} reached by {}\n", self.paint(RED, "!"), fit(&intruders, 62))
            };
            let (letter, cpus) =
                (self.paint(GREEN, &letter.to_string()), fit(&owner.exclusive_cpus.to_string(), 24));
            format!("  {letter} {:<36}  {cpus}\n{also}", fit(&owner.name.name, 50))
        };
        text + &self.list(owners.iter().map(legend).collect(), MOST_ITEMS)
    }
}

#[cfg(test)]
mod tests {
    use allocguard_core::model::WorkloadName;

    use super::*;

    fn set(list: &str) -> CpuSet {
        list.parse().unwrap()
    }

    fn workload(name: &str, exclusive: &str, intrudes_on: &str) -> WorkloadView {
        let name = WorkloadName { name: name.into(), ..WorkloadName::default() }.into();
        WorkloadView {
            name,
            exclusive_cpus: set(exclusive),
            intrudes_on: set(intrudes_on),
            ..WorkloadView::default()
        }
    }

    fn draw(overview: &Overview) -> String {
        Screen { overview, has_colour: false, shows_all: false }.draw()
    }

    #[test]
    fn four_cpus() {
        let overview = Overview {
            cores: [(0, vec![set("0"), set("1")]), (1, vec![set("2"), set("3")])].into(),
            exclusive_cpus: set("1-3"),
            workloads: vec![workload("a\x1b[2J", "2-3", ""), workload("s", "", "3")],
            ..Overview::default()
        };
        let map = "  node 0   . +  0-1\n  node 1   A !  2-3\n  A a\\u{1b}[2J                            2-3\n    ! reached by s\n";
        assert!(draw(&overview).contains(map), "{}", draw(&overview));
    }

    #[test]
    fn three_hundred_and_eighty_four_cpus_fit_one_screen() {
        let core = |index: u32| set(&format!("{index},{}", index + 192));
        let name = |index| format!("{}/pod-{index}/main", "n".repeat(63));
        let owners = (1..190).map(|index| workload(&name(index), &core(index).to_string(), ""));
        let overview = Overview {
            cores: [(0, (0..96).map(core).collect()), (1, (96..192).map(core).collect())].into(),
            workloads: owners.chain([workload(&name(0), "", "150")]).collect(),
            not_covered: vec!["x".repeat(200)],
            ..Overview::default()
        };
        let screen = draw(&overview);
        assert!(screen.lines().all(|line| line.len() <= WIDTH) && screen.lines().count() <= 32, "{screen}");
        assert!(
            screen.contains("  node 0   .. AA BB ")
                && screen.contains(" ## !# ## ")
                && screen.contains(" 144-159,336-351\n"),
            "{screen}"
        );
        assert!(
            screen.contains("/pod-150/main  150,342\n    ! reached by"),
            "a conflict is listed first: {screen}"
        );
    }
}
