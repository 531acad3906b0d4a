//! The core's rounds on the real machine. `run` makes a round whenever something happens; `check` makes them without a
//! kernel side.

mod events;
mod node;
mod outages;
pub mod overview;
mod skips;

use std::collections::BTreeSet;
use std::time::Duration;

use allocguard_core::engine::{self, Input};
use allocguard_core::model::{CpuSet, Finding, IntruderKind, Time};
use allocguard_core::rounds::{Batch, Node, Rounds};
use anyhow::Result;

use self::outages::Outages;
use crate::audit::Body;
use crate::authorities::{Authorities, News};
use crate::host::cgroups::Hierarchy;
use crate::host::clock;
use crate::kernel::{Kernel, KernelEvent};
use crate::repair::Repairs;
use crate::repair::narrowed::Narrowed;
use crate::scan::devices::DeviceScan;
use crate::scan::isolation::IsolationScan;
use crate::scan::machine::Machine;
use crate::scan::mounts::MountScan;
use crate::scan::sockets::SocketScan;
use crate::scan::unseen::Unseen;
use crate::settings::Settings;
use crate::starts::Starts;
use crate::workloads::{Inventory, OpenCalls, RuntimeClients, Values};

pub struct Monitor {
    pub rounds: Rounds,
    pub host: Host,
    node_name: String,
}

/// The parts that do a round's I/O. Each owns its state, and is handed the others that it reads.
pub struct Host {
    pub authorities: Authorities,
    pub kernel: Option<Kernel>,
    pub inventory: Inventory,
    pub sockets: SocketScan,
    pub isolation: IsolationScan,
    devices: DeviceScan,
    mounts: MountScan,
    unseen: Unseen,
    machine: Machine,
    runtime_clients: RuntimeClients,
    open_calls: OpenCalls,
    values: Values,
    outages: Outages,
    pub repairs: Repairs,
    pub output: Output,
    /// Why the kernel could not tell when the ledger is out of date, and so refuses nothing.
    pub why_unarmed: Option<String>,
    /// A runtime has answered about a container that had no name.
    has_late_names: bool,
    /// A workload has ended since the entries without a cgroup were last reported.
    has_a_workload_gone: bool,
    /// A scan that was made ahead of the first round, and stands in for that round's own.
    first_scan: Option<Batch>,
    is_first_round: bool,
    /// The Kubernetes API had been heard when the last reading of the ledgers began.
    had_heard_api: bool,
    /// What the engine last said has taken the placing of containers from their authority.
    placers: Vec<String>,
    inherited: Inherited,
}

/// What the rounds have produced since it was last taken.
#[derive(Default)]
pub struct Output {
    records: Vec<Body>,
    /// When each cpuset write was made.
    pub writes: Vec<Time>,
    pub lost_events: u64,
    /// Cpuset writes that got no record.
    pub quiet_writes: u64,
    /// Runs of each program that the kernel has left out.
    pub skips: Vec<(&'static str, u64)>,
    /// What was taken from the owners of these CPUs.
    pub stolen: Vec<(u32, IntruderKind, Duration)>,
    /// The ledger's entries that have been reported as having no cgroup.
    absent_entries: BTreeSet<String>,
    /// When skipped opens may next be reported.
    next_word_of_skips: Time,
}

/// What happened before the first scan, to be fed once that is in.
#[derive(Default)]
struct Inherited {
    holds: Vec<Input>,
    events: Vec<KernelEvent>,
}

impl Monitor {
    pub fn new(
        settings: &Settings,
        engine: engine::Settings,
        hierarchy: Hierarchy,
        kernel: Option<Kernel>,
    ) -> Result<Self> {
        let (devices, mounts, unseen, machine, repairs, output, inherited) = Default::default();
        let (runtime_clients, open_calls, values, outages, isolation) = Default::default();
        let host = Host {
            authorities: Authorities::start(settings)?.with_hierarchy(&hierarchy),
            kernel,
            inventory: Inventory::new(settings, hierarchy),
            sockets: SocketScan::new(settings),
            isolation,
            devices,
            mounts,
            unseen,
            machine,
            runtime_clients,
            open_calls,
            values,
            outages,
            repairs,
            output,
            why_unarmed: None,
            has_late_names: false,
            has_a_workload_gone: false,
            first_scan: None,
            is_first_round: true,
            had_heard_api: false,
            placers: Vec::new(),
            inherited,
        };
        Ok(Self { rounds: Rounds::new(engine), host, node_name: settings.node_name() })
    }

    /// Takes over from an earlier agent. Call this before the first round.
    pub fn inherit(&mut self, findings: Vec<Finding>, narrowed: Narrowed) {
        for (id, entry) in &narrowed {
            let values = entry.previous.iter().chain([&entry.cpus]);
            self.rounds.inherited.extend(values.map(|cpus| Input::Narrowed(*id, cpus.clone())));
        }
        self.host.repairs.narrowed = narrowed;
        self.feed([Input::Booted(clock::booted()), Input::Carried(findings)]);
    }

