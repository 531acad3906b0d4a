//! Tasks that join a workload. A runtime brings them in from outside; one from another pod is a fault.

use super::{Cpus, rules};
use crate::decisions::Decisions;
use crate::findings::Scope;
use crate::known::Known;
use crate::messages::Effect;
use crate::model::{Action, CgroupId, Event, EventKind, Fault, Mode, Resource, TaskMove};

pub struct PendingMove {
    origin: CgroupId,
    fault: Fault,
}

impl Cpus {
    pub fn on_move(&mut self, known: &Known, out: &mut Decisions, moved: TaskMove) {
        let (ledger, TaskMove { pid, workload, from, actor }) = (&known.ledger, moved);
        let Some(host) = known.workloads.get(workload) else { return };
        let is_exclusive = |holder| ledger.own_cpus(holder).is_some();
        let crossing = from
            .and_then(|(origin, cgroup)| Some((origin, cgroup, known.workloads.get(origin)?)))
            .filter(|(_, _, left)| {
                let (theirs, ours) = (&left.workload.holder, &host.workload.holder);
                // A runtime, or a tool that acts as one, moves itself or its child, or has systemd do it.
                let is_runtime = actor.pid == pid
                    || actor.pid == 1
                    || left.name().encloses(&actor.cgroup)
                    || ledger.is_by_client(&actor);
                theirs.group != ours.group && (is_exclusive(theirs) || is_exclusive(ours)) && !is_runtime
            });
        let Some((origin, to, left)) =
            crossing.filter(|_| !ledger.is_in_doubt(Resource::Cpus) && host.is_judged())
        else {
            let message = format!("{actor} moved process {pid} into {}.", host.name());
            let event = Event::new(EventKind::TaskMove, message, Some(host.name()));
            return out.record(Event { actor: Some(actor), observed: Some(pid.to_string()), ..event });
        };
        let fault = rules::task_moved_across(
            left.name(),
            host.name(),
            is_exclusive(&host.workload.holder),
            pid,
            &actor,
        );
        let possible = out.safety.may_act_on(ledger, Resource::Cpus);
        if possible && out.safety.mode_of(fault.rule, left.name()) >= Mode::Repair {
            self.moves.insert(pid, PendingMove { origin, fault });
            out.effects.push(Effect::MoveBack { pid, from: workload, to });
        } else {
            let action = if possible { Action::WouldRepair } else { Action::None };
            out.findings.strike(Scope::Tasks(origin), fault.with_action(action), 1, known.now);
        }
    }

    pub fn on_moved_back(&mut self, known: &Known, out: &mut Decisions, pid: u32, done: bool) {
        if let Some(PendingMove { origin, fault }) = self.moves.remove(&pid) {
            let action = if done { Action::Repaired } else { Action::None };
            out.findings.strike(Scope::Tasks(origin), fault.with_action(action), 1, known.now);
        }
    }
}
