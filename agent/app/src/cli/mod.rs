//! The command line, one module per command.

mod check;
mod doctor;
mod inspect;
mod switch;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Parser, ValueEnum};
use serde::Serialize;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::settings::Settings;
use crate::{daemon, kernel, text};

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
    /// Suspend refusals and repairs, with or without an agent
    Disarm(switch::Options),
    /// Resume refusals and repairs
    Arm(switch::Options),
    /// Remove everything from the kernel
    Unload(switch::Options),
    /// The child process of the start-up trial
    #[command(hide = true)]
    TrialOpen,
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
        let text = if self.output == Format::Json {
            serde_json::to_string_pretty(result)? + "\n"
        } else {
            as_text()
        };
        // A reader such as `head` may leave early.
        match io::stdout().write_all(text.as_bytes()) {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
            _ => Ok(()),
        }
    }
}

fn complain(message: &str) {
    let _ = writeln!(io::stderr(), "allocguard: {}", text::inert(message));
}

/// Completes the settings from the configuration file, and starts logging.
fn prepare(settings: Settings, quiet: bool) -> Result<Settings> {
    let settings = settings.load()?;
    let level = Some(settings.log_level()?).filter(|level| !quiet || *level != Level::INFO);
    let own_only =
        Targets::new().with_default(Level::WARN).with_target("allocguard", level.unwrap_or(Level::WARN));
    let lines =
        tracing_subscriber::fmt::layer().with_target(false).with_ansi(false).log_internal_errors(false);
    let _ = tracing_subscriber::registry().with(own_only).with(lines.with_writer(io::stderr)).try_init();
    Ok(settings)
}

async fn dispatch(command: Command) -> Result<u8> {
    match command {
        Command::Run(settings) => daemon::run(&prepare(settings, false)?).await.map(|()| 0),
        Command::Check(options) => check::run(options).await,
        Command::Doctor(options) => doctor::run(options).await,
        Command::Inspect(options) => inspect::run(&options),
        Command::Disarm(options) => switch::disarm(options).await,
        Command::Arm(options) => switch::arm(&options),
        Command::Unload(options) => switch::unload(options).await,
        Command::TrialOpen => Ok(kernel::open_trial_device().into()),
    }
}

pub fn main() -> ExitCode {
    let command = Command::parse();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let result = runtime.map_err(anyhow::Error::from).and_then(|runtime| runtime.block_on(dispatch(command)));
    ExitCode::from(result.unwrap_or_else(|error| {
        complain(&format!("{error:#}"));
        FAILED
    }))
}
