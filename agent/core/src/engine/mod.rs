//! Turns inputs into effects, and remembers what is needed in between.
//!
//! The caller works in rounds. It collects kernel events, reads the cgroups that they touch, and then
//! reads the ledger, so that the ledger is no older than anything it is compared with. It feeds the
//! ledger first, then events, then cgroup states, and ends with [`Input::Tick`], which does the judging.

mod api;
mod brake;
mod client;
mod cpusets;
mod devices;
mod findings;
mod guards;
mod history;
mod integrity;
mod key;
mod messages;
mod narrowings;
mod node;
mod owners;
mod plugins;
mod promises;
mod repairs;
mod restraint;
mod settings;
mod setup;
mod tasks;
#[cfg(test)]
mod tests;
mod unplaced;
mod verdicts;
mod views;
mod windows;
mod writes;

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

use self::findings::{Findings, Scope, earliest};
use self::history::History;
pub use self::history::IN_FLIGHT;
pub use self::integrity::Integrity;
pub use self::messages::{Effect, Input, Purpose};
use self::node::{Node, Tracked};
pub use self::plugins::SocketRefusals;
pub use self::settings::Settings;
pub use self::views::WorkloadView;
use crate::model::{
    CgroupId, CgroupState, CpuSet, DeviceNumber, Finding, Holder, Ledger, Mode, PolicyChange, Resource, Role,
    Rule, Time, Workload, WorkloadName,
};

/// Longer than a fault takes to be found again.
const CARRY_TIME: Duration = Duration::from_secs(45);

pub struct Engine {
    settings: Settings,
    ledger: Ledger,
    booted: SystemTime,
    caught_up: Time,
    /// When the last look at the ledger began, and the last that the authority confirmed.
    read_at: Option<Time>,
    confirmed_at: Option<Time>,
    /// No verdict rests on this, since nothing was read.
    reconfirmed_at: Option<Time>,
    /// When the orchestrator last moved a running workload.
    last_update: Option<Time>,
    /// The generation for which `ledger` is confirmed.
    generation: Option<u64>,
    /// Whether `ledger` has been confirmed since it last changed.
    ledger_confirmed: bool,
    /// The history that a new shared workload starts with.
    pool: History,
    promises: promises::Memory,
    api: api::Memory,
    tasks: client::Memory,
    setup: setup::Memory,
    node: Node,
    devices: devices::Devices,
    plugins: plugins::Plugins,
    findings: Findings,
    kernel: guards::Installed,
    windows: windows::Windows,
    moves: BTreeMap<u32, tasks::PendingMove>,
    /// The exclusive CPUs that each holder was last given, until its group ends.
    entitled: BTreeMap<Holder, CpuSet>,
    /// When the findings of an earlier run that were not found again are resolved.
    carried_until: Option<Time>,
    narrowed: narrowings::Narrowings,
    brake: brake::Brake,
    disarmed: bool,
    /// Workloads to judge at the next tick. Only a change of the ledger or its owners concerns them all.
    dirty: BTreeSet<CgroupId>,
    all_dirty: bool,
    timers: BTreeSet<(Time, Option<CgroupId>)>,
    effects: Vec<Effect>,
}

impl Engine {
    pub fn new(settings: Settings) -> Self {
        Self {
            findings: Findings::new(settings.id_prefix.clone()),
            settings,
            ledger: Ledger::default(),
            booted: SystemTime::UNIX_EPOCH,
            caught_up: Time::ZERO,
            read_at: None,
            confirmed_at: None,
            reconfirmed_at: None,
            last_update: None,
            generation: None,
            ledger_confirmed: false,
            pool: History::default(),
            promises: Default::default(),
            api: Default::default(),
            tasks: Default::default(),
            setup: Default::default(),
            node: Node::default(),
            devices: Default::default(),
            plugins: Default::default(),
            kernel: Default::default(),
            windows: Default::default(),
            moves: BTreeMap::new(),
            entitled: BTreeMap::new(),
            carried_until: None,
            narrowed: Default::default(),
            brake: Default::default(),
            disarmed: false,
            dirty: BTreeSet::new(),
            all_dirty: true,
            timers: BTreeSet::new(),
            effects: Vec::new(),
        }
    }

