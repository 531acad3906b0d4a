//! One round of looking at the node and feeding the engine, in the order that the engine requires.
//! `run` makes a round whenever something happens; `check` makes them without a kernel side.

mod agenda;
mod devices;
mod effects;
mod events;
mod glance;
mod mounts;
mod origins;
pub mod overview;
mod patrol;
mod plugins;
mod readings;
mod unseen;
mod workloads;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use allocguard_core::engine::{self, Engine, Input};
use allocguard_core::model::{CgroupId, CpuSet, Time};
use anyhow::Result;
use tokio::task::JoinSet;

use self::agenda::Agenda;
use self::patrol::Look;
use crate::audit::Body;
use crate::authorities::devices::declared_stock;
use crate::authorities::{self, Authority, Pace, Reading};
use crate::host::cgroups::{Hierarchy, Tree};
use crate::host::watch::Watch;
use crate::host::{clock, cpusets};
use crate::kernel::{Kernel, KernelEvent};
use crate::memory;
use crate::repair::narrowed::Narrowed;
use crate::repair::units::Units;
use crate::settings::Settings;
use crate::starts::Starts;

/// The kubelet's rate limit is shared with every other client of PodResources.
const CONFIRM_INTERVAL: Duration = Duration::from_millis(100);
const RETRY_UNVOUCHED: Duration = Duration::from_secs(1);

pub struct Monitor {
    pub engine: Engine,
    pub authority: Box<dyn Authority>,
    pub watch: Watch,
    pub kernel: Option<Kernel>,
    pub hierarchy: Hierarchy,
    pub units: Units,
    pub plugins: plugins::Plugins,
    mounts: mounts::Mounts,
    /// Those that wait for systemd. Each ends with the input that tells its result.
    pub slow_repairs: JoinSet<Option<Input>>,
    /// Why the kernel could not tell when the ledger is out of date, and so refuses nothing.
    pub why_unarmed: Option<String>,
    settings: Settings,
    tree: Tree,
    /// The workloads' cgroups, and what is kept about each between readings.
    workloads: BTreeMap<CgroupId, workloads::Known>,
    /// Containers that could not be named, and so are not judged.
    unnamed: BTreeSet<CgroupId>,
    /// As last saved.
    narrowed: Narrowed,
    /// Events from an earlier agent's programs, to be fed once the first scan is in.
    inherited: Vec<KernelEvent>,
    inherited_holds: Vec<Input>,
    schedule: patrol::Schedule,
    callers: origins::Callers,
    unseen: unseen::Unseen,
    /// The ledger's entries that were reported as having no cgroup.
    absent_entries: BTreeSet<String>,
    next_descriptor_scan: Time,
    /// Workloads that may have come by a descriptor without opening it, with the process if only that can have it.
    descriptors_due: BTreeMap<(CgroupId, Option<i32>), Time>,
    ledger_due: Option<Time>,
    ledger_read_at: Time,
    observations_due: Agenda,
    records: Vec<Body>,
    pub timings: Timings,
    /// By the kernel, since this was last taken.
    pub lost_events: u64,
    /// Runs of each program that the kernel has left out, and that the metrics do not have yet.
    pub skips: Vec<(&'static str, u64)>,
    /// If it is kept, all that the engine was fed, and when.
    pub recording: Option<Vec<(Time, Input)>>,
}

/// For metrics, since they were last taken.
#[derive(Default)]
pub struct Timings {
    /// When each cpuset write was made.
    pub writes: Vec<Time>,
    pub repairs: Vec<Duration>,
}

/// What one round has gathered, to be fed after the ledger.
#[derive(Default)]
struct Gathered {
    inputs: Vec<Input>,
    touched: BTreeSet<CgroupId>,
}

impl Monitor {
    pub fn new(
        settings: &Settings,
        engine: engine::Settings,
        hierarchy: Hierarchy,
        kernel: Option<Kernel>,
    ) -> Result<Self> {
        Ok(Self {
            engine: Engine::new(engine),
            authority: authorities::start(settings)?,
            watch: Watch::new()?,
            kernel,
            hierarchy,
            units: Units::default(),
            plugins: Default::default(),
            mounts: Default::default(),
            slow_repairs: JoinSet::new(),
            why_unarmed: None,
            settings: settings.clone(),
            tree: Tree::default(),
            workloads: BTreeMap::new(),
            unnamed: BTreeSet::new(),
            narrowed: Narrowed::new(),
            inherited: Vec::new(),
            inherited_holds: Vec::new(),
            schedule: Default::default(),
            callers: Default::default(),
            unseen: Default::default(),
            absent_entries: BTreeSet::new(),
            next_descriptor_scan: Time::ZERO,
            descriptors_due: BTreeMap::new(),
            ledger_due: None,
            ledger_read_at: Time::ZERO,
            observations_due: Agenda::default(),
            records: Vec::new(),
            timings: Timings::default(),
            lost_events: 0,
            skips: Vec::new(),
            recording: None,
        })
    }

