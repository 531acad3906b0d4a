//! The command line, one module per command.

mod chart_test;
mod check;
mod control;
mod doctor;
mod events;
mod explain;
mod fleet;
mod inspect;
mod intruders;
mod purge;
mod report;
mod retire;
mod runbook;
mod status;
mod summary;
mod switch;
mod top;

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::SystemTime;

use allocguard_core::model::abridged;
use anyhow::{Context, Result};
use clap::{Args, CommandFactory, FromArgMatches, Parser, ValueEnum};
use serde::Serialize;
use tracing::Level;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::fmt::MakeWriter;
use tracing_subscriber::prelude::*;

use crate::daemon::{host_copy, succession};
use crate::host::{container, names};
use crate::settings::{Mistakes, Settings};
use crate::{audit, daemon, kernel, text};

/// Something was found: a finding, a missing capability, or a bad file.
const FOUND: u8 = 1;
/// The command could not do its job. clap uses the same code for a wrong command line.
const FAILED: u8 = 2;

/// Guards the exclusive CPUs and devices that an orchestrator has promised
#[derive(Parser)]
#[command(name = "allocguard", version)]
enum Command {
    /// Run the agent: records on stdout, logs on stderr
    Run(Settings),
    /// Scan once, with no agent and no eBPF. Exits 0 if clean, 1 with findings, 2 if it could not check
    Check(check::Options),
    /// Try what this kernel and node allow, and say how to get the rest
    Doctor(doctor::Options),
    /// Decode state files, recognised by their content
    Inspect(inspect::Options),
    /// Show the node at a glance: CPUs, devices, plugins, open findings and coverage
    Status(status::Options),
    /// Show live who takes time on exclusive CPUs
    Top(top::Options),
    /// Print the journal's records, from the agent or without one
    Events(events::Options),
    /// Say who was promised a CPU, a device or a workload's share, who can reach it, and who changed it; or what a rule means
    Explain(explain::Options),
    /// Say what enforce would have done. Exits 0 if it is safe to turn on, and else 1
    Summary(summary::Options),
    /// Keep a known finding out of alerts for a while
    Silence(control::SilenceOptions),
    /// For a while, silence all findings and suspend refusals and repairs
    Maintenance(control::MaintenanceOptions),
    /// Have the agent read its configuration again, as SIGHUP does
    Reload(control::Common),
    /// Write one archive for a bug report
    Report(report::Options),
    /// Suspend refusals and repairs, with or without an agent
    Disarm(switch::Options),
    /// Resume refusals and repairs
    Arm(switch::Options),
    /// Remove everything from the kernel
    Unload(switch::Options),
    /// Remove all that a stopped agent has left: programs, files, the journal and the node's condition
    Purge(purge::Options),
    /// Print the JSON Schema of a record
    Schema,
    /// Print the completions for a shell
    Completions { shell: clap_complete::Shell },
    /// Print the manual page, in roff
    Man,
    /// The child process of the start-up trial
    #[command(hide = true)]
    TrialOpen,
    /// What an agent becomes when it has handed the node over
    #[command(hide = true)]
    StandBy(succession::StandBy),
    /// The pod's start-up probe: exits 0 if the node's agent is in this container
    #[command(hide = true)]
    HoldsNode,
    /// The chart's uninstall hook
    #[command(hide = true)]
    Retire(retire::Options),
    /// The chart's test, on each node
    #[command(hide = true)]
    TryNode(Settings),
    /// What that pod does afterwards, since a DaemonSet's may not end
    #[command(hide = true)]
    Rest,
    /// The chart's test, which gathers the nodes' results
    #[command(hide = true)]
    GatherTrials(retire::Options),
}

impl Command {
    /// The hidden ones inherit the variable from an agent that is on the host already.
    fn enters_host(&self) -> bool {
        let is_wanted =
            std::env::var("ALLOCGUARD_ENTER_HOST").is_ok_and(|value| ["1", "true"].contains(&&*value));
        is_wanted && !matches!(self, Self::TrialOpen | Self::StandBy(_))
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    Text,
    Json,
}

#[derive(Args)]
struct Output {
    /// How to print the result
    #[arg(long, short, env = "ALLOCGUARD_OUTPUT", value_name = "FORMAT", default_value = "text")]
    output: Format,
}

impl Output {
    fn print(&self, result: &impl Serialize, as_text: impl FnOnce() -> String) -> Result<()> {
        self.try_print(result, as_text).map(drop)
    }