    /// Takes in what earlier agents have seen of the kubelet and of plugins. Call this before the first round.
    pub fn recall(&mut self, starts: &Starts) {
        self.host.authorities.recall(starts);
        self.host.sockets.names.clone_from(&starts.nri_names);
        self.host.inherited.holds =
            starts.held_since.iter().map(|(uid, since)| Input::Held(uid.to_string(), *since)).collect();
    }

    pub fn starts(&self) -> Starts {
        let (held_since, nri_names) =
            (self.rounds.engine.held_since().clone(), self.host.sockets.names.clone());
        let counted = self.rounds.engine.findings_with_unrecorded_counts();
        let counts = counted.map(|one| (one.id.clone(), (one.count, one.actions.clone()))).collect();
        Starts { held_since, nri_names, counts, ..self.host.authorities.starts() }
    }

    pub fn feed(&mut self, inputs: impl IntoIterator<Item = Input>) {
        self.rounds.feed(&mut self.host, inputs);
    }

    /// Makes a round that waits for nobody, and returns the records that it has produced.
    pub fn round(&mut self) -> Result<Vec<Body>> {
        self.rounds.round(&mut self.host)?;
        Ok(std::mem::take(&mut self.host.output.records))
    }

    /// Returns the records of what only this run knows: counts, ends that wait out their quiet time, and outages.
    pub fn last_words(&mut self) -> Vec<Body> {
        self.feed([Input::Leaving, Input::Tick]);
        let outages = self.host.outages.last_words(clock::now());
        self.host.output.records.extend(outages.map(|event| Body::Event(event.into())));
        std::mem::take(&mut self.host.output.records)
    }

    pub async fn first_round(&mut self) -> Result<Vec<Body>> {
        // An authority needs its ledger and its peers' answers to name workloads.
        self.host.authorities.read_all().await;
        // The first verdicts need every name, since what an earlier agent has left is matched with the workloads once.
        let mut scan = Batch::default();
        self.host.scan_cgroups(&mut scan)?;
        while self.host.authorities.iter().any(|authority| authority.is_naming()) {
            self.host.authorities.news().await;
        }
        self.host.inventory.name_the_unnamed(&mut self.host.authorities, &mut scan);
        self.host.authorities.suspect_placers();
        self.host.first_scan = Some(scan);
        self.host.sockets.search_all();
        self.patient_round().await
    }

    /// Makes a round that waits for each authority's answer, for when nothing else is going on.
    pub async fn patient_round(&mut self) -> Result<Vec<Body>> {
        self.rounds.is_patient = true;
        let mut outcome = self.rounds.round(&mut self.host);
        while outcome.is_ok() && self.rounds.is_waiting() {
            let news = self.host.authorities.news().await;
            self.take_in(news);
            outcome = self.rounds.round(&mut self.host);
        }
        self.rounds.is_patient = false;
        outcome.map(|()| std::mem::take(&mut self.host.output.records))
    }

    /// For a command that looks once: waits for the authorities that no round waits for, up to `deadline`.
    pub async fn hear_all(&mut self, deadline: Time) -> Result<()> {
        // The first round has shown the NRI plugins.
        let mut is_due = self.host.authorities.suspects_another();
        while std::mem::take(&mut is_due) || self.host.authorities.wait_for_an_answer(deadline).await {
            self.rounds.request_scan();
            self.patient_round().await?;
        }
        Ok(())
    }

    fn take_in(&mut self, news: News) {
        self.host.has_late_names |= news == News::Names;
        match news {
            News::Change => self.rounds.request_ledger_now(),
            News::Wanted => self.rounds.request_ledger(),
            News::Answer | News::Names => {}
        }
    }

    /// Returns when a round is due, or a task beside the main loop has brought something. It can be cancelled without loss.
    pub async fn wait_for_work(&mut self) {
        let pause = self.rounds.next_round(&mut self.host).saturating_sub(clock::now());
        tokio::select! {
            // A timer of no length would still wait for the next millisecond.
            () = tokio::task::yield_now(), if pause.is_zero() => {}
            () = tokio::time::sleep(pause), if !pause.is_zero() => {}
            news = self.host.authorities.news() => self.take_in(news),
            input = self.host.repairs.progress(&self.rounds.engine) => self.feed(input),
        }
    }

    /// For a command that has no agent to ask: measures the exclusive CPUs for one window.
    pub async fn measure(&mut self) -> Result<()> {
        self.host.isolation.is_on = true;
        while !self.host.isolation.watch(&self.rounds.engine) {
            tokio::time::sleep(self.host.isolation.due().unwrap_or_default().saturating_sub(clock::now()))
                .await;
            self.patient_round().await?;
        }
        self.host.output.stolen.clear();
        Ok(())
    }

    pub fn unchecked_authorities(&self) -> impl Iterator<Item = String> + use<> {
        let Host { authorities, inventory, .. } = &self.host;
        authorities
            .unchecked(|authority| inventory.has_workloads_of(authority))
            .into_iter()
            .map(|(_, why)| why)
    }

    /// Online CPUs that belong to no one alone.
    pub fn free_cpus(&self) -> CpuSet {
        self.rounds.engine.online_cpus() - self.rounds.engine.exclusive_cpus()
    }
}