    /// Takes over from an earlier agent. Call this before the first round.
    pub fn inherit(&mut self, events: Vec<KernelEvent>, narrowed: Narrowed) {
        (self.inherited, self.narrowed) = (events, narrowed);
    }

    /// Takes in what earlier agents have seen of the kubelet and of plugins. Call this before the first round.
    pub fn recall(&mut self, starts: &Starts) {
        self.authority.recall(starts);
        self.plugins.names.clone_from(&starts.nri_names);
        self.inherited_holds =
            starts.held_since.iter().map(|(uid, since)| Input::Held(uid.to_string(), *since)).collect();
    }

    pub fn starts(&self) -> Starts {
        let (held_since, nri_names) = (self.engine.held_since().clone(), self.plugins.names.clone());
        Starts { held_since, nri_names, ..self.authority.starts() }
    }

    pub fn is_look_due(&self) -> bool {
        self.schedule.next_look <= clock::now()
    }

    pub fn request_ledger_now(&mut self) {
        self.ledger_due = Some(Time::ZERO);
    }

    pub fn request_scan(&mut self) {
        self.schedule.request_scan();
    }

    /// When the next round is due, unless an event or a changed file comes first.
    pub fn next_round(&mut self) -> Time {
        if self.watch.has_changed() || self.kernel.as_ref().is_some_and(|kernel| kernel.events.has_backlog())
        {
            return Time::ZERO;
        }
        let observation = self.observations_due.next_due();
        [self.engine.next_tick(), self.ledger_due, self.plugins.due, self.next_mount_verdict(), observation]
            .into_iter()
            .flatten()
            .fold(self.schedule.next_look, Time::min)
    }

    /// Returns the records that the round has produced.
    pub async fn round(&mut self) -> Result<Vec<Body>> {
        let is_first = self.tree.live.is_empty();
        let started = clock::now();
        let lost = self.kernel.as_mut().map_or(0, Kernel::take_losses);
        self.lost_events += lost;
        if lost > 0 {
            self.unseen.explained_at = started;
        }
        let renamed = self.authority.has_new_names(&mut self.watch);
        if lost > 0 || renamed {
            self.request_scan();
        }
        if self.is_look_due() {
            self.make_up_for_skips();
        }
        let look = self.choose_look(started);
        let scans = look == Look::Scan;
        if (renamed && self.watch.has_changed()) || lost > 0 {
            self.next_descriptor_scan = Time::ZERO;
        }
        if is_first || lost > 0 {
            self.plugins.search_all();
        }
        if is_first || (scans && self.authority.kind().names_by_ledger) {
            self.read_ledger(Pace::Thorough).await;
        }

        let mut gathered = Gathered::default();
        if is_first {
            self.scan_tree(&mut gathered).await?;
        }
        let events = self.kernel.as_mut().map(|kernel| kernel.events.drain()).unwrap_or_default();
        gathered.inputs.reserve(events.len());
        self.records.reserve(events.len());
        for event in events {
            self.take_in(event, &mut gathered).await;
        }
        self.count_unseen_changes(started);
        match look {
            Look::Scan if !is_first => self.scan_tree(&mut gathered).await?,
            Look::Patrol => self.name_the_unnamed(&mut gathered).await,
            _ => {}
        }
        let visited = match look {
            Look::Events => BTreeSet::new(),
            Look::Patrol => self.workloads_to_patrol(),
            Look::Scan => self.workloads.keys().copied().collect(),
        };
        let mut due = self.observations_due.take_due(started);
        due.extend(&visited);
        gathered.touched.extend(&due);
        let states = self.observe_all(&gathered.touched, &visited);
        if !states.is_empty() || scans {
            self.feed_all(cpusets::online_cpus().map(Input::Online));
        }
        if scans {
            self.feed_all(cpusets::memory_nodes().map(Input::MemoryNodes));
        }

        let must_read = scans
            || self.ledger_due.is_some_and(|due| due <= started)
            || (look == Look::Patrol && !self.reconfirm_ledger().await)
            || self.watch.has_changed();
        // A first round has just made a thorough reading, and a device that goes brings a scan of its own.
        let is_urgent = is_first
            || (must_read
                && look == Look::Events
                && self.watch.has_changed()
                && !self.engine.suspects_a_device());
        let pace = if is_urgent { Pace::Urgent } else { Pace::Thorough };
        let reading = if must_read { Some(self.read_ledger(pace).await) } else { None };
        let changed_at = reading.map(|(reading, confirmed)| {
            self.feed_all([Input::Ledger(reading.ledger.into()), confirmed]);
            self.feed_all(reading.setup.map(|setup| Input::Setup(setup.into())));
            self.feed_all(reading.api_read_at.map(Input::ApiRead));
            reading.changed_at
        });
        self.feed_all(gathered.inputs.into_iter().chain((lost > 0).then_some(Input::EventsLost)));
        if is_first {
            self.feed_all(
                self.narrowed.clone().into_iter().map(|(cgroup, entry)| Input::Narrowed(cgroup, entry.cpus)),
            );
        }
        self.feed_all(states);
        self.replay_inherited(changed_at.unwrap_or_default());
        if look != Look::Events || self.plugins.due.is_some_and(|due| due <= started) {
            self.look_at_sockets();
        }
        self.look_at_mounts(gathered.touched);
        self.feed_all([Input::CaughtUp(started), Input::Booted(clock::booted())]);
        self.settle();

        self.look_at_devices(look, &due);
        // An entry that is no longer needed does no harm until the next look.
        if self.take_unsaved_narrowings() || look != Look::Events {
            self.save_narrowed(&[]);
        }
        if look == Look::Patrol && self.ledger_read_at + 2 * patrol::INTERVAL > started {
            memory::return_free();
        }
        if scans {
            self.report_absent_entries();
        }
        // A file beside the kubelet's own counts as a save for the kernel, which then waits for a new reading.
        if (self.watch.take_stir() || look != Look::Events)
            && self.kernel.as_ref().is_some_and(Kernel::finds_ledger_changed)
        {
            self.request_ledger();
        }
        self.schedule.finish(look);
        Ok(std::mem::take(&mut self.records))
    }