    /// Returns whether anyone still reads.
    fn try_print(&self, result: &impl Serialize, as_text: impl FnOnce() -> String) -> Result<bool> {
        print(&if self.output == Format::Json {
            text::inert_json(serde_json::to_string_pretty(result)? + "\n")
        } else {
            as_text()
        })
    }
}

/// A reader such as `head` may leave early.
fn print(text: &str) -> Result<bool> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        written => Ok(written.is_ok()),
    }
}

fn complain(message: &str) {
    let _ = writeln!(io::stderr(), "allocguard: {}", text::inert(&abridged(message)));
}

/// A duration before now, or a date. One with no offset is in UTC.
fn parse_time(text: &str) -> Result<SystemTime, String> {
    let ago = || SystemTime::now().checked_sub(humantime::parse_duration(text).ok()?);
    let date =
        ["", "Z", "T00:00Z"].iter().find_map(|rest| format!("{text}{rest}").parse::<jiff::Timestamp>().ok());
    date.map(SystemTime::from).or_else(ago).map(|time| time.max(SystemTime::UNIX_EPOCH)).ok_or_else(|| {
        "give a duration such as 2h, or a date such as 2026-05-01T14:30 in UTC or 2026-05-01T16:30+02:00"
            .to_owned()
    })
}

/// For a command that asks the agent, and needs the agent's settings only to scan in its place.
fn without_the_agents_flags(command: clap::Command, agents: &clap::Command) -> clap::Command {
    let is_the_agents = |flag: &clap::Arg| {
        !["config", "state_dir"].contains(&flag.get_id().as_str())
            && agents.get_arguments().any(|own| own.get_id() == flag.get_id())
    };
    command
        .mut_args(|flag| if is_the_agents(&flag) { flag.hide(true) } else { flag })
        .after_help("It also takes the flags of `allocguard run`, which matter when no agent runs.")
}

fn command_line() -> clap::Command {
    let brief = ["status", "top", "explain", "report", "purge"];
    let agents = Settings::augment_args(clap::Command::new("run"));
    let hide = |command| without_the_agents_flags(command, &agents);
    brief.into_iter().fold(Command::command(), |all, name| all.mut_subcommand(name, hide))
}

/// One page, with a section for each command.
fn manual() -> Result<String> {
    let (mut command, mut page) = (command_line().disable_help_subcommand(true), Vec::new());
    command.build();
    let whole = clap_mangen::Man::new(command.clone());
    whole.render_title(&mut page)?;
    whole.render_name_section(&mut page)?;
    whole.render_synopsis_section(&mut page)?;
    for own in command.get_subcommands().filter(|own| !own.is_hide_set()) {
        let (part, mut text) = (clap_mangen::Man::new(own.clone()), Vec::new());
        part.render_description_section(&mut text)?;
        part.render_options_section(&mut text)?;
        let title = format!(".SH \"ALLOCGUARD {}\"", own.get_name().to_uppercase());
        page.extend(
            String::from_utf8(text)?
                .replace(".SH DESCRIPTION", &title)
                .replace(".SH OPTIONS\n", "")
                .into_bytes(),
        );
    }
    Ok(String::from_utf8(page)?)
}

fn completions(shell: clap_complete::Shell) -> String {
    let mut script = Vec::new();
    let whole = Command::command();
    let offered = whole.get_subcommands().filter(|own| !own.is_hide_set()).cloned();
    let mut command =
        clap::Command::new("allocguard").version(env!("CARGO_PKG_VERSION")).subcommands(offered);
    clap_complete::generate(shell, &mut command, "allocguard", &mut script);
    String::from_utf8_lossy(&script).into_owned()
}

fn start_logging(level: Level, writer: impl for<'a> MakeWriter<'a> + Send + Sync + 'static) {
    // The Kubernetes client would log each failed request of an outage, which the agent reports once.
    let own_only = Targets::new()
        .with_default(Level::WARN)
        .with_target("kube_client::client::builder", LevelFilter::OFF)
        .with_target("allocguard", level);
    let lines =
        tracing_subscriber::fmt::layer().with_target(false).with_ansi(false).log_internal_errors(false);
    let _ = tracing_subscriber::registry().with(own_only).with(lines.with_writer(writer)).try_init();
}

/// Completes the settings from the configuration file, and starts logging. A command has no `info` to tell.
fn prepare(settings: Settings) -> Result<Settings> {
    let settings = settings.load()?;
    let level = settings.log_level()?;
    start_logging(if level == Level::INFO { Level::WARN } else { level }, io::stderr);
    Ok(settings)
}