    pub fn step(&mut self, input: Input, now: Time) -> Vec<Effect> {
        match input {
            Input::Online(online) => self.set_online(online),
            Input::MemoryNodes(nodes) => {
                self.all_dirty |= nodes != self.node.memory_nodes;
                self.node.memory_nodes = nodes;
            }
            Input::Booted(date) => self.booted = date,
            Input::Ledger(ledger) => self.set_ledger(*ledger, now),
            Input::Setup(setup) => self.on_setup(*setup),
            Input::Confirmed { at, generation } => self.confirm(at, generation),
            Input::Reconfirmed(at) => {
                self.reconfirmed_at = Some(at);
                self.kernel.renew_lease();
            }
            Input::Unconfirmed(at) => {
                (self.read_at, self.generation, self.all_dirty) = (Some(at), None, true)
            }
            Input::ApiRead(at) => self.on_api_read(at),
            Input::Workload(cgroup, workload) => self.track(cgroup, *workload, now),
            Input::Observed(cgroup, state) => self.observe(cgroup, state, now),
            Input::Gone(cgroup) => self.forget(cgroup, now),
            Input::Write(write) => self.on_write(*write, now),
            Input::AncestorWritten(cgroup, resource, actor) => {
                self.on_ancestor_write(cgroup, resource, actor)
            }
            Input::Open(open) => self.on_open(open, now),
            Input::Denied(cgroup, device, wanted) => self.on_denied(cgroup, device, wanted, now),
            Input::Unbound(name, actor) => self.on_unbound(name, actor, now),
            Input::Held(pod, at) => self.on_held(&pod, at),
            Input::Inspected(cgroup, views) => self.on_inspected(cgroup, views, now),
            Input::AccessRestored(cgroup, works) => self.on_access_restored(cgroup, works, now),
            Input::Moved(moved) => self.on_move(moved, now),
            Input::Descriptors(cgroup, descriptors) => self.on_descriptors(cgroup, descriptors),
            Input::Wrote { cgroup, resource, state, obstacle } => {
                self.on_wrote(cgroup, resource, state, obstacle, now)
            }
            Input::Changed(change) => self.on_changed(*change),
            Input::NotWritten(cgroup, resource) => self.on_not_written(cgroup, resource),
            Input::MovedBack { pid, done } => self.on_moved_back(pid, done, now),
            Input::Sockets(sockets) => self.on_sockets(sockets, now),
            Input::SocketAct(act) => self.on_socket_act(&act.0, act.1, act.2, now),
            Input::Mounts(check) => self.on_mounts(*check, now),
            Input::Barred(pid, at) => self.on_barred(pid, at, now),
            Input::ConnectionsEnded(ended) => self.on_connections_ended(&ended, now),
            Input::Narrowed(cgroup, value) => self.adopt_narrowing(cgroup, value),
            Input::EventsLost => self.forget_writers(),
            Input::Carried(findings) => {
                self.carry_brake(&findings);
                self.findings.carry(findings);
                self.carried_until = Some(now + CARRY_TIME);
            }
            Input::Armed => self.release_brake(),
            Input::Disarmed(disarmed) => (self.disarmed, self.all_dirty) = (disarmed, true),
            Input::CaughtUp(at) => self.caught_up = at,
            Input::Tick => self.tick(now),
        }
        let mut effects = std::mem::take(&mut self.effects);
        // The policy goes first, so that the kernel does not refuse the agent's own writes.
        effects.sort_by_key(|effect| !matches!(effect, Effect::Policy(_)));
        effects
    }

    /// When the next [`Input::Tick`] is needed, if nothing happens before.
    pub fn next_tick(&self) -> Option<Time> {
        if self.all_dirty || !self.dirty.is_empty() {
            return Some(Time::ZERO);
        }
        earliest(self.timers.first().map(|(at, _)| *at), self.findings.next_due())
    }

    pub fn open_findings(&self) -> impl Iterator<Item = &Finding> {
        self.findings.open()
    }

    /// The open findings whose faults hold at this moment.
    pub fn lasting_findings(&self) -> impl Iterator<Item = &Finding> {
        self.findings.lasting()
    }

    /// What looks wrong but may yet turn out to be in order, described for people.
    pub fn undecided(&self) -> Vec<String> {
        let waiting = self.node.workloads.values().filter(|tracked| tracked.is_undecided());
        let workloads = waiting.map(|tracked| tracked.name().to_string());
        let devices = self.suspects_a_device().then(|| "a device".to_owned());
        let plugins = self
            .plugins
            .undecided
            .iter()
            .cloned()
            .chain(self.unreported_disputes())
            .chain(self.missed_tasks());
        workloads.chain(self.promises.unreported_doubts()).chain(devices).chain(plugins).collect()
    }

    /// Those with an open finding, or with a verdict still to come.
    pub fn troubled_workloads(&self) -> impl Iterator<Item = CgroupId> {
        let waiting = self.node.workloads.iter().filter(|(_, tracked)| tracked.is_undecided());
        self.findings.open_scopes().filter_map(Scope::cgroup).chain(waiting.map(|(cgroup, _)| *cgroup))
    }

