//! `allocguard silence`, `maintenance` and `reload`: the commands that ask a running agent to change.

use std::time::{Duration, SystemTime};

use allocguard_core::model::Rule;
use anyhow::{Context, Result, ensure};
use clap::ArgGroup;

use super::Output;
use crate::audit::Silence;
use crate::daemon::client;
use crate::daemon::control::Request;
use crate::settings::StateDir;
use crate::text;
use crate::text::parse_name;

const LONGEST: Duration = Duration::from_secs(366 * 86_400);
const MAX_REASON_BYTES: usize = 1024;

#[derive(clap::Args)]
pub struct Common {
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    place: StateDir,
}

#[derive(clap::Args)]
struct Terms {
    /// How long it lasts, such as 2h or 7d
    #[arg(long = "for", value_name = "DURATION", value_parser = humantime::parse_duration, required_unless_present = "end")]
    duration: Option<Duration>,
    /// Why, for the journal and for the next operator
    #[arg(long, value_name = "TEXT", required_unless_present = "end")]
    reason: Option<String>,
}

#[derive(clap::Args)]
#[command(group = ArgGroup::new("what").required(true).multiple(true).args(["finding", "rule", "workload", "end"]))]
pub struct SilenceOptions {
    /// The id of an open finding. It stays silenced if it comes back
    #[arg(conflicts_with_all = ["rule", "workload"])]
    finding: Option<String>,
    /// All findings of this rule
    #[arg(long, value_parser = parse_name::<Rule>)]
    rule: Option<Rule>,
    /// All findings whose `workload` is this workload, pod or namespace, and not those where it is the `other`; a final * matches any ending
    #[arg(long, value_name = "NAME")]
    workload: Option<String>,
    /// End the silence with this id
    #[arg(long, value_name = "ID", conflicts_with_all = ["finding", "rule", "workload", "duration", "reason"])]
    end: Option<String>,
    #[command(flatten)]
    terms: Terms,
    #[command(flatten)]
    common: Common,
}

#[derive(clap::Args)]
pub struct MaintenanceOptions {
    /// End it now
    #[arg(long, conflicts_with_all = ["duration", "reason"])]
    end: bool,
    #[command(flatten)]
    terms: Terms,
    #[command(flatten)]
    common: Common,
}

impl Terms {
    fn silence(self, id: String) -> Result<Silence> {
        let (duration, reason) = (self.duration.unwrap_or_default(), self.reason.unwrap_or_default());
        ensure!((Duration::from_secs(1)..=LONGEST).contains(&duration), "--for must be from 1s to 366d");
        ensure!(
            !reason.trim().is_empty() && reason.len() <= MAX_REASON_BYTES,
            "--reason must have from 1 to {MAX_REASON_BYTES} bytes"
        );
        let user = ["SUDO_USER", "USER"].into_iter().find_map(|name| std::env::var(name).ok());
        let by = user.unwrap_or_else(|| format!("uid {}", nix::unistd::getuid()));
        let until =
            humantime::format_rfc3339_seconds(SystemTime::now().max(SystemTime::UNIX_EPOCH) + duration)
                .to_string();
        Ok(Silence { id, reason, until, by, ..Silence::default() })
    }
}

impl Common {
    fn send(&self, request: Request) -> Result<u8> {
        let id = if let Request::Silence(silence, _) = &request { Some(silence.id.clone()) } else { None };
        let message: String = client::ask(&self.place.settings()?, request)?.context("no agent runs")?;
        self.output
            .print(&serde_json::json!({"id": id, "message": message}), || text::inert(&message) + "\n")?;
        Ok(0)
    }
}

pub fn silence(SilenceOptions { finding, rule, workload, end, terms, common }: SilenceOptions) -> Result<u8> {
    common.send(match end {
        Some(id) => Request::EndSilence(id),
        None => Request::Silence(
            Silence { rule, workload, ..terms.silence(format!("{:08x}", fastrand::u32(..)))? },
            finding,
        ),
    })
}

pub fn maintenance(MaintenanceOptions { end, terms, common }: MaintenanceOptions) -> Result<u8> {
    let id = Silence::MAINTENANCE.to_owned();
    common.send(if end {
        Request::EndSilence(id)
    } else {
        Request::Silence(Silence { maintenance: true, ..terms.silence(id)? }, None)
    })
}

pub fn reload(common: &Common) -> Result<u8> {
    common.send(Request::Reload)
}