async fn run_agent(flags: Settings) -> Result<u8> {
    // First of all, so that it is there when the agent cannot start.
    if let Some(Err(error)) = host_copy::path().as_deref().map(host_copy::write) {
        complain(&format!("{error:#}"));
    }
    let (settings, log) = (flags.clone().load()?, audit::Log::start()?);
    let writer = log.clone();
    start_logging(settings.log_level()?, move || writer.clone());
    let address = settings.listen();
    let result = daemon::run(flags, settings).await;
    log.drain();
    result?.map_or(Ok(0), |successor| Err(succession::make_way_for(successor, address)))
}

async fn dispatch(command: Command) -> Result<u8> {
    match command {
        Command::Run(settings) => run_agent(settings).await,
        Command::Check(options) => check::run(options).await,
        Command::Doctor(options) => doctor::run(options).await,
        Command::Inspect(options) => inspect::run(&options),
        Command::Status(options) => status::run(options).await,
        Command::Top(options) => top::run(options).await,
        Command::Events(options) => events::run(&options),
        Command::Explain(options) => explain::run(options).await,
        Command::Summary(options) => summary::run(&options),
        Command::Silence(options) => control::silence(options),
        Command::Maintenance(options) => control::maintenance(options),
        Command::Reload(options) => control::reload(&options),
        Command::Report(options) => report::run(options).await,
        Command::Schema => print(&(serde_json::to_string_pretty(&audit::schema())? + "\n")).map(|_| 0),
        Command::Completions { shell } => print(&completions(shell)).map(|_| 0),
        Command::Man => print(&manual()?).map(|_| 0),
        Command::Disarm(options) => switch::disarm(options).await,
        Command::Arm(options) => switch::arm(&options),
        Command::Unload(options) => switch::unload(options).await,
        Command::Purge(options) => purge::run(options).await,
        Command::StandBy(options) => Err(succession::stand_by(options)),
        Command::HoldsNode => Ok(if succession::is_held_here() { 0 } else { FOUND }),
        Command::Retire(options) => retire::run(options).await,
        Command::TryNode(settings) => chart_test::try_node(settings).await,
        Command::Rest => std::future::pending().await,
        Command::GatherTrials(options) => chart_test::gather(options).await,
        Command::TrialOpen => Ok(kernel::open_trial_device().into()),
    }
}

pub fn main() -> ExitCode {
    names::use_built_in_services();
    if fleet::is_called() {
        return conclude(block_on(fleet::run())).into();
    }
    let command =
        Command::from_arg_matches(&command_line().get_matches()).unwrap_or_else(|error| error.exit());
    if !command.enters_host() {
        return conclude(block_on(dispatch(command))).into();
    }
    let on_host = |entered: Result<()>| {
        conclude(entered.context("cannot enter the host").and_then(|()| block_on(dispatch(command))))
    };
    conclude(container::leave_for(on_host).map(|()| FAILED).context("cannot enter the host")).into()
}

fn block_on(command: impl Future<Output = Result<u8>>) -> Result<u8> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(command)
}

fn conclude(result: Result<u8>) -> u8 {
    result.unwrap_or_else(|error| {
        match error.downcast_ref() {
            Some(Mistakes(lines)) => drop(writeln!(io::stderr(), "allocguard: {lines}")),
            None => complain(&format!("{error:#}")),
        }
        FAILED
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_date_may_have_an_offset_and_is_else_in_utc() {
        let dates = [
            "2026-01-05T10:00:00+01:00",
            "2026-01-05T03:30-05:30",
            "2026-01-05 09:00",
            "2026-01-05T09:00:00.0Z",
            "2026-01-05T09:00:00",
        ];
        assert_eq!(dates.map(|one| text::date(parse_time(one).unwrap())), ["2026-01-05T09:00:00Z"; 5]);
        assert_eq!(parse_time("100y"), Ok(SystemTime::UNIX_EPOCH));
        assert_eq!(text::date(parse_time("2026-01-05").unwrap()), "2026-01-05T00:00:00Z");
        assert!(
            parse_time("2h").unwrap().elapsed().unwrap().as_secs() >= 7200
                && parse_time("2026-13-01").is_err()
        );
    }

    #[test]
    fn status_lists_its_own_flags_and_takes_the_agents() {
        let help =
            command_line().try_get_matches_from(["allocguard", "status", "--help"]).unwrap_err().to_string();
        assert!(
            help.contains("--watch") && help.contains("--state-dir") && !help.contains("--lease"),
            "{help}"
        );
        assert!(command_line().try_get_matches_from(["allocguard", "status", "--lease", "1h"]).is_ok());
    }
}