    fn request_ledger(&mut self) {
        let at = self.ledger_read_at + CONFIRM_INTERVAL;
        self.ledger_due = Some(self.ledger_due.map_or(at, |due| due.min(at)));
    }

    /// Returns whether the authority still stands by the last reading, which is cheaper to ask than to read anew.
    async fn reconfirm_ledger(&mut self) -> bool {
        let at = clock::now();
        let is_recent = at < self.ledger_read_at + patrol::READ_INTERVAL
            && !self.engine.awaits_a_reading(at)
            && self.why_unarmed.is_none();
        if !is_recent || !self.schedule.asks_the_authority() {
            return is_recent;
        }
        let stands = self.authority.is_as_last_read().await;
        self.feed_all(stands.then_some(Input::Reconfirmed(at)));
        stands
    }

    /// The kernel learns which files to watch, and its generation is noted, before they are read. A change
    /// at any later moment then leaves the policy stale.
    async fn read_ledger(&mut self, pace: Pace) -> (Reading, Input) {
        authorities::reconsider(&mut self.authority, &self.settings);
        let followed = self.watch.follow_routes(&self.authority.locate());
        let generation = self.kernel.as_mut().map_or(Ok(None), |kernel| kernel.follow_ledger(&followed));
        self.why_unarmed = generation.as_ref().err().map(|error| format!("{error:#}"));
        let generation = generation.ok().flatten();
        let at = clock::now();
        let mut reading = self.authority.read(&mut self.watch, pace).await;
        if let Some(devices) = &mut reading.ledger.devices.value {
            devices.stock.extend(declared_stock(&self.settings.managed_devices));
        }
        self.ledger_read_at = clock::now();
        let is_settling = reading.setup.as_ref().is_some_and(|setup| setup.is_settling);
        self.ledger_due = (!reading.vouched || is_settling).then_some(self.ledger_read_at + RETRY_UNVOUCHED);
        // The watch starts anew with the reading, which is a moment after the kernel was shown the files.
        if self.kernel.as_ref().is_some_and(Kernel::finds_ledger_changed) {
            self.request_ledger();
        }
        if let Some(kernel) = &mut self.kernel {
            kernel.config.follow(&self.authority.configuration_files());
        }
        let confirmed =
            if reading.vouched { Input::Confirmed { at, generation } } else { Input::Unconfirmed(at) };
        (reading, confirmed)
    }

    pub fn unchecked_sources(&self) -> impl Iterator<Item = String> + use<> {
        authorities::unchecked(&*self.authority, &self.settings).into_iter().map(|(_, why)| why)
    }

    /// Online CPUs that belong to no one alone.
    pub fn free_cpus(&self) -> CpuSet {
        self.engine.online_cpus() - self.engine.exclusive_cpus()
    }
}
