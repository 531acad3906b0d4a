//! `cargo xtask test`: format, lints, unit tests, then the scenarios in their guests.

mod parts;
mod passed;
mod pool;
mod scenario;
mod support;

use std::env::consts::ARCH;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use self::parts::Part;
use self::passed::Passed;
use self::scenario::Scenario;
use crate::lab::{self, Machine, Payload, guest_cargo};
use crate::packages::{TOOLS_VARIABLE, conda, test_tools};
use crate::shell::{Run, cargo, step, target_dir, workspace};
use crate::{dist, setup};

const CHECKS: &str = "the checks";
/// Scenarios for one boot of a small guest.
const BATCH: usize = 16;

#[derive(clap::Args)]
pub struct Options {
    /// Run only the guest scenarios whose names contain one of these, and nothing else
    filters: Vec<String>,
    /// Add the other kernels, cgroup versions, runtimes and orchestrators, and the soaks
    #[arg(long)]
    full: bool,
    /// Run only these parts
    #[arg(long, value_delimiter = ',')]
    part: Vec<Part>,
    /// Leave out what has passed on exactly these sources
    #[arg(long, conflicts_with = "repeat")]
    resume: bool,
    /// Use only the guests whose descriptions contain this, such as "5.10" or "crun"
    #[arg(long, value_name = "TEXT")]
    guest: Option<String>,
    /// Run each scenario so many times, to catch one that fails only now and then
    #[arg(long, value_name = "TIMES", default_value_t = 1)]
    repeat: usize,
    /// Show each scenario's output as it runs
    #[arg(long, short)]
    verbose: bool,
}

impl Options {
    fn wants(&self, part: Part) -> bool {
        self.part.is_empty() || self.part.contains(&part)
    }

    fn machines(&self) -> Vec<Machine> {
        let is_named =
            |machine: &Machine| self.guest.as_ref().is_none_or(|text| machine.to_string().contains(text));
        let all = parts::machines(self.full).into_iter();
        all.filter(|machine| self.wants(Part::of(machine)) && is_named(machine)).collect()
    }
}

fn check(is_full: bool) -> Result<()> {
    lint()?;
    dist::chart::check()?;
    step("Unit tests, the simulation, and the agent beside real servers");
    cargo().args(["test", "--locked", "--package=xtask"]).run()?;
    let schedules = is_full.then_some(("SIMULATION_SCHEDULES", "1000000"));
    guest_cargo("test").env(TOOLS_VARIABLE, test_tools()?).envs(schedules).run()
}

pub fn run(options: &Options) -> Result<()> {
    setup::run()?;
    lab::prepare()?;
    let passed = Passed::open(options.full, options.resume)?;
    let machines = options.machines();
    let has_checks = options.filters.is_empty() && options.guest.is_none() && options.wants(Part::Checks);
    // A whole run needs every node's disk, so those are begun at once.
    let nodes = Vec::from_iter(machines.iter().filter(|machine| has_checks && machine.node.is_some()));
    Machine::prepare_beside(&nodes, || {
        if has_checks && !passed.has(CHECKS) {
            let result = check(options.full);
            passed.note(CHECKS, result.is_ok())?;
            result?;
        }
        if options.part == [Part::Checks] { Ok(()) } else { run_scenarios(options, &machines, &passed) }
    })
}

