//! `cargo xtask bench`. The measuring is in `tests/src/bench`, which runs inside the guests.

mod chart;
mod table;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::dist::{Arch, binary};
use crate::lab::{self, Guest, Kernel, Machine, Payload, Special};
use crate::packages::{TOOLS_VARIABLE, test_tools};
use crate::setup;
use crate::shell::{Run, step, workspace, write_between};

const LIMIT: Duration = Duration::from_secs(60 * 60);
/// A part takes minutes, so it meets the emulator's faults more often than a scenario does.
const ATTEMPTS: u32 = 4;
/// The one part whose guest goes by real time.
const NOISE: &str = "noise";
/// The one part that needs no guest.
const FLEET: &str = "fleet";
const PARTS: [&str; 6] = ["usual", "large", "authorities", "systemd", NOISE, FLEET];
const TABLE_MARK: &str = "<!-- cargo xtask bench --write -->\n";

#[derive(clap::Args)]
pub struct Options {
    /// Measure only the node of this size, the other authorities, telling systemd of a repair, the accuracy of stolen time, or a fleet's status
    #[arg(long, value_parser = PARTS)]
    only: Option<String>,
    /// Show where the agent's instructions go in these measures, such as "idle,rearm". The figures are then too high
    #[arg(long, value_name = "MEASURES")]
    profile: Option<String>,
    /// Measure this static binary, and build none
    #[arg(long, value_name = "FILE")]
    agent: Option<PathBuf>,
    /// Put the table and the chart into the docs
    #[arg(long, conflicts_with_all = ["only", "profile"])]
    write: bool,
}

/// By measure and column.
#[derive(Default)]
pub struct Figures(BTreeMap<(String, String), f64>);

impl Figures {
    fn get(&self, measure: &str, column: &str) -> Option<f64> {
        self.0.get(&(measure.to_owned(), column.to_owned())).copied()
    }

    fn take_in(&mut self, line: &str) {
        if let ["figure", measure, column, value] = line.split('\t').collect::<Vec<_>>()[..] {
            self.0.extend(value.parse().map(|value| ((measure.to_owned(), column.to_owned()), value)));
        }
    }
}

fn measure(part: &str, payload: &Payload, profile: &str) -> Result<Figures> {
    let machine = match part {
        NOISE => Machine { kernel: Kernel::REAL_TIME, special: Some(Special::Tickless), ..Machine::SMALL },
        "systemd" => Machine { special: Some(Special::Counting), ..Machine::NODE },
        _ => Machine { special: Some(Special::Counting), ..Machine::SMALL },
    };
    let command = format!("PROFILE='{profile}' scenarios bench {part}");
    for _ in 1..ATTEMPTS {
        let mut guest = machine.start(payload)?;
        let figures = figures_of(&mut guest, &command);
        if figures.is_ok() || !guest.hit_emulator_bug() {
            return figures;
        }
        step(format!("The emulator broke the guest for {part:?}, so that part runs again"));
    }
    figures_of(&mut machine.start(payload)?, &command)
}

fn measure_fleet(agent: &Path) -> Result<Figures> {
    let (mut figures, mut scenarios) = (Figures::default(), Command::new(Payload::binary("scenarios")));
    let output =
        scenarios.args(["bench", FLEET]).arg(agent).env(TOOLS_VARIABLE, test_tools()?).read_text()?;
    for line in output.lines() {
        eprintln!("    {line}");
        figures.take_in(line);
    }
    Ok(figures)
}

fn figures_of(guest: &mut Guest, command: &str) -> Result<Figures> {
    let mut figures = Figures::default();
    let passed = guest.run(command, LIMIT, |line| {
        eprintln!("    {line}");
        figures.take_in(line);
    })?;
    ensure!(passed, "the measuring failed\n{}", guest.logs());
    Ok(figures)
}

pub fn run(options: &Options) -> Result<()> {
    setup::run()?;
    lab::prepare()?;
    let agent =
        options.agent.clone().map_or_else(|| binary::build(Arch::Amd64, options.profile.is_some()), Ok)?;
    let payload = Payload::with_agent(&agent)?;
    if options.only.as_deref() != Some(FLEET) {
        Machine { special: Some(Special::Counting), ..Machine::SMALL }.prepare(&payload)?;
    }
    step("Measuring");
    let parts = PARTS.into_iter().filter(|part| options.only.as_ref().is_none_or(|only| only == part));
    let (alone, parts): (Vec<_>, Vec<_>) = parts.partition(|part| [NOISE, FLEET].contains(part));
    let (payload, profile) = (&payload, options.profile.as_deref().unwrap_or_default());
    let mut figures = Figures::default();
    std::thread::scope(|scope| {
        for guest in parts
            .into_iter()
            .map(|part| scope.spawn(move || measure(part, payload, profile)))
            .collect::<Vec<_>>()
        {
            figures.0.extend(guest.join().ok().context("a thread of the benchmark panicked")??.0);
        }
        anyhow::Ok(())
    })?;
    for part in alone {
        figures
            .0
            .extend(if part == FLEET { measure_fleet(&agent) } else { measure(part, payload, profile) }?.0);
    }
    let table = table::render(&figures);
    println!("{table}");
    if options.write {
        write_between("docs/performance.md", TABLE_MARK, |_| table)?;
        fs::write(workspace().join("docs/performance.svg"), chart::render(&figures))?;
    }
    let excess = table::excess(&figures, options.only.is_none());
    ensure!(excess.is_empty() || options.profile.is_some(), "over the limit:\n  {}", excess.join("\n  "));
    Ok(())
}