    /// Whether a finding is open or on its way that only new readings of the ledger and the node's set-up can end.
    pub fn awaits_a_reading(&self, now: Time) -> bool {
        self.awaits_exporter(now) || self.findings.open_scopes().any(|scope| scope.cgroup().is_none())
    }

    /// Whether grace periods are standing still, because nothing is there to apply the ledger.
    pub fn is_outage(&self) -> bool {
        self.ledger.reconciler == crate::model::Reconciler::Down
    }

    /// The mode really in effect.
    pub fn mode(&self) -> Mode {
        if self.disarmed { Mode::Audit } else { self.settings.modes.default }
    }

    pub fn name_of(&self, cgroup: CgroupId) -> Option<&WorkloadName> {
        self.node.workloads.get(&cgroup).map(|tracked| &**tracked.name())
    }

    /// Whether this workload is one of the orchestrator's own agents.
    pub fn is_orchestrators_agent(&self, cgroup: CgroupId) -> bool {
        let group = self.node.workloads.get(&cgroup).map(|tracked| &tracked.workload.holder.group);
        self.ledger.api.as_ref().zip(group).is_some_and(|(api, group)| api.agents.contains(group))
    }

    /// What this workload was promised alone.
    pub fn exclusive_cpus_of(&self, cgroup: CgroupId) -> Option<&CpuSet> {
        self.own_cpus(&self.node.workloads.get(&cgroup)?.workload.holder)
    }

    pub fn has_promised_mems(&self, cgroup: CgroupId) -> bool {
        self.node
            .workloads
            .get(&cgroup)
            .is_some_and(|one| one.placement(Resource::Mems).history.current().is_some())
    }

    pub fn online_cpus(&self) -> &CpuSet {
        &self.node.online
    }

    pub fn exclusive_cpus(&self) -> &CpuSet {
        &self.node.exclusive
    }

    pub fn is_managed(&self, device: DeviceNumber) -> bool {
        self.devices.managed.contains_key(&device)
    }

    pub fn manages_devices(&self) -> bool {
        !self.devices.managed.is_empty()
    }

    /// Whether a finding about this workload lasts for as long as it keeps some descriptor.
    pub fn watches_descriptors(&self, cgroup: CgroupId) -> bool {
        self.findings.has_open(Scope::Descriptors(cgroup))
    }

    /// Cgroups that hold a value of allocguard's which the orchestrator does not know of.
    pub fn narrowed(&self) -> impl Iterator<Item = (CgroupId, &CpuSet)> {
        self.narrowed.all().iter().filter_map(|id| Some((*id, self.node.narrowed_to(*id)?)))
    }

    /// Those of [`Self::narrowed`] whose value may be new since this was last called.
    pub fn take_fresh_narrowings(&mut self) -> impl Iterator<Item = (CgroupId, &CpuSet)> {
        self.narrowed.take_fresh().into_iter().filter_map(|id| Some((id, self.node.narrowed_to(id)?)))
    }

    fn mode_for(&self, rule: Rule, tracked: &Tracked) -> Mode {
        self.mode_of(rule, tracked.name())
    }

    fn mode_of(&self, rule: Rule, name: &WorkloadName) -> Mode {
        if self.disarmed { Mode::Audit } else { self.settings.modes.of(rule, name.namespace.as_deref()) }
    }

    fn track(&mut self, cgroup: CgroupId, workload: Workload, now: Time) {
        match self.node.workloads.get_mut(&cgroup) {
            Some(tracked) if tracked.workload == workload => return,
            Some(tracked) if tracked.workload.holder == workload.holder => tracked.workload = workload,
            _ => {
                self.forget(cgroup, now);
                self.recall_entitlement(&workload);
                let tracked = self.begin_tracking(workload, now);
                if self.manages_devices() && self.is_missing_from_roster(&tracked) {
                    self.effects.push(Effect::ConfirmLedger);
                }
                self.effects.extend(self.awaits_api(&tracked).then_some(Effect::ReadApi));
                self.node.insert(cgroup, tracked);
            }
        }
        self.dirty.insert(cgroup);
        self.all_dirty |=
            self.node.workloads.get(&cgroup).is_some_and(|tracked| self.concerns_others(&tracked.workload));
    }

