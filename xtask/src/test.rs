//! `cargo xtask test`: format, lints, unit tests, then the scenarios in their guests.

use std::env::consts::ARCH;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use crate::lab::{self, Cgroups, Guest, Kernel, Machine, Node, Orchestrator, Payload, Special, guest_cargo};
use crate::packages::{TOOLS_VARIABLE, conda, test_tools};
use crate::shell::{Run, cargo, step, target_dir, workspace};
use crate::{dist, setup};

const SCENARIO_LIMIT: Duration = Duration::from_secs(15 * 60);
const LONG_LIMIT: Duration = Duration::from_secs(60 * 60);
const MAX_GUESTS: usize = 4;
/// Scenarios for one boot of a small guest.
const BATCH: usize = 16;
const OLD_KUBELET: Orchestrator = Orchestrator::Kubelet(conda::KUBELET_OLD.version);
const OLD_NOMAD: Orchestrator = Orchestrator::Nomad(conda::NOMAD_OLD.version);
const SPECIALS: [Special; 3] = [Special::Iommu, Special::BootedDisarmed, Special::Isolated];

#[derive(clap::Args)]
pub struct Options {
    /// Run only the guest scenarios whose names contain one of these, and nothing else
    filters: Vec<String>,
    /// Add the other kernels, cgroup versions, runtimes and orchestrators, and the soaks
    #[arg(long)]
    full: bool,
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

pub fn run(options: &Options) -> Result<()> {
    setup::run()?;
    lab::prepare()?;
    if options.filters.is_empty() && options.guest.is_none() {
        lint()?;
        dist::chart::check()?;
        step("Unit tests, the simulation, and the agent beside real receivers");
        cargo().args(["test", "--locked", "--package=xtask"]).run()?;
        let schedules = options.full.then_some(("SIMULATION_SCHEDULES", "1000000"));
        guest_cargo("test").env(TOOLS_VARIABLE, test_tools()?).envs(schedules).run()?;
    }
    let mut payload = Payload::build()?;
    let scenarios = list_scenarios(options)?;
    if scenarios.iter().any(|scenario| scenario.needs("Released")) {
        payload = Payload::with_release()?;
    }
    if scenarios.iter().any(|scenario| scenario.needs("Packages")) {
        payload.add_packages(options.full)?;
    }
    let (nodes, small): (Vec<_>, Vec<_>) =
        machines(options).into_iter().partition(|machine| machine.node.is_some());
    // The cache is filled first, so that no two threads build the same entry.
    small.iter().try_for_each(|machine| machine.prepare(&payload))?;
    let suitable = |machine| {
        scenarios.iter().filter(|scenario| scenario.suits(machine)).collect::<Vec<_>>().repeat(options.repeat)
    };
    let run_on = |(machine, scenarios): &Batch| run_batch(scenarios, machine, &payload, options.verbose);
    let batches =
        |machine| suitable(machine).chunks(BATCH).map(|part| (machine, part.to_vec())).collect::<Vec<_>>();
    // An emulated small guest keeps one core busy, and a node all of them.
    let mut results = in_parallel(&small.iter().flat_map(batches).collect::<Vec<_>>(), run_on)?;
    for node in &nodes {
        results.extend(run_on(&(node, suitable(node)))?);
    }
    let failed: Vec<_> = results.iter().filter(|(_, is_ok)| !is_ok).collect();
    for (title, _) in &failed {
        println!("failed: {title}");
    }
    println!("{} passed, {} failed", results.len() - failed.len(), failed.len());
    ensure!(failed.is_empty(), "some scenarios failed");
    ensure!(!results.is_empty(), "no scenario matches");
    Ok(())
}

/// Each scenario's title, and whether it passed.
type Results = Vec<(String, bool)>;

type Batch<'a> = (&'a Machine, Vec<&'a Scenario>);

fn in_parallel(batches: &[Batch], run_on: impl Fn(&Batch) -> Result<Results> + Sync) -> Result<Results> {
    let next = AtomicUsize::new(0);
    let work = || -> Result<Vec<Results>> {
        std::iter::from_fn(|| batches.get(next.fetch_add(1, Ordering::Relaxed))).map(&run_on).collect()
    };
    let cores = std::thread::available_parallelism()?.get().min(MAX_GUESTS);
    std::thread::scope(|scope| {
        let mut results = Results::new();
        for thread in (0..cores).map(|_| scope.spawn(work)).collect::<Vec<_>>() {
            results.extend(thread.join().ok().context("a thread of the test run panicked")??.concat());
        }
        Ok(results)
    })
}

fn run_batch(
    scenarios: &[&Scenario],
    machine: &Machine,
    payload: &Payload,
    verbose: bool,
) -> Result<Results> {
    let (mut results, mut reusable) = (Results::new(), None);
    for scenario in scenarios {
        let mut guest = match reusable.take() {
            Some(guest) => guest,
            None => machine.start(payload).with_context(|| format!("no guest for {machine}"))?,
        };
        let title = format!("{} [{machine}]", scenario.name);
        let mut is_ok = scenario.run(&mut guest, &title, verbose);
        if !is_ok && guest.hit_emulator_bug() {
            println!("That was a fault of the emulator, so the scenario runs again.");
            guest = machine.start(payload)?;
            is_ok = scenario.run(&mut guest, &title, verbose);
        }
        results.push((title, is_ok));
        // Small-guest scenarios tidy up after themselves. A node is restored instead.
        reusable = (is_ok && machine.node.is_none()).then_some(guest);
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
    allocguard_ebpf_build::cargo("clippy", ARCH, &target_dir().join("programs"))?
        .args(["--", "-Dwarnings"])
        .run()
}

fn machines(options: &Options) -> Vec<Machine> {
    let mut machines = vec![
        Machine::SMALL,
        Machine::NODE,
        Machine::NOMAD,
        Machine::HOST,
        Machine::REAL_TIME_NODE,
        Machine::TWO_NODES,
    ];
    if options.full {
        for kernel in [Kernel::V5_10, Kernel::V6_1, Kernel::V6_12, Kernel::NEWEST] {
            let variants = [true, false].map(|bpf_lsm| Machine { kernel, bpf_lsm, ..Machine::SMALL });
            machines.extend(variants.into_iter().filter(|machine| *machine != Machine::SMALL));
        }
        // Debian builds its later kernels without the v1 cpuset controller.
        let v1 = |kernel| Machine { kernel, cgroups: Cgroups::V1, ..Machine::SMALL };
        let old = Node { orchestrator: OLD_KUBELET, cgroup_driver: "cgroupfs", ..Node::USUAL };
        let crun = Node { runtime: "crun", ..Node::USUAL };
        let nomad = |orchestrator, cgroup_driver| Some(Node { orchestrator, cgroup_driver, ..Node::NOMAD });
        machines.extend([
            v1(Kernel::V5_10),
            v1(Kernel::V6_1),
            Machine { node: Some(old), ..v1(Kernel::V6_1) },
            Machine { node: Some(crun), bpf_lsm: false, ..Machine::NODE },
            Machine { node: nomad(Node::NOMAD.orchestrator, "cgroupfs"), bpf_lsm: false, ..Machine::NOMAD },
            Machine { node: nomad(Node::NOMAD.orchestrator, "cgroupfs"), ..v1(Kernel::V6_1) },
            Machine { node: nomad(OLD_NOMAD, "systemd"), ..Machine::NOMAD },
            Machine { node: nomad(OLD_NOMAD, "cgroupfs"), ..v1(Kernel::V6_1) },
        ]);
    }
    let small = machines.iter().filter(|machine| machine.node.is_none());
    let special =
        small.flat_map(|machine| SPECIALS.map(|special| Machine { special: Some(special), ..*machine }));
    machines.extend(special.collect::<Vec<_>>());
    machines.retain(|machine| options.guest.as_ref().is_none_or(|text| machine.to_string().contains(text)));
    machines
}

/// One line of `scenarios list`: a name, and what it needs of its guest.
struct Scenario {
    name: String,
    needs: Vec<String>,
}

fn list_scenarios(options: &Options) -> Result<Vec<Scenario>> {
    let listing = Command::new(Payload::binary("scenarios")).arg("list").read_text()?;
    let scenarios = listing.lines().filter_map(|line| {
        let mut words = line.split(' ').map(str::to_owned);
        Some(Scenario { name: words.next()?, needs: words.collect() })
    });
    let chosen =
        |name: &str| options.filters.is_empty() || options.filters.iter().any(|text| name.contains(text));
    Ok(scenarios
        .filter(|scenario| {
            chosen(&scenario.name)
                && (options.full
                    || options.filters.iter().any(|text| scenario.name.ends_with(text))
                    || !scenario.needs("Long"))
        })
        .collect())
}

impl Scenario {
    fn needs(&self, need: &str) -> bool {
        self.needs.iter().any(|own| own == need)
    }

    fn suits(&self, machine: &Machine) -> bool {
        let orchestrator = machine.node.map(|node| node.orchestrator);
        let needs_any = |kind| self.needs.iter().any(|need| need.ends_with(kind));
        needs_any("Node") == matches!(orchestrator, Some(Orchestrator::Kubelet(_)))
            && needs_any("Nomad") == matches!(orchestrator, Some(Orchestrator::Nomad(_)))
            && self.needs("Host") == matches!(orchestrator, Some(Orchestrator::Host(_)))
            && (!self.needs("UsualNomad") || *machine == Machine::NOMAD)
            && (!self.needs("NewNomad") || orchestrator != Some(OLD_NOMAD))
            && (!self.needs("OldNomad") || orchestrator == Some(OLD_NOMAD))
            && (!self.needs("UsualNode") || *machine == Machine::NODE)
            && self.needs("RealTimeNode") == (*machine == Machine::REAL_TIME_NODE)
            && (!self.needs("OldNode") || orchestrator == Some(OLD_KUBELET))
            && SPECIALS
                .into_iter()
                .chain([Special::Linked])
                .find(|special| self.needs(&format!("{special:?}")))
                == machine.special
            && (!self.needs("CgroupV2") || machine.cgroups == Cgroups::V2)
            && (!self.needs("NewKernel") || [Kernel::V6_12, Kernel::NEWEST].contains(&machine.kernel))
    }

    fn run(&self, guest: &mut Guest, title: &str, verbose: bool) -> bool {
        let started = Instant::now();
        let limit = if self.needs("Long") { LONG_LIMIT } else { SCENARIO_LIMIT };
        let mut output = String::new();
        let result = guest.run(&format!("scenarios run {}", self.name), limit, |line| match verbose {
            true => println!("    {line}"),
            false => output.extend(["    ", line, "\n"]),
        });
        let passed = matches!(result, Ok(true));
        println!("{} {title} ({} s)", if passed { "ok    " } else { "FAILED" }, started.elapsed().as_secs());
        match result {
            Ok(true) => {}
            Ok(false) => println!("{output}{}", guest.logs()),
            Err(error) => println!("{output}{error:#}"),
        }
        passed
    }
}
