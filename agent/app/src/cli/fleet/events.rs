//! `kubectl allocguard events`. To follow a few nodes, each gets a stream. Of many, a node is asked only when its
//! object shows that it has new records.

use std::collections::BTreeMap;
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime};

use allocguard_core::model::{Rule, Severity};
use anyhow::{Context, Result, ensure};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::Command;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use super::asking::{Answers, END_WITH_STDIN, words};
use super::nodes::Node;
use super::{Fleet, Format};
use crate::audit::Stored;
use crate::cli::{complain, events, parse_time, print};
use crate::clients::{in_time, program};
use crate::text::{self, parse_name};

const SURVEY_PAUSE: Duration = Duration::from_secs(10);
const MOST_LINE_BYTES: u64 = 1 << 20;
const USUAL_PERIOD: Duration = Duration::from_secs(3600);

#[derive(clap::Args)]
pub struct Options {
    /// Go on printing new records, also across upgrades of the agents
    #[arg(long, short)]
    follow: bool,
    /// From this long ago, or from this date [default: 1h, or now with --follow]
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    since: Option<SystemTime>,
    /// Only findings of these rules
    #[arg(long, value_delimiter = ',', value_parser = parse_name::<Rule>)]
    rule: Vec<Rule>,
    /// Only findings of at least this severity: info, warning or critical
    #[arg(long, value_parser = parse_name::<Severity>)]
    severity: Option<Severity>,
    /// Only records about this workload or pod; a final * matches any ending
    #[arg(long, value_name = "NAME")]
    workload: Option<String>,
    /// Only records of these types
    #[arg(long, value_delimiter = ',', default_value = "finding,gap,agent", value_parser = ["finding", "event", "gap", "agent"])]
    r#type: Vec<String>,
}

impl Options {
    fn arguments(&self, namespace: Option<&String>) -> Vec<String> {
        let usual = || SystemTime::now() - if self.follow { Duration::ZERO } else { USUAL_PERIOD };
        let since = text::date(self.since.unwrap_or_else(usual));
        let mut all = words(["events", "--output=json", "--since", &since, "--type", &self.r#type.join(",")]);
        all.extend(self.rule.iter().map(|rule| format!("--rule={rule}")));
        all.extend(self.severity.map(|least| format!("--severity={least}")));
        let name = Vec::from_iter(namespace.into_iter().chain(&self.workload).cloned()).join("/");
        all.extend((!name.is_empty()).then(|| format!("--workload={name}")));
        all
    }
}

/// Returns whether anyone still reads.
fn show(node: &str, record: &Stored, format: Format) -> Result<bool> {
    print(&match format {
        Format::Json => text::inert_json(record.0.to_string()) + "\n",
        Format::Text => format!("{} {}", text::inert(node), events::line(record)),
    })
}

#[derive(Default)]
struct Cursor {
    printed: Arc<AtomicU64>,
    /// The node's `last_seq` and heartbeat when it was last asked, unless that has failed.
    asked_at: Option<(u64, String)>,
    is_busy: bool,
    /// The last that was told.
    problem: Option<String>,
}

/// Returns whether anyone still reads.
async fn relay(mut command: Command, node: &str, printed: &AtomicU64, format: Format) -> Result<bool> {
    // The pipe closes however this process ends.
    let mut child = program::start(&mut command, Stdio::piped())?;
    let (mut lines, stderr) =
        (BufReader::new(child.stdout.take().context("it has no output")?), child.stderr.take());
    let mut line = Vec::new();
    while (&mut lines).take(MOST_LINE_BYTES).read_until(b'\n', &mut line).await? > 0 {
        let record = Stored::parse(&std::mem::take(&mut line)).context("its answer is cut off")?;
        printed.store(record.number("seq"), Ordering::Relaxed);
        if !show(node, &record, format)? {
            return Ok(false);
        }
    }
    let stderr = text::lossy(program::read_to_limit(stderr, 1).await?);
    let output = program::Output { code: child.wait().await?.code(), stdout: Vec::new(), stderr };
    ensure!(output.code == Some(0), output.complaint());
    Ok(true)
}

async fn follow(fleet: &Fleet, arguments: &[String], mut nodes: Vec<Node>) -> Result<u8> {
    let (flags, parallel) = (&fleet.flags, usize::from(fleet.flags.parallel));
    let (mut cursors, mut asking) = (BTreeMap::<String, Cursor>::new(), JoinSet::new());
    let is_streaming = nodes.len() <= parallel;
    loop {
        let next_survey = Instant::now() + SURVEY_PAUSE;
        // Those that have never been asked come first, so that a large fleet gets through.
        nodes.sort_by_key(|node| {
            cursors.get(&node.name).is_none_or(|own| own.asked_at.is_none() && own.problem.is_none())
        });
        loop {
            while (is_streaming || asking.len() < parallel)
                && let Some(node) = nodes.pop()
            {
                let (cursor, now_at) = (
                    cursors.entry(node.name.clone()).or_default(),
                    Some((node.state.last_seq, node.state.heartbeat.clone())),
                );
                if cursor.is_busy || (!is_streaming && cursor.asked_at == now_at) {
                    continue;
                }
                (cursor.is_busy, cursor.asked_at) = (true, now_at);
                let (printed, format) = (cursor.printed.clone(), flags.output);
                let mut own =
                    [arguments, &[format!("--after-seq={}", printed.load(Ordering::Relaxed))]].concat();
                own.extend(words(["--follow", END_WITH_STDIN]).into_iter().filter(|_| is_streaming));
                let (command, limit) =
                    (flags.command_on(&node, &own), if is_streaming { Duration::MAX } else { flags.timeout });
                asking.spawn(async move {
                    let outcome =
                        in_time(limit, async { relay(command?, &node.name, &printed, format).await }).await;
                    (node.name, outcome)
                });
            }
            let (node, outcome) = tokio::select! {
                Some(ended) = asking.join_next() => ended?,
                () = sleep_until(next_survey) => break,
            };
            if matches!(outcome, Ok(false)) {
                return Ok(0);
            }
            let (cursor, problem) =
                (cursors.entry(node.clone()).or_default(), outcome.err().map(|error| format!("{error:#}")));
            if let Some(why) = problem.as_ref().filter(|_| problem != cursor.problem) {
                complain(&format!("{node} is not followed for now: {why}"));
            }
            cursor.asked_at.take_if(|_| problem.is_some());
            (cursor.is_busy, cursor.problem) = (false, problem);
        }
        nodes = fleet
            .survey()
            .await
            .inspect_err(|error| complain(&format!("{error:#}")))
            .map_or(nodes, |survey| survey.nodes);
    }
}

pub async fn run(fleet: &Fleet, options: &Options) -> Result<u8> {
    let (survey, arguments) = (fleet.survey().await?, options.arguments(fleet.flags.namespace.as_ref()));
    if options.follow {
        return follow(fleet, &arguments, survey.nodes).await;
    }
    let parse = |bytes: &[u8]| serde_json::Deserializer::from_slice(bytes).into_iter().collect();
    let Answers::<Vec<Stored>> { by_node, unknown } = fleet.ask_all(&survey.nodes, &arguments, parse).await;
    let mut records =
        Vec::from_iter(by_node.iter().flat_map(|(node, own)| own.iter().map(move |record| (node, record))));
    records.sort_by_key(|(_, record)| record.text("time"));
    for (node, record) in records {
        if !show(node, record, fleet.flags.output)? {
            break;
        }
    }
    eprint!("{}{}", unknown.text("Unknown"), survey.caveat());
    Ok(super::exit_code(false, !unknown.is_empty()))
}
