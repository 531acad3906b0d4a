//! Routes each input to what it concerns, and collects the effects.
//!
//! Inputs only take note of things, and [`Input::Tick`] does the judging. [`crate::rounds`] feeds them in the right order.

mod carried;
mod circumstances;
mod intake;
mod integrity;
mod queries;
#[cfg(test)]
mod tests;

use self::circumstances::Circumstances;
pub use self::integrity::Integrity;
pub use self::queries::WorkloadView;
use crate::decisions::Decisions;
use crate::findings::earliest;
use crate::known::Known;
pub use crate::ledger::{Answer, SavedCpus, Saves};
use crate::ledger::{CurrentLedger, differences};
pub use crate::messages::{Effect, Input, Purpose};
use crate::model::{Resource, Time};
use crate::policy::Installed;
use crate::safety::{Brake, Matter};
pub use crate::settings::Settings;
use crate::subjects::Subjects;
pub use crate::subjects::cpu::IN_FLIGHT;
pub use crate::subjects::plugin::SocketRefusals;

pub struct Engine {
    known: Known,
    subjects: Subjects,
    out: Decisions,
    policy: Installed,
    /// As they were when the node was last judged.
    circumstances: Option<Circumstances>,
    /// When the findings of an earlier run that were not found again are resolved.
    carried_until: Option<Time>,
}

impl Engine {
    pub fn new(settings: Settings) -> Self {
        Self {
            out: Decisions::new(&settings),
            known: Known::new(settings),
            subjects: Subjects::default(),
            policy: Installed::default(),
            circumstances: None,
            carried_until: None,
        }
    }

    pub fn step(&mut self, input: Input, now: Time) -> Vec<Effect> {
        self.known.now = now;
        let Self { known, out, subjects: Subjects { cpus, devices, plugins, config, isolation }, .. } = self;
        match input {
            Input::Online(online) => self.set_online(online),
            Input::MemoryNodes(nodes) => {
                out.worklist.add_node_if(nodes != known.memory_nodes);
                known.memory_nodes = nodes;
            }
            Input::Booted(date) => (known.booted, out.findings.booted) = (date, date),
            Input::CaughtUp(at) => known.caught_up = at,
            Input::Setup(authority, setup) => {
                config.on_setup(known, out, &setup);
                let asking = differences(&known.setup.requests, &setup.requests).map(|holder| &holder.group);
                let groups = asking.chain(differences(&known.setup.pods, &setup.pods));
                out.worklist.add_each(groups.flat_map(|group| known.workloads.members(group)));
                (known.setup_by, known.setup) = (authority, *setup);
            }

            Input::Ledger(authority, ledger) => self.set_ledger(authority, *ledger),
            Input::Confirmed { authority, at, generation } => {
                known.ledgers.confirm(authority, |confirmation| confirmation.grant(at, generation));
                known.ledgers.hear(authority, at);
                out.worklist.add_node();
                self.policy.renew_lease();
            }
            Input::Reconfirmed(authority, at) => {
                known.ledgers.hear(authority, at);
                self.policy.renew_lease();
            }
            Input::Unconfirmed(authority, at) => {
                known.ledgers.confirm(authority, |own| (own.read_at, own.generation) = (Some(at), None));
                out.worklist.add_node();
            }
            Input::ApiRead(authority, at) => {
                out.worklist.add_node_if(known.ledgers.get_mut(authority).api_read_at.replace(at) != Some(at))
            }
            Input::AuthorityGone(authority) => self.forget_authority(authority),

            Input::Workload(cgroup, workload) => self.track(cgroup, *workload),
            Input::Observed(cgroup, state) => self.observe(cgroup, state),
            Input::Gone(cgroup) => self.forget(cgroup),

            Input::Write(write) => self.on_write(*write),
            Input::AncestorWritten(cgroup, resource, actor) => {
                cpus.on_ancestor_write(cgroup, resource, actor)
            }
            Input::Wrote { cgroup, resource, state, obstacle } => {
                let was_asked_for = cpus.on_wrote(known, out, (cgroup, resource), state.as_ref(), obstacle);
                state.into_iter().filter(|_| was_asked_for).for_each(|state| self.observe(cgroup, state));
            }
            Input::NotWritten(cgroup, resource) => cpus.on_not_written(out, cgroup, resource),
            Input::Changed(change) => cpus.on_changed(known, out, *change),
            Input::Narrowed(cgroup, value) => cpus.adopt_narrowing(known, out, cgroup, value),
            Input::Moved(moved) => cpus.on_move(known, out, moved),
            Input::MovedBack { pid, done } => cpus.on_moved_back(known, out, pid, done),
            Input::EventsLost => cpus.on_events_lost(),

            Input::Open(open) => self.on_open(open),
            Input::Denied(cgroup, device, wanted) => devices.on_denied(known, out, cgroup, device, wanted),
            Input::Unbound(name, actor) => devices.on_unbound(known, name, actor),
            Input::Held(pod, at) => devices.on_held(out, &pod, at),
            Input::Inspected(cgroup, views) => devices.on_inspected(known, out, cgroup, views),
            Input::AccessRestored(cgroup, works) => devices.on_access_restored(known, out, cgroup, works),
            Input::Descriptors(cgroup, descriptors) => {
                devices.on_descriptors(known, out, cgroup, descriptors)
            }
            Input::HostDescriptors(held) => devices.on_host_descriptors(out, held),

            Input::Sockets(sockets) => {
                plugins.on_sockets(known, out, sockets);
                known.plugin_away_since = plugins.away_since();
                let now = (plugins.connected_device_plugins(), plugins.sockets().at);
                let (before, _) = std::mem::replace(&mut known.device_plugins, now);
                out.worklist.add_node_if(before != now.0 || devices.awaits_sockets());
            }
            Input::SocketAct(act) => plugins.on_socket_act(known, out, &act.0, act.1, act.2),
            Input::Mounts(check) => plugins.starts.on_check(known, out, *check),
            Input::Barred(pid, at) => plugins.on_barred(known, out, pid, at),
            Input::ConnectionsEnded(ended) => plugins.on_connections_ended(known, out, &ended),

            Input::CpuTimes(times) => isolation.on_times(known, out, *times),
            Input::Usage(usage) => isolation.on_usage(known, out, &usage),
            Input::Threads(threads) => isolation.on_threads(known, out, &threads),
            Input::Steered(steering) => isolation.steering.on_change(known, out, *steering),
            Input::Fenced(report) => isolation.on_fenced(out, report),

            Input::PolicyFailed => self.policy.on_failure(out, now),
            Input::GuardLeftOut(cgroup) => self.policy.on_left_out(out, cgroup, now),

            Input::Carried(findings) => self.carry(findings),
            Input::AllSeen => self.resolve_what_a_look_would_show(),
            Input::Leaving => out.findings.record_last_words(now),
            Input::Armed => out.worklist.add_node_if(out.safety.brake.release()),
            Input::Disarmed(is_disarmed) => {
                out.safety.is_disarmed = is_disarmed;
                out.worklist.add_node();
            }
            Input::Tick => self.tick(),
        }
        let mut effects = std::mem::take(&mut self.out.effects);
        // The policy goes first, so that the kernel does not refuse the agent's own writes.
        effects.sort_by_key(|effect| !matches!(effect, Effect::Policy(_)));
        effects
    }

