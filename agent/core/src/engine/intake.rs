//! The inputs that change what is known, and of which the subjects have to hear.

use super::{Effect, Engine};
use crate::findings::Scope;
use crate::ledger::Change;
use crate::model::{
    AuthorityId, CgroupId, CgroupState, CpuSet, CpusetWrite, DeviceOpen, Ledger, Origin, Outcome, Resource,
    Workload,
};
use crate::workloads::Tracked;

impl Engine {
    pub(super) fn set_online(&mut self, online: CpuSet) {
        let known = &mut self.known;
        if known.online != online {
            known.online = online;
            self.subjects.isolation.follow_machine();
            let changes = known.ledgers.join_overlays(&known.online);
            self.hand_on(&changes);
        }
    }

    pub(super) fn set_ledger(&mut self, authority: AuthorityId, ledger: Ledger) {
        self.out.safety.brake.meet(authority);
        let changes = self.known.ledgers.replace(authority, ledger, &self.known.online);
        if !changes.is_empty() {
            self.hand_on(&changes);
        }
    }

    pub(super) fn forget_authority(&mut self, authority: AuthorityId) {
        let base = self.known.ledgers.get(authority).base;
        if base.is_none() {
            self.set_ledger(authority, Ledger::default());
        }
        self.known.ledgers.remove(authority);
        if let Some(authority) = base {
            // Its workloads are the base's again.
            self.known.choose_judges();
            let earlier = self.known.ledgers.get(authority).last_cpus().cloned();
            self.hand_on(&[Change { authority, earlier, groups: None, pods: Some(Vec::new()) }]);
        }
        if self.known.setup_by == authority {
            self.known.setup = Default::default();
        }
        self.out.worklist.add_node();
    }

    fn hand_on(&mut self, changes: &[Change]) {
        let Self { known, subjects, out, .. } = self;
        known.ledgers.sum_up(&known.online, &known.settings.shared_cpus);
        out.safety.follow_ledgers(&known.ledgers);
        if known.ledgers.iter().any(|ledger| ledger.base.is_some()) {
            known.choose_judges();
        }
        for change in changes {
            match &change.pods {
                Some(pods) => known.workloads.look_up_again(pods),
                None => known.workloads.look_up_all_again(),
            }
            match &change.groups {
                Some(groups) => {
                    out.worklist.add_each(groups.iter().flat_map(|group| known.workloads.members(group)))
                }
                None => out.worklist.add_each(known.workloads.iter()),
            }
        }
        if !changes.is_empty() {
            subjects.iter_mut().for_each(|subject| subject.follow_ledgers(known, out, changes));
        }
        out.worklist.add_node();
    }

    pub(super) fn follow_rosters(&mut self) {
        for ledger in
            self.known.ledgers.iter().filter(|one| one.base.is_none() && one.confirmation.is_current)
        {
            if let (Some(roster), Some(at)) = (&ledger.roster, ledger.confirmation.confirmed_at) {
                let changed = self.known.workloads.follow_roster(ledger.authority, roster, at);
                changed.into_iter().for_each(|cgroup| self.out.worklist.add(cgroup));
            }
        }
    }

    pub(super) fn track(&mut self, cgroup: CgroupId, workload: Workload) {
        match self.known.workloads.get(cgroup) {
            Some(tracked) if tracked.workload == workload => return,
            Some(tracked) if tracked.workload.holder == workload.holder => {
                self.known.workloads.describe_anew(cgroup, workload)
            }
            _ => {
                self.forget(cgroup);
                let Self { known, subjects, out, .. } = self;
                let judge = known.ledgers.judge_of(&workload);
                let tracked = Tracked::new(cgroup, workload, judge, known.now);
                subjects.iter_mut().for_each(|subject| subject.track(known, out, &tracked));
                out.effects.extend(
                    known.ledger_of(&tracked).awaits_api(&tracked.workload).then_some(Effect::ReadApi(judge)),
                );
                known.workloads.insert(tracked);
            }
        }
        self.judge_others_of(cgroup);
    }

