//! `kubectl allocguard findings`: those of one rule and one program are one cause.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use allocguard_core::model::{Action, Rule, Severity, names};
use anyhow::Result;
use itertools::Itertools;
use serde::Serialize;

use super::groups::{WIDTH, some_of};
use super::{Fleet, Groups};
use crate::fleet::BriefFinding;
use crate::text::{inert, parse_name, wrap};

#[derive(Serialize)]
struct Located<'a> {
    node: &'a str,
    #[serde(flatten)]
    finding: &'a BriefFinding,
}

#[derive(Serialize)]
struct Cause<'a> {
    severity: &'a str,
    rule: &'a str,
    program: &'a str,
    findings: Vec<Located<'a>>,
}

#[derive(Default, Serialize)]
struct Report<'a> {
    causes: Vec<Cause<'a>>,
    /// The nodes whose findings may be others, or more.
    unknown: Groups,
    #[serde(rename = "isPartial")]
    is_partial: bool,
}

impl Cause<'_> {
    fn text(&self) -> String {
        let Some(Located { node, finding }) = self.findings.first() else { return String::new() };
        let by = if self.program.is_empty() { String::new() } else { format!(" by {}", self.program) };
        let nodes = BTreeSet::from_iter(self.findings.iter().map(|one| one.node));
        let workloads =
            BTreeSet::from_iter(self.findings.iter().filter_map(|one| one.finding.workloads.first()));
        let action = parse_name(&finding.action).unwrap_or(Action::None);
        let next = parse_name::<Rule>(self.rule).map(|rule| rule.next_step(action, None)).unwrap_or_default();
        let lines = [
            ("Nodes", some_of(&nodes)),
            ("Workloads", some_of(workloads)),
            ("First", format!("On {node}: {}", finding.message)),
            ("Next", next.to_owned()),
        ];
        let lines = lines
            .iter()
            .filter(|(_, text)| !text.is_empty())
            .map(|(title, text)| wrap(&format!("  {title:<11}"), text, WIDTH));
        inert(&format!("{} {}{by}: {} open", self.severity, self.rule, self.findings.len()))
            + "\n"
            + &String::from_iter(lines)
    }
}

pub async fn run(fleet: &Fleet) -> Result<u8> {
    let (survey, namespace) = (fleet.survey().await?, fleet.flags.namespace.as_ref());
    let (mut report, mut causes) =
        (Report { is_partial: survey.is_partial, ..Report::default() }, BTreeMap::<_, Vec<_>>::new());
    for node in &survey.nodes {
        node.why_unknown().inspect(|why| report.unknown.add(&node.name, why));
        if node.state.open.total() > node.state.findings.len() {
            report.unknown.add(&node.name, "It has more findings than it publishes; `events` has them all.");
        }
        let is_wanted = |finding: &&BriefFinding| {
            namespace.is_none_or(|own| finding.workloads.iter().any(|name| names(own, name)))
        };
        for finding in node.state.findings.iter().filter(is_wanted).filter(|_| node.silence.is_none()) {
            let key = (&*finding.severity, &*finding.rule, &*finding.program);
            causes.entry(key).or_default().push(Located { node: &node.name, finding });
        }
    }
    let causes = causes.into_iter().map(|((severity, rule, program), findings)| Cause {
        severity,
        rule,
        program,
        findings,
    });
    report.causes = causes
        .sorted_by_key(|cause| Reverse((parse_name::<Severity>(cause.severity).ok(), cause.findings.len())))
        .collect();
    fleet.output().print(&report, || {
        let about =
            namespace.map(|name| format!(" about pods in the namespace {}", inert(name))).unwrap_or_default();
        let all = report.causes.iter().map(Cause::text).join("\n");
        let all = if all.is_empty() { format!("No open findings{about}.\n") } else { all };
        all + &report.unknown.text("Unknown") + survey.caveat()
    })?;
    Ok(super::exit_code(
        report.causes.iter().any(|cause| cause.severity != "info"),
        !report.unknown.is_empty(),
    ))
}
