//! The inputs that change what is known, and of which the subjects have to hear.

use super::{Effect, Engine};
use crate::findings::Scope;
use crate::model::{
    CgroupId, CgroupState, CpuSet, CpusetWrite, DeviceOpen, Ledger, Outcome, Resource, Workload,
};
use crate::workloads::Tracked;

impl Engine {
    pub(super) fn set_online(&mut self, online: CpuSet) {
        let known = &mut self.known;
        if known.online != online {
            known.online = online;
            known.ledger.update_ignored(&known.online, &known.settings.shared_cpus);
            self.out.worklist.add_node();
        }
    }

    pub(super) fn set_ledger(&mut self, ledger: Ledger) {
        let known = &mut self.known;
        if ledger != *known.ledger {
            let earlier = known.ledger.replace(ledger);
            known.ledger.update_ignored(&known.online, &known.settings.shared_cpus);
            self.subjects.iter_mut().for_each(|subject| subject.follow_ledger(known, earlier.as_ref()));
            self.out.worklist.add_node();
        }
    }

    pub(super) fn follow_roster(&mut self) {
        let ledger = &self.known.ledger;
        if let (Some(roster), Some(at), true) = (&ledger.roster, ledger.confirmed_at, ledger.is_confirmed) {
            self.known.workloads.follow_roster(roster, at);
        }
    }

    pub(super) fn track(&mut self, cgroup: CgroupId, workload: Workload) {
        match self.known.workloads.get_mut(cgroup) {
            Some(tracked) if tracked.workload == workload => return,
            Some(tracked) if tracked.workload.holder == workload.holder => tracked.workload = workload,
            _ => {
                self.forget(cgroup);
                let Self { known, subjects, out, .. } = self;
                let tracked = Tracked::new(cgroup, workload, known.now);
                subjects.iter_mut().for_each(|subject| subject.track(known, out, &tracked));
                out.effects.extend(known.ledger.awaits_api(&tracked.workload).then_some(Effect::ReadApi));
                known.workloads.insert(tracked);
            }
        }
        self.out.worklist.add(cgroup);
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
        if before.running != tracked.state.running {
            tracked.running_since = known.now;
            self.judge_others_of(cgroup);
        }
    }

    pub(super) fn forget(&mut self, cgroup: CgroupId) {
        self.judge_others_of(cgroup);
        let Self { known, subjects, out, policy, .. } = self;
        let Some(tracked) = known.workloads.get(cgroup) else { return };
        subjects.iter_mut().for_each(|subject| subject.forget(known, out, tracked));
        known.workloads.remove(cgroup);
        out.safety.brake.forget(cgroup);
        Scope::all_of(cgroup).into_iter().for_each(|scope| out.findings.close(scope));
        policy.forget(out, cgroup);
    }

    /// Has the node judged, if this workload's coming or going can change the verdict on others.
    fn judge_others_of(&mut self, cgroup: CgroupId) {
        let Some(Tracked { workload, .. }) = self.known.workloads.get(cgroup) else { return };
        self.out.worklist.add_node_if(
            self.known.ledger.is_disputed(&workload.holder)
                || self.subjects.iter().any(|subject| subject.concerns_others(workload)),
        );
    }

    pub(super) fn on_write(&mut self, write: CpusetWrite) {
        let Self { known, subjects, out, .. } = self;
        if write.workload == Some(write.cgroup)
            && write.resource == Resource::Cpus
            && write.outcome == Outcome::Done
        {
            known
                .workloads
                .get_mut(write.cgroup)
                .into_iter()
                .for_each(|tracked| tracked.has_been_pinned = true);
            known.ledger.note_write(&write, &known.workloads, out, known.now);
        }
        subjects.cpus.on_write(known, out, write);
    }

    /// An open is judged at once, so what waits for the next tick is brought up to date first.
    pub(super) fn on_open(&mut self, open: DeviceOpen) {
        if self.out.worklist.has_node() {
            self.follow_roster();
            self.subjects.devices.index(&self.known, &mut self.out);
        }
        self.subjects.devices.on_open(&self.known, &mut self.out, open);
    }
}