    pub(super) fn observe(&mut self, cgroup: CgroupId, state: CgroupState) {
        let Self { known, subjects, out, .. } = self;
        let Some(tracked) = known.workloads.get(cgroup) else { return };
        subjects.iter_mut().for_each(|subject| subject.observe(known, out, tracked, &state));
        let Some(tracked) = known.workloads.get_mut(cgroup) else { return };
        let before = std::mem::replace(&mut tracked.state, state);
        out.worklist.add(cgroup);
        out.worklist.add_node_if(before.is_at_work != tracked.state.is_at_work);
        let (earlier, present) = (&before.cpus.effective, &tracked.state.cpus.effective);
        out.worklist.add_node_if(
            earlier != present
                && (known.ledgers.may_overlap_on(earlier) || known.ledgers.may_overlap_on(present)),
        );
        if before.running != tracked.state.running {
            tracked.running_since = known.now;
            self.demand_a_reading(cgroup);
            self.judge_others_of(cgroup);
        }
    }

    /// Something has happened to this workload that its authority may have recorded.
    fn demand_a_reading(&mut self, cgroup: CgroupId) {
        let ledger = self.known.workloads.get(cgroup).map(|tracked| self.known.ledger_of(tracked));
        let on_demand = ledger.filter(|ledger| ledger.terms.is_read_on_demand);
        self.out.effects.extend(on_demand.map(|ledger| Effect::ReadApi(ledger.authority)));
    }

    pub(super) fn forget(&mut self, cgroup: CgroupId) {
        self.demand_a_reading(cgroup);
        self.judge_others_of(cgroup);
        let Self { known, subjects, out, policy, .. } = self;
        let Some(tracked) = known.workloads.get(cgroup) else { return };
        subjects.iter_mut().for_each(|subject| subject.forget(known, out, tracked));
        known.workloads.remove(cgroup);
        out.safety.brake.forget(cgroup);
        out.worklist.set_resting(cgroup, true);
        Scope::all_of(cgroup).into_iter().for_each(|scope| out.findings.close(scope, known.now));
        policy.forget(out, cgroup);
    }

    /// Has its group judged, and the node too if this workload's coming or going can change the verdict on others.
    fn judge_others_of(&mut self, cgroup: CgroupId) {
        let Self { known, subjects, out, .. } = self;
        let Some(tracked) = known.workloads.get(cgroup) else { return };
        out.worklist.add_each(known.workloads.members(&tracked.holder().group));
        out.worklist.add_node_if(
            known.ledger_of(tracked).is_disputed(tracked.holder())
                || known.ledgers.may_overlap_on(&tracked.state.cpus.effective)
                || subjects.iter().any(|subject| subject.concerns_others(tracked)),
        );
    }

    pub(super) fn on_write(&mut self, write: CpusetWrite) {
        if write.origin != Origin::Stranger && write.value != write.previous {
            self.demand_a_reading(write.cgroup);
        }
        let Self { known, subjects, out, .. } = self;
        if write.workload == Some(write.cgroup)
            && write.resource == Resource::Cpus
            && write.outcome == Outcome::Done
            && !write.is_past_judging
            && let Some(tracked) = known.workloads.get_mut(write.cgroup)
        {
            tracked.has_been_pinned = true;
            known.ledgers.note_write(&write, tracked, out, known.now);
        }
        subjects.cpus.on_write(known, out, write);
    }

    /// An open is judged at once, so what waits for the next tick is brought up to date first.
    pub(super) fn on_open(&mut self, open: DeviceOpen) {
        if self.out.worklist.has_node() {
            self.follow_rosters();
            self.subjects.devices.index(&self.known, &mut self.out);
        }
        self.subjects.devices.on_open(&self.known, &mut self.out, open);
    }
}
