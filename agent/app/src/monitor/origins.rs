//! On whose account a cpuset was written. The runtime writes for the orchestrator, and for anyone who calls it.

use std::collections::VecDeque;
use std::path::Path;
use std::time::Duration;

use allocguard_abi::writer::{self, Writer};
use allocguard_core::model::{Actor, Origin, Time};

use super::Monitor;
use crate::kernel::KernelEvent;

/// From a call to its write, for a caller that has ended by the time that the write is read.
const SHORT_CALL: Duration = Duration::from_secs(3);
/// A caller that stays longer than this is taken for a monitor, which would otherwise keep the brake from ever counting.
const LONGEST_CALL: Duration = Duration::from_secs(600);
const MAX_CALLERS: usize = 64;

/// The outsiders that have lately called the runtime, such as `crictl`.
#[derive(Default)]
pub struct Callers(VecDeque<(Time, u32)>);

impl Callers {
    pub fn note(&mut self, at: Time, caller: &Actor) {
        if !writer::is_usual_caller(writer::name(&caller.name)) {
            self.0.retain(|(_, pid)| *pid != caller.pid);
            self.0.drain(..self.0.len().saturating_sub(MAX_CALLERS));
            self.0.push_back((at, caller.pid));
        }
    }

    fn may_have_asked(&self, written_at: Time) -> bool {
        self.0.iter().rev().any(|(at, pid)| {
            written_at < *at + SHORT_CALL
                || (written_at < *at + LONGEST_CALL && Path::new("/proc").join(pid.to_string()).exists())
        })
    }
}

impl Monitor {
    pub(super) fn origin_of(&self, event: &KernelEvent) -> Origin {
        let (actor, workload) = (&event.actor, || self.tree.workload(event.actor_cgroup));
        let (name, parent) = (writer::name(&actor.name), writer::name(&actor.parent));
        if writer::is_orchestrator(name)
            || workload().is_some_and(|own| self.engine.is_orchestrators_agent(own))
        {
            return Origin::Orchestrator;
        }
        if !(Writer { pid: actor.pid, name, parent_pid: actor.parent_pid, parent })
            .is_authoritys(|| workload().is_some())
        {
            return Origin::Stranger;
        }
        // systemd does not say who asked it. The runtime writes the file too, and that counts.
        let is_daemons = actor.pid != 1 && (writer::is_usual_caller(name) || writer::is_usual_caller(parent));
        if is_daemons && !self.callers.may_have_asked(event.at) {
            Origin::Orchestrator
        } else {
            Origin::Runtime
        }
    }
}