    fn observe(&mut self, cgroup: CgroupId, state: CgroupState, now: Time) {
        let Some(tracked) = self.node.workloads.get_mut(&cgroup) else { return };
        let started_or_stopped = state.running != tracked.state.running;
        if started_or_stopped {
            tracked.running_since = now;
        }
        let is_first = tracked.state.at == Time::ZERO;
        let has_just_started = started_or_stopped && state.running && !is_first;
        for resource in Resource::BOTH {
            let (value, before) = (&state.file(resource).configured, tracked.state.file(resource).clone());
            let initial = tracked
                .workload
                .initial(resource)
                .filter(|initial| has_just_started && *initial == value)
                .cloned();
            let placement = tracked.placement_mut(resource);
            // The orchestrator updates only running containers, so the grace for the first value starts now.
            if let Some(initial) = initial {
                placement.history.began_with(&initial, now);
            }
            placement.ours.take_if(|ours| ours != value);
            placement.excused_write.take_if(|write| write.at < state.at && write.value != *value);
            if is_first && placement.last_writer.is_none() {
                placement.found = Some(value.clone());
            } else if (value, &state.file(resource).outer) != (&before.configured, &before.outer)
                || (value.is_empty() && state.file(resource).effective != before.effective)
            {
                placement.found = None;
            }
        }
        let may_have_vacated =
            tracked.held.intersects(&self.node.vacating) && state.cpus != tracked.state.cpus;
        self.all_dirty |= may_have_vacated || state.is_at_work != tracked.state.is_at_work;
        tracked.state = state;
        self.dirty.insert(cgroup);
        self.all_dirty |= started_or_stopped && tracked.began_off_ledger();
        let workload = tracked.workload.clone();
        if started_or_stopped && self.concerns_others(&workload) {
            (self.all_dirty, self.node.owners_stale) = (true, true);
        }
    }

    fn forget(&mut self, cgroup: CgroupId, now: Time) {
        if !self.node.workloads.contains_key(&cgroup) {
            return;
        }
        // It may have been written to just before it went.
        for resource in Resource::BOTH {
            self.report_passing_write(cgroup, resource, now);
        }
        let Some(tracked) = self.node.remove(cgroup) else { return };
        self.narrowed.remove(cgroup);
        self.brake.forget(cgroup);
        Scope::all_of(cgroup).into_iter().for_each(|scope| self.findings.close(scope));
        self.set_window(cgroup, Vec::new(), now);
        if tracked.guard.is_some() {
            self.effects.push(Effect::Policy(PolicyChange::Workload(cgroup, None)));
        }
        self.all_dirty |= self.concerns_others(&tracked.workload);
    }

    /// Whether this workload's coming or going changes the verdict on others.
    fn concerns_others(&self, workload: &Workload) -> bool {
        workload.manages_devices
            || workload.role == Role::Sandbox
            || self.is_disputed(&workload.holder)
            || self.entitled.contains_key(&workload.holder)
            || self.devices.concern(&workload.holder.group)
    }

    /// While the node cannot be judged, a fault's absence says nothing.
    fn judge_carried(&mut self, now: Time) {
        let is_blind = self.is_outage()
            || self.ledger_parts().any(|(_, is_trusted)| !is_trusted)
            || self.awaits_exporter(now);
        match self.carried_until {
            Some(_) if is_blind => self.carried_until = Some(now + CARRY_TIME),
            Some(until) if until <= now => {
                self.carried_until = None;
                self.findings.resolve_carried();
            }
            _ => {}
        }
    }

    fn wake_at(&mut self, at: Time, cgroup: Option<CgroupId>) {
        self.timers.insert((at, cgroup));
    }

    fn tick(&mut self, now: Time) {
        while let Some((_, cgroup)) = self.timers.first().copied().filter(|(at, _)| *at <= now) {
            self.timers.pop_first();
            self.dirty.extend(cgroup);
            self.all_dirty |= cgroup.is_none();
        }
        let sweep = std::mem::take(&mut self.all_dirty);
        if sweep {
            self.index_ledger(now);
            self.note_other_authority();
            self.index_devices();
            self.judge_devices(now);
            self.judge_tasks(now);
            self.judge_mounts(now);
            self.judge_setup(now);
            self.dirty = self.node.workloads.keys().copied().collect();
        }
        let dirty = std::mem::take(&mut self.dirty);
        for cgroup in &dirty {
            match self.node.workloads.get(cgroup) {
                Some(tracked) if tracked.workload.role.is_placed() => self.judge_cpusets(*cgroup, now),
                _ => self.judge_unplaced(*cgroup, now),
            }
            self.judge_descriptors(*cgroup, now);
            self.judge_start(*cgroup, now);
        }
        for cgroup in dirty.intersection(self.narrowed.all()).copied().collect::<Vec<_>>() {
            if self.node.narrowed_to(cgroup).is_none() {
                self.narrowed.remove(cgroup);
            }
        }
        self.judge_brake(now);
        self.update_kernel(&dirty, sweep, now);
        self.judge_carried(now);
        self.effects.extend(self.findings.take_changes(now).into_iter().map(Box::new).map(Effect::Finding));
    }
}
