//! Tasks that join a workload. A runtime brings them in from outside; one from another pod is a fault.

use super::{Cpus, rules};
use crate::decisions::Decisions;
use crate::findings::Scope;
use crate::known::Known;
use crate::messages::Effect;
use crate::model::{Action, CgroupId, Event, EventKind, Fault, Mode, Resource, TaskMove};
use crate::workloads::Tracked;

pub struct PendingMove {
    origin: CgroupId,
    fault: Fault,
}

impl Cpus {
    pub fn on_move(&mut self, known: &Known, out: &mut Decisions, moved: TaskMove) {
        let TaskMove { pid, workload, from, actor } = moved;
        let Some(host) = known.workloads.get(workload) else { return };
        let is_exclusive = |one: &Tracked| known.ledger_of(one).own_cpus(one.holder()).is_some();
        let crossing = from
            .and_then(|(origin, cgroup)| Some((origin, cgroup, known.workloads.get(origin)?)))
            .filter(|(_, _, left)| {
                let (theirs, ours) = (&left.workload.holder, &host.workload.holder);
                // A runtime, or a tool that acts as one, moves itself or its child, or has systemd do it.
                let is_runtime = actor.pid == pid
                    || actor.pid == 1
                    || left.name().encloses(&actor.cgroup)
                    || known.ledger_of(host).is_by_runner(&actor);
                theirs.group != ours.group && (is_exclusive(left) || is_exclusive(host)) && !is_runtime
            });
        let is_in_doubt = |one: &Tracked| known.ledger_of(one).is_in_doubt(one.holder(), Resource::Cpus);
        let Some((origin, to, left)) =
            crossing.filter(|(_, _, left)| !is_in_doubt(left) && !is_in_doubt(host) && host.is_judged())
        else {
            let message = format!("{actor} moved process {pid} into {}.", host.name());
            let event = Event::new(EventKind::TaskMove, message, Some(host.name()));
            return out.record(Event { actor: Some(actor), observed: Some(pid.to_string()), ..event });
        };
        let fault = rules::task_moved_across(left.name(), host.name(), is_exclusive(host), pid, &actor);
        let may_act_on =
            |one: &Tracked| out.safety.may_act_on(known.ledger_of(one), one.holder(), Resource::Cpus);
        let possible = may_act_on(left) && may_act_on(host);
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
