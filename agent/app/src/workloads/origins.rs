//! On whose account a cpuset was written. The runtime writes for the orchestrator, and for anyone who calls it.

use std::collections::VecDeque;
use std::path::Path;
use std::time::Duration;

use allocguard_abi::writer::{self, Writer};
use allocguard_core::engine::Engine;
use allocguard_core::model::{Actor, Origin, Time};

use super::Inventory;
use crate::authorities::bundle::container_id;
use crate::kernel::KernelEvent;

/// From a call to its write, for a caller that has ended by the time that the write is read.
const SHORT_CALL: Duration = Duration::from_secs(3);
/// A caller that stays longer than this is taken for a monitor, which would otherwise keep the brake from ever counting.
const LONGEST_CALL: Duration = Duration::from_secs(60);
const MAX_CALLERS: usize = 64;

/// These are the kernel's short names, and are matched whole: a script is named after its file, which may begin with one.
const ORCHESTRATORS: [&str; 7] =
    ["kubelet", "kubelite", "k3s-server", "k3s-agent", "rke2", "koordlet", "nomad"];
const DAEMONS: [&str; 5] = ["containerd", "containerd-shim", "crio", "dockerd", "cri-dockerd"];
const TOOLS: [&str; 3] = ["runc", "crun", "systemd"];

pub(super) fn is_server(name: &str) -> bool {
    ORCHESTRATORS.contains(&name) || DAEMONS.contains(&name)
}

/// Whether it is a runtime's daemon, or runc or the like run by one.
pub(super) fn is_tool_of_a_runtime(actor: &Actor) -> bool {
    DAEMONS.contains(&&*actor.name) || (DAEMONS.contains(&&*actor.parent) && TOOLS.contains(&&*actor.name))
}

struct Caller {
    pid: u32,
    first_call: Time,
    last_call: Time,
}

/// The outsiders that have lately called the runtime, such as `crictl`.
#[derive(Default)]
pub struct RuntimeClients(VecDeque<Caller>);

impl RuntimeClients {
    pub fn note(&mut self, at: Time, caller: &Actor) {
        if !is_server(&caller.name) {
            let known = self
                .0
                .iter()
                .position(|known| known.pid == caller.pid)
                .and_then(|index| self.0.remove(index));
            // After a long silence, the number may be another process's.
            let first_call = known
                .filter(|known| at < known.last_call + LONGEST_CALL)
                .map_or(at, |known| known.first_call);
            self.0.drain(..self.0.len().saturating_sub(MAX_CALLERS));
            self.0.push_back(Caller { pid: caller.pid, first_call, last_call: at });
        }
    }

    fn may_have_asked(&self, written_at: Time) -> bool {
        let mut recent = self.0.iter().rev().filter(|caller| written_at < caller.first_call + LONGEST_CALL);
        recent.any(|caller| {
            written_at < caller.last_call + SHORT_CALL
                || Path::new("/proc").join(caller.pid.to_string()).exists()
        })
    }
}

impl RuntimeClients {
    /// `event` is a write to a workload.
    pub fn origin_of(&self, event: &KernelEvent, inventory: &Inventory, engine: &Engine) -> Origin {
        let (actor, tree) = (&event.actor, &inventory.tree);
        let workload = || tree.workload(event.actor_cgroup);
        let target = tree.workload(event.cgroup).and_then(|id| inventory.workloads.get(&id));
        let its_own = || {
            if target.is_none_or(|record| !record.kind().terms.is_applied_by_anyone) {
                Origin::Orchestrator
            } else {
                Origin::Runtime
            }
        };
        if ORCHESTRATORS.contains(&&*actor.name)
            || target.is_some_and(|record| record.kind().daemons.iter().any(|daemon| actor.is_named(daemon)))
            || workload().is_some_and(|own| engine.is_orchestrators_agent(own))
        {
            return its_own();
        }
        let name = writer::name(&actor.name);
        let writer = Writer {
            pid: actor.pid,
            name,
            parent_pid: actor.parent_pid,
            parent: writer::name(&actor.parent),
        };
        let is_authoritys = |writer: Writer| writer.is_authoritys(|| workload().is_some());
        let is_program = || {
            is_server(&actor.name)
                || TOOLS.contains(&&*actor.name)
                || actor.executable.rsplit('/').next().is_some_and(|file| file.starts_with(&*actor.name))
        };
        // A script's name counts for nothing.
        if !is_authoritys(writer) || !(is_program() || is_authoritys(Writer { name: 0, ..writer })) {
            return Origin::Stranger;
        }
        // systemd does not say who asked it. The runtime writes the file too, and that counts.
        let is_in_a_container =
            || tree.path(event.actor_cgroup).split('/').any(|name| container_id(name).is_some());
        let is_servers = is_server(&actor.name) || (is_server(&actor.parent) && !is_in_a_container());
        if is_servers && !self.may_have_asked(event.at) { its_own() } else { Origin::Runtime }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_monitor_that_keeps_calling_stops_counting_as_a_caller() {
        let (mut callers, at) = (RuntimeClients::default(), Time::from_secs);
        let actor = |name: &str, pid| Actor { name: name.into(), pid, ..Actor::default() };
        callers.note(at(0), &actor("kubelet", u32::MAX));
        assert!(!callers.may_have_asked(at(1)));
        let asked = [0, 50, 100].map(|now| {
            callers.note(at(now), &actor("monitor", std::process::id()));
            callers.may_have_asked(at(now + 1))
        });
        assert_eq!(asked, [true, true, false]);
        callers.note(at(200), &actor("crictl", u32::MAX));
        assert_eq!([201, 204].map(|now| callers.may_have_asked(at(now))), [true, false]);
    }
}