    /// When the next [`Input::Tick`] is needed, if nothing happens before.
    pub fn next_tick(&self) -> Option<Time> {
        earliest(self.out.worklist.next_due(), self.out.findings.next_due())
    }

    fn tick(&mut self) {
        let now = self.known.now;
        let with_node = self.out.worklist.take_node(now);
        if with_node {
            self.judge_node();
        }
        let Self { known, subjects, out, policy, .. } = self;
        let due = out.worklist.take_workloads(with_node);
        let judged: Vec<_> = due.into_iter().filter_map(|cgroup| known.workloads.get(cgroup)).collect();
        for tracked in &judged {
            subjects.iter_mut().for_each(|subject| subject.judge_workload(known, out, tracked));
            // An API can change its word on any workload, and does not say on which.
            let is_resting = !known.is_under_an_api(tracked)
                && subjects.iter().all(|subject| subject.is_at_rest(known, tracked));
            out.worklist.set_resting(tracked.cgroup, is_resting);
        }
        Brake::judge(out, known.settings.action_limit, now, |(authority, matter)| match matter {
            Matter::Cpus => subjects.cpus.is_settled(known, authority, Resource::Cpus),
            Matter::Mems => subjects.cpus.is_settled(known, authority, Resource::Mems),
            Matter::Devices => {
                known.ledgers.get(authority).devices.doubt.is_none() && !subjects.devices.is_suspicious()
            }
        });
        policy.update(known, subjects, out, &judged, with_node);
        self.judge_carried();
        let changes = self.out.findings.take_changes(now);
        self.out.effects.extend(changes.into_iter().map(Box::new).map(Effect::Finding));
    }

    fn judge_node(&mut self) {
        if self.policy.reset_if_due(&mut self.out, self.known.now) {
            self.subjects.devices.forget_installed_holds();
            self.circumstances = None;
        }
        self.judge_ledgers();
        let Self { known, subjects, out, circumstances, .. } = self;
        let earlier = circumstances.replace(Circumstances::of(known, &out.safety));
        if earlier != *circumstances {
            out.worklist.add_each(known.workloads.iter());
        }
        subjects.iter_mut().for_each(|subject| subject.judge_node(known, out));
    }

    /// Works out how far each ledger can be believed, before any subject relies on it.
    fn judge_ledgers(&mut self) {
        self.follow_rosters();
        let Self { known, subjects: Subjects { cpus, plugins, .. }, out, .. } = self;
        known.ledgers.judge(&known.workloads, &known.settings.shared_cpus, out, known.now);
        let placer = |ledger: &CurrentLedger| {
            let has_api = known.ledgers.is_under_an_api(ledger);
            let by_evidence = || {
                let may_be_placed = plugins.has_nri_plugins() && !has_api;
                let placed = may_be_placed.then(|| cpus.placed_by_another(known, ledger)).flatten()?;
                Some(format!("an NRI plugin seems to have placed {placed}"))
            };
            let is_read =
                |name: &str| known.ledgers.placer_read_for(ledger).iter().any(|part| name.contains(part));
            let by_its_files = ledger.other_placer.clone().filter(|placer| !is_read(placer));
            let find =
                || by_its_files.or_else(|| plugins.known_placer(has_api, is_read)).or_else(by_evidence);
            (ledger.authority, ledger.can_be_overruled().then(find).flatten())
        };
        for (authority, placer) in known.ledgers.iter().map(placer).collect::<Vec<_>>() {
            known.ledgers.note_other_placer(authority, placer, out);
        }
    }
}
