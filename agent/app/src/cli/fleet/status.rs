//! `kubectl allocguard status`: one line for each node.

use anyhow::Result;
use itertools::Itertools;
use serde::Serialize;

use super::Fleet;
use super::nodes::{Node, Survey, Verdict};
use crate::fleet::{Counts, NodeState};
use crate::text;

const MOST_NOTE_LETTERS: usize = 60;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Line<'a> {
    node: &'a str,
    verdict: Verdict,
    why_unknown: Option<&'a str>,
    #[serde(flatten)]
    state: &'a NodeState,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Report<'a> {
    nodes: Vec<Line<'a>>,
    is_partial: bool,
}

fn word(verdict: Verdict) -> String {
    format!("{verdict:?}").to_lowercase()
}

fn row(node: &Node) -> [String; 9] {
    let (state, Counts { critical, warning, info }) = (&node.state, node.state.open);
    let is_current = node.silence.is_none();
    let armed = match state {
        _ if !is_current => "",
        NodeState { disarmed_by: Some(_), .. } => "disarmed",
        NodeState { is_braked: true, .. } => "braked",
        NodeState { is_armed: true, .. } => "yes",
        _ => "no",
    };
    let coverage = match state.gaps {
        _ if !is_current => String::new(),
        0 => "full".to_owned(),
        1 => "1 gap".to_owned(),
        gaps => format!("{gaps} gaps"),
    };
    let counts = [(critical, "critical"), (warning, "warning"), (info, "info")]
        .into_iter()
        .filter(|(count, _)| *count > 0);
    let rules = || text::joined(state.findings.iter().map(|finding| &finding.rule).unique());
    let note =
        node.why_unknown().filter(|_| node.verdict() == Verdict::Unknown).map_or_else(rules, str::to_owned);
    [
        node.name.clone(),
        word(node.verdict()),
        state.pool.clone(),
        state.mode.clone(),
        armed.to_owned(),
        coverage,
        state.version.clone(),
        text::joined(counts.map(|(count, severity)| format!("{count} {severity}"))),
        note.chars().take(MOST_NOTE_LETTERS).collect(),
    ]
}

fn text(survey: &Survey) -> String {
    let heading = ["NODE", "STATE", "POOL", "MODE", "ARMED", "COVERAGE", "VERSION", "FINDINGS", "NOTE"];
    let counts = survey.nodes.iter().map(Node::verdict).dedup_with_count();
    let counts = text::joined(counts.map(|(count, verdict)| format!("{count} {}", word(verdict))));
    format!(
        "{}\nNodes: {counts}.\n{}",
        text::tabulate(heading, survey.nodes.iter().map(row)),
        survey.caveat()
    )
}

pub async fn run(fleet: &Fleet) -> Result<u8> {
    let survey = fleet.survey().await?;
    let lines = survey.nodes.iter().map(|node| Line {
        node: &node.name,
        verdict: node.verdict(),
        why_unknown: node.why_unknown(),
        state: &node.state,
    });
    fleet
        .output()
        .print(&Report { nodes: lines.collect(), is_partial: survey.is_partial }, || text(&survey))?;
    Ok(survey.exit_code())
}
