//! Tasks that join a workload. A runtime brings them in from outside; one from another pod is a fault.

use super::findings::Scope;
use super::{Effect, Engine};
use crate::model::{Action, CgroupId, Event, EventKind, Fault, Mode, Resource, TaskMove, Time};
use crate::rules::cpu;

pub struct PendingMove {
    origin: CgroupId,
    fault: Fault,
}

impl Engine {
    pub(super) fn on_move(&mut self, moved: TaskMove, now: Time) {
        let TaskMove { pid, workload, from, actor } = moved;
        let Some(host) = self.node.workloads.get(&workload) else { return };
        let is_exclusive = |holder| self.own_cpus(holder).is_some();
        let crossing = from
            .and_then(|(origin, cgroup)| Some((origin, cgroup, self.node.workloads.get(&origin)?)))
            .filter(|(_, _, left)| {
                let (theirs, ours) = (&left.workload.holder, &host.workload.holder);
                // A runtime, or a tool that acts as one, moves itself or its child, or has systemd do it.
                let is_runtime = actor.pid == pid
                    || actor.pid == 1
                    || left.name().encloses(&actor.cgroup)
                    || self.is_by_client(&actor);
                theirs.group != ours.group && (is_exclusive(theirs) || is_exclusive(ours)) && !is_runtime
            });
        let Some((origin, to, left)) =
            crossing.filter(|_| !self.is_in_doubt(Resource::Cpus) && host.is_judged())
        else {
            let message = format!("{actor} moved process {pid} into {}.", host.name());
            let event = Event::new(EventKind::TaskMove, message, Some(host.name()));
            return self.effects.push(Effect::from(Event {
                actor: Some(actor),
                observed: Some(pid.to_string()),
                ..event
            }));
        };
        let fault = cpu::task_moved_across(
            left.name(),
            host.name(),
            is_exclusive(&host.workload.holder),
            pid,
            &actor,
        );
        let possible = self.may_act_on(Resource::Cpus);
        if possible && self.mode_for(fault.rule, left) >= Mode::Repair {
            self.moves.insert(pid, PendingMove { origin, fault });
            self.effects.push(Effect::MoveBack { pid, from: workload, to });
        } else {
            let action = if possible { Action::WouldRepair } else { Action::None };
            self.findings.strike(Scope::Tasks(origin), fault.with_action(action), 1, now);
        }
    }

    pub(super) fn on_moved_back(&mut self, pid: u32, done: bool, now: Time) {
        if let Some(PendingMove { origin, fault }) = self.moves.remove(&pid) {
            let action = if done { Action::Repaired } else { Action::None };
            self.findings.strike(Scope::Tasks(origin), fault.with_action(action), 1, now);
        }
    }
}
