//! `kubectl allocguard doctor`.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::asking::{Answers, words};
use super::{Fleet, Groups};

#[derive(Deserialize)]
struct Answer {
    checks: Vec<Check>,
}

#[derive(Deserialize)]
struct Check {
    name: String,
    status: String,
    detail: String,
}

#[derive(Default, Serialize)]
struct Report {
    /// The nodes on which nothing is missing.
    passed: Vec<String>,
    missing: Groups,
    waiting: Groups,
    unknown: Groups,
}

pub async fn run(fleet: &Fleet) -> Result<u8> {
    let (survey, arguments) = (fleet.survey().await?, words(["doctor", "--output=json"]));
    let Answers { by_node, unknown } =
        fleet.ask_all(&survey.nodes, &arguments, |bytes| serde_json::from_slice(bytes)).await;
    let mut report = Report { unknown, ..Report::default() };
    for (node, Answer { checks }) in by_node {
        for Check { name, status, detail } in checks.iter().filter(|check| check.status != "proven") {
            let groups = if status == "waiting" { &mut report.waiting } else { &mut report.missing };
            groups.add(&node, &format!("{name}: {detail}"));
        }
        report.passed.extend(
            checks.iter().all(|check| ["proven", "waiting"].contains(&&*check.status)).then_some(node),
        );
    }
    let Report { passed, missing, waiting, unknown } = &report;
    fleet.output().print(&report, || {
        let lists = [(missing, "Missing"), (unknown, "Unknown"), (waiting, "Not tried yet")]
            .map(|(groups, title)| groups.text(title));
        format!(
            "Nothing is missing on {} of {} nodes.\n{}{}",
            passed.len(),
            survey.nodes.len(),
            lists.concat(),
            survey.caveat()
        )
    })?;
    Ok(super::exit_code(!missing.is_empty(), !unknown.is_empty()))
}