fn run_scenarios(options: &Options, machines: &[Machine], passed: &Passed) -> Result<()> {
    let mut payload = Payload::build()?;
    let scenarios = scenario::list(options)?;
    let suitable = |machine| scenarios.iter().filter(move |scenario| scenario.suits(machine, options.full));
    let left = |machine| {
        Vec::from_iter(suitable(machine).filter(|scenario| !passed.has(&scenario.title(machine))))
            .repeat(options.repeat)
    };
    let is_needed = |need| machines.iter().flat_map(left).any(|scenario| scenario.needs(need));
    if is_needed("Released") {
        payload = Payload::with_release()?;
    }
    if is_needed("Packages") {
        payload.add_packages(options.full)?;
    }
    let (nodes, small): (Vec<&Machine>, Vec<&Machine>) = machines
        .iter()
        .filter(|machine| !left(machine).is_empty())
        .partition(|machine| machine.node.is_some());
    let is_arm = |machine: &Machine| Part::of(machine) == Part::Arm64;
    let for_arm = small.iter().copied().any(is_arm).then(Payload::for_arm64).transpose()?;
    let run_on = |machine: &Machine, scenarios: &Vec<&Scenario>| {
        let payload = for_arm.as_ref().filter(|_| is_arm(machine)).unwrap_or(&payload);
        run_batch(scenarios, machine, payload, passed, options.verbose)
    };
    let mut batches = Vec::new();
    for machine in small {
        machine.prepare(&payload)?;
        batches.extend(left(machine).chunks(BATCH).map(|part| (machine, part.to_vec())));
    }
    let mut singles = Vec::new();
    for &node in &nodes {
        singles.extend(left(node).into_iter().enumerate().map(|(turn, scenario)| (turn, node, scenario)));
    }
    // Each kind of node is first booted and saved while another works. Then come the longest, which install something.
    singles.sort_by_key(|(turn, _, scenario)| (*turn > 0, !scenario.needs("Packages")));
    batches.extend(singles.into_iter().map(|(_, node, scenario)| (node, vec![scenario])));
    let results = Machine::prepare_beside(&nodes, || pool::run_all(&batches, run_on))?.concat();
    let failed: Vec<_> = results.iter().filter(|(_, is_ok)| !is_ok).collect();
    for (title, _) in &failed {
        println!("failed: {title}");
    }
    let all = machines.iter().flat_map(suitable).count() * options.repeat;
    println!("{} passed, {} failed", all - failed.len(), failed.len());
    ensure!(failed.is_empty(), "some scenarios failed");
    ensure!(all > 0, "no scenario matches");
    if options.full && options.filters.is_empty() && options.guest.is_none() {
        let runs =
            machines.iter().flat_map(|machine| suitable(machine).map(move |scenario| (machine, scenario)));
        support::write(&Vec::from_iter(runs), passed.sources())?;
    }
    Ok(())
}

/// Each scenario's title, and whether it passed.
type Results = Vec<(String, bool)>;

fn run_batch(
    scenarios: &[&Scenario],
    machine: &Machine,
    payload: &Payload,
    passed: &Passed,
    verbose: bool,
) -> Result<Results> {
    let (mut results, mut reusable) = (Results::new(), None);
    for scenario in scenarios {
        let mut guest = match reusable.take() {
            Some(guest) => guest,
            None => machine.start(payload).with_context(|| format!("no guest for {machine}"))?,
        };
        let title = scenario.title(machine);
        let mut is_ok = scenario.run(&mut guest, &title, verbose);
        if !is_ok && guest.hit_emulator_bug() {
            println!("That was a fault of the emulator, so the scenario runs again.");
            guest = machine.start(payload)?;
            is_ok = scenario.run(&mut guest, &title, verbose);
        }
        passed.note(&title, is_ok)?;
        results.push((title, is_ok));
        // Small-guest scenarios tidy up after themselves.
        reusable = is_ok.then_some(guest);
    }
    Ok(results)
}

fn lint() -> Result<()> {
    step("Format, lints, and the dependencies' licences and duplicates");
    cargo().args(["fmt", "--all", "--check"]).run()?;
    Command::new(conda::CARGO_DENY.unpacked()?.join("bin/cargo-deny"))
        .args(["--locked", "--manifest-path=agent/app/Cargo.toml", "check", "licenses", "bans", "sources"])
        .current_dir(workspace())
        .run()?;
    cargo().args(["clippy", "--locked", "--workspace", "--all-targets", "--", "-Dwarnings"]).run()?;
    // Built alone, as it is shipped, the agent has only the features of its dependencies that it asks for itself.
    cargo().args(["check", "--locked", "--package=allocguard"]).run()?;
    allocguard_ebpf_build::cargo("clippy", ARCH, &target_dir().join("programs"))?
        .args(["--", "-Dwarnings"])
        .run()
}
