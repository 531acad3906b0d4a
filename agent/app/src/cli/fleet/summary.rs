//! `kubectl allocguard summary`: whether it is safe to turn on `enforce` for all of the nodes.

use std::collections::{BTreeMap, BTreeSet};
use std::time::SystemTime;

use anyhow::Result;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::asking::{Answers, words};
use super::groups::some_of;
use super::{FOUND, Fleet, Groups};
use crate::cli::parse_time;
use crate::cli::summary::exemptions::without_hashes;
use crate::text;

const OVERRIDE: &str = "[[override]]\n";
const INFRASTRUCTURE: &str = "infrastructure = ";

#[derive(clap::Args)]
pub struct Options {
    /// From this long ago, or from this date, which is in UTC unless it has an offset
    #[arg(long, value_name = "TIME", value_parser = parse_time, default_value = "7d")]
    since: SystemTime,
}

#[derive(Deserialize)]
struct Answer {
    verdict: String,
    actions: Vec<Row>,
    gaps: Vec<String>,
    exemptions: String,
}

#[derive(Default, Serialize, Deserialize)]
struct Row {
    workload: String,
    rule: String,
    action: String,
    count: u64,
    #[serde(default)]
    nodes: BTreeSet<String>,
}

#[derive(Default, Serialize)]
struct Report {
    since: String,
    verdict: &'static str,
    /// By each node's own verdict.
    nodes: BTreeMap<String, Vec<String>>,
    actions: Vec<Row>,
    gaps: Groups,
    unknown: Groups,
    exemptions: String,
}

/// One text of TOML from the nodes' own, in which nothing stands twice.
fn merge<'a>(all: impl Iterator<Item = &'a str>) -> String {
    let (mut infrastructure, mut overrides) = (BTreeSet::<String>::new(), BTreeSet::new());
    for mut parts in all.map(|text| text.split(OVERRIDE)) {
        let list = parts.next().and_then(|first| first.strip_prefix(INFRASTRUCTURE));
        infrastructure
            .extend(list.and_then(|list| serde_json::from_str::<Vec<_>>(list).ok()).into_iter().flatten());
        overrides.extend(parts.map(str::trim_end));
    }
    let list = (!infrastructure.is_empty()).then(|| {
        format!("{INFRASTRUCTURE}{}\n", text::inert_json(serde_json::json!(infrastructure).to_string()))
    });
    let overrides = overrides
        .into_iter()
        .map(|lines| format!("{OVERRIDE}{}\n", lines.lines().map(text::inert).join("\n")));
    list.into_iter().chain(overrides).join("\n")
}

impl Report {
    fn text(&self) -> String {
        let verdict = match self.verdict {
            "safe" => {
                "Safe: on every node, enforce would have done nothing more, and nothing was out of sight."
            }
            "unsure" => {
                "Not certain: enforce would have done nothing more where that is known, but not all was seen."
            }
            _ => "Not yet: enforce would have acted. Mend each cause, or exempt what is legitimate.",
        };
        let counts = text::joined(
            self.nodes.iter().map(|(verdict, nodes)| format!("{} {}", nodes.len(), text::inert(verdict))),
        );
        let mut text = format!("Since {}\n{verdict}\nNodes: {counts}.\n", self.since);
        if !self.actions.is_empty() {
            let row = |one: &Row| {
                [
                    one.workload.clone(),
                    one.rule.clone(),
                    one.action.clone(),
                    one.count.to_string(),
                    some_of(&one.nodes),
                ]
            };
            text += &format!(
                "\n{}",
                text::tabulate(
                    ["WORKLOAD", "RULE", "ACTION", "TIMES", "NODES"],
                    self.actions.iter().map(row)
                )
            );
        }
        text += &(self.gaps.text("Gaps in coverage") + &self.unknown.text("Unknown"));
        if !self.exemptions.is_empty() {
            text += &format!(
                "\nExemptions for the configuration. Keep only those that are legitimate:\n\n{}",
                self.exemptions
            );
        }
        text
    }
}

pub async fn run(fleet: &Fleet, Options { since }: &Options) -> Result<u8> {
    let (survey, since) = (fleet.survey().await?, text::date(*since));
    let arguments = words(["summary", "--output=json", "--since", &since]);
    let Answers::<Answer> { by_node, unknown } =
        fleet.ask_all(&survey.nodes, &arguments, |bytes| serde_json::from_slice(bytes)).await;
    let exemptions = merge(by_node.iter().map(|(_, answer)| &*answer.exemptions));
    let (mut report, mut rows) =
        (Report { since, unknown, exemptions, ..Report::default() }, BTreeMap::new());
    let unanswered = survey.nodes.iter().filter(|node| by_node.iter().all(|(name, _)| *name != node.name));
    unanswered.for_each(|node| report.nodes.entry("unknown".to_owned()).or_default().push(node.name.clone()));
    for (node, answer) in by_node {
        answer.gaps.iter().for_each(|gap| report.gaps.add(&node, gap));
        for Row { workload, rule, action, count, .. } in answer.actions {
            let workload = workload.split('/').map(without_hashes).join("/");
            let key = (workload.clone(), rule.clone(), action.clone());
            let row = rows.entry(key).or_insert(Row { workload, rule, action, ..Row::default() });
            row.count = row.count.saturating_add(count);
            row.nodes.insert(node.clone());
        }
        report.nodes.entry(answer.verdict).or_default().push(node);
    }
    report.actions = rows.into_values().collect();
    report.verdict = match report.nodes.contains_key("would-act") {
        true => "would-act",
        false if report.nodes.keys().all(|verdict| verdict == "safe") && !survey.is_partial => "safe",
        false => "unsure",
    };
    fleet.output().print(&report, || report.text() + survey.caveat())?;
    Ok(if report.verdict == "safe" { 0 } else { FOUND })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_nodes_exemptions_make_one_valid_file() {
        let drift = "[[override]]\nrule = \"cpu-drift\"\nmode = \"audit\"\n";
        let texts = [
            format!("infrastructure = [\"a/b\"]\n\n{drift}"),
            "infrastructure = [\"a/c\", \"a/b\"]\n".into(),
            drift.into(),
            String::new(),
        ];
        let merged = merge(texts.iter().map(String::as_str));
        assert_eq!(merged, format!("infrastructure = [\"a/b\",\"a/c\"]\n\n{drift}"));
        assert!(toml::from_str::<crate::settings::Settings>(&merged).is_ok());
    }
}
