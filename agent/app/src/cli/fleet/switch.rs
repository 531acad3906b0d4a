//! `kubectl allocguard disarm` and `arm`: they set the nodes' label, and wait for each agent's own word.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures_util::{StreamExt, stream};
use http::Method;
use serde::Serialize;
use serde_json::json;

use super::asking::Progress;
use super::nodes::Node;
use super::{FAILED, Fleet, Groups};

const POLL: Duration = Duration::from_secs(2);
/// For a node that has no agent to say which it follows. One that comes later then finds it.
const USUAL_LABEL: &str = "allocguard/disarmed";

#[derive(clap::Args)]
pub struct Options {
    /// All nodes, in place of --selector or --node
    #[arg(long)]
    all: bool,
}

#[derive(Default, Serialize)]
struct Report {
    confirmed: Vec<String>,
    unconfirmed: Groups,
}

enum Standing {
    Confirmed,
    Awaited,
    /// Waiting would not help, for this reason.
    Hopeless(String),
}

fn standing(node: &Node, disarms: bool) -> Standing {
    let state = &node.state;
    Standing::Hopeless(match &state.disarmed_by {
        _ if let Some(why) = &node.silence => why.clone(),
        // That would end by itself.
        Some(reason) if disarms && !reason.starts_with("maintenance") => return Standing::Confirmed,
        _ if disarms && state.disarm_label.is_empty() => "Its agent follows no disarm label.".to_owned(),
        _ if disarms => return Standing::Awaited,
        Some(reason) if reason.starts_with("the node label") => return Standing::Awaited,
        Some(reason) => format!("It stays disarmed by {reason}."),
        None if state.is_braked => {
            "Its brake holds. To say that the ledger is right, disarm it and arm it.".to_owned()
        }
        None => return Standing::Confirmed,
    })
}

async fn label(fleet: &Fleet, node: &Node, disarms: bool) -> Result<()> {
    let key = if node.state.disarm_label.is_empty() { USUAL_LABEL } else { &node.state.disarm_label };
    let patch = json!({"metadata": {"labels": {key: disarms.then_some("true")}}});
    fleet.connection.write(Method::PATCH, &format!("/api/v1/nodes/{}", node.name), &patch).await
}

pub async fn run(fleet: &Fleet, Options { all }: &Options, disarms: bool) -> Result<u8> {
    let flags = &fleet.flags;
    let has_selector = flags.selector.as_ref().is_some_and(|selector| !selector.trim().is_empty());
    ensure!(
        *all || has_selector || !flags.node.is_empty(),
        "say which nodes, with --selector, --node or --all"
    );
    let (chosen, mut report, progress) =
        (fleet.survey().await?.nodes, Report::default(), Progress("have confirmed"));
    let labelling = stream::iter(&chosen).map(async |node| (node, label(fleet, node, disarms).await));
    let (mut labelled, mut awaited) = (labelling.buffer_unordered(flags.parallel.into()), Vec::new());
    while let Some((node, result)) = labelled.next().await {
        match result {
            Ok(()) => awaited.push(node.name.clone()),
            Err(error) => {
                report.unconfirmed.add(&node.name, &format!("Its label cannot be changed: {error:#}"))
            }
        }
    }
    // The label may be what the selector chose by.
    let whole = Fleet::connect(super::Flags { selector: None, node: Vec::new(), ..flags.clone() }).await?;
    let deadline = Instant::now() + flags.timeout;
    while !awaited.is_empty() && Instant::now() < deadline {
        progress.show(report.confirmed.len(), chosen.len());
        tokio::time::sleep(POLL).await;
        for node in whole.survey().await.map(|survey| survey.nodes).unwrap_or_default() {
            let Some(place) = awaited.iter().position(|name| *name == node.name) else { continue };
            match standing(&node, disarms) {
                Standing::Awaited => continue,
                Standing::Confirmed => report.confirmed.push(node.name),
                Standing::Hopeless(why) => report.unconfirmed.add(&node.name, &why),
            }
            awaited.swap_remove(place);
        }
    }
    drop(progress);
    awaited.iter().for_each(|node| report.unconfirmed.add(node, "Its agent has not confirmed in time."));
    fleet.output().print(&report, || {
        let (state, count) =
            (if disarms { "disarmed" } else { "no longer disarmed" }, report.confirmed.len());
        format!(
            "{count} of {} nodes have confirmed that they are {state}.\n{}",
            chosen.len(),
            report.unconfirmed.text("Not confirmed")
        )
    })?;
    Ok(if report.unconfirmed.is_empty() { 0 } else { FAILED })
}
