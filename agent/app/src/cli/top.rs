//! `allocguard top`: who takes time on exclusive CPUs, live.

use std::io::{self, IsTerminal};
use std::time::Duration;

use allocguard_core::model::{CpuSet, Intrusion, Solitude};
use anyhow::Result;
use serde::Serialize;

use super::status::{CLEAR, Source};
use super::{Format, Output, intruders};
use crate::settings::Settings;
use crate::text;

const REFRESH: Duration = Duration::from_secs(1);
/// So many owners, and so many intruders of each, fit on one screen.
const MOST_OWNERS: usize = 5;
const MOST_LINES: usize = 16;

#[derive(clap::Args)]
pub struct Options {
    /// Print one picture, and end
    #[arg(long)]
    once: bool,
    /// Show every owner and every intruder, also past one screen
    #[arg(long, short)]
    all: bool,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    settings: Settings,
}

#[derive(Serialize)]
struct Picture {
    node: String,
    agent_runs: bool,
    fenced_cpus: CpuSet,
    /// The most disturbed comes first. Each intruder has one entry for all of an owner's CPUs.
    owners: Vec<Solitude>,
}

fn taken(owner: &Solitude) -> f64 {
    owner.intrusions.iter().fold(0.0, |sum, one| sum + one.percent)
}

impl Picture {
    fn draw(&self, shows_all: bool) -> String {
        let mut screen = format!("{}: time taken from the owners of exclusive CPUs", text::inert(&self.node));
        screen += if self.agent_runs { "\n" } else { ", measured here since no agent runs\n" };
        if !self.fenced_cpus.is_empty() {
            screen += &format!("The host is fenced off CPUs {}.\n", self.fenced_cpus);
        }
        if self.owners.is_empty() {
            return screen + "No running workload has exclusive CPUs.\n";
        }
        let shown = if shows_all { self.owners.len() } else { self.owners.len().min(MOST_OWNERS) };
        let room = if shows_all { usize::MAX } else { (MOST_LINES / shown).saturating_sub(1).max(1) };
        for owner in self.owners.iter().take(shown) {
            screen += &format!("\n{} on CPUs {}: ", text::inert(&text::joined(&owner.owners)), owner.cpus);
            if owner.intrusions.is_empty() {
                screen += &format!("{}\n", intruders::absence([owner].into_iter()));
                continue;
            }
            screen += &format!(
                "{}{:.1}% of a CPU\n",
                if owner.is_partial { "at least " } else { "" },
                taken(owner)
            );
            screen.extend(
                intruders::table(owner.intrusions.iter().take(room))
                    .lines()
                    .map(|line| format!("  {line}\n")),
            );
        }
        let is_cut =
            self.owners.len() > shown || self.owners.iter().any(|owner| owner.intrusions.len() > room);
        screen + if is_cut { "\nThere is more; see --all.\n" } else { "" }
    }
}

pub async fn run(options: Options) -> Result<u8> {
    let is_live = !options.once && io::stdout().is_terminal() && options.output.output == Format::Text;
    let mut source = Source::new(&options.settings);
    loop {
        let overview = source.measured_overview(false).await?;
        let ranked = |one: Solitude| Solitude { intrusions: Intrusion::ranked(&one.intrusions), ..one };
        let mut owners: Vec<_> = overview.isolation.into_iter().map(ranked).collect();
        owners.sort_by(|one, other| taken(other).total_cmp(&taken(one)));
        let picture = Picture {
            node: overview.node,
            agent_runs: overview.agent_runs,
            fenced_cpus: overview.fenced_cpus,
            owners,
        };
        let clear = if is_live { CLEAR } else { "" };
        if !options.output.try_print(&picture, || clear.to_owned() + &picture.draw(options.all))?
            || options.once
        {
            return Ok(0);
        }
        tokio::time::sleep(REFRESH).await;
    }
}
