//! Who asked systemd or the runtime for a write. Both write before they reply, so the caller is among those connected.
//! A caller is named only where its arguments ask for that very change, since `systemctl status` may be connected too.

use std::collections::VecDeque;
use std::time::Duration;

use allocguard_core::model::{Actor, Callers, Time};
use itertools::Itertools;

use super::origins::{is_server, is_tool_of_a_runtime};
use crate::authorities::bundle::container_id;
use crate::kernel::{Call, Service};

/// A client that has been connected for longer is taken for a monitor.
const LONGEST_CALL: Duration = Duration::from_secs(60);
const MOST_CALLS: usize = 64;
const MOST_POSSIBLE_CALLERS: usize = 3;

/// How the arguments begin with which the usual tools ask for a cpuset.
const CPUSETS: [&str; 3] = ["AllowedCPUs", "AllowedMemoryNodes", "--cpuset-"];
/// These can make systemd or the runtime write the cpuset that it has stored.
const CHANGES: [&str; 7] =
    ["update", "set-property", "SetUnitProperties", "SetProperties", "revert", "start", "restart"];
const RELOADS: [&str; 4] = ["daemon-reload", "daemon-reexec", "Reload", "Reexecute"];
/// With any other arguments, these have asked for something else.
const PLAIN_SPOKEN: [&str; 2] = ["systemctl", "crictl"];

struct OpenCall {
    connection: u64,
    at: Time,
    caller: Actor,
    call: Call,
}

impl OpenCall {
    fn says_any(&self, words: &[&str]) -> bool {
        self.call.arguments.iter().any(|argument| words.contains(&&**argument))
    }

    fn names_a_cpuset(&self) -> bool {
        self.call.arguments.iter().any(|argument| CPUSETS.iter().any(|start| argument.starts_with(start)))
    }

    /// Whether it asks for a change of this cgroup, or of one above it.
    fn asks_to_change(&self, cgroup_path: &str) -> bool {
        let names = |argument: &String| {
            let is_it = |name: &str| {
                let is_short_id =
                    || argument.len() >= 3 && container_id(name).is_some_and(|id| id.starts_with(argument));
                name == argument || name.strip_suffix(".service") == Some(argument) || is_short_id()
            };
            cgroup_path.split('/').skip(1).any(is_it)
        };
        self.says_any(&CHANGES)
            && self.call.arguments.iter().filter(|argument| !argument.is_empty()).any(names)
    }
}

/// The connections to systemd and the runtime that are open, the oldest first.
#[derive(Default)]
pub struct OpenCalls(VecDeque<OpenCall>);

impl OpenCalls {
    /// `call` is `None` if the connection was closed.
    pub fn note(&mut self, connection: u64, at: Time, caller: Actor, call: Option<Call>) {
        self.0.retain(|open| open.connection != connection && at < open.at + LONGEST_CALL);
        if let Some(call) = call.filter(|_| !is_server(&caller.name) && !is_tool_of_a_runtime(&caller)) {
            self.0.drain(..self.0.len().saturating_sub(MOST_CALLS));
            self.0.push_back(OpenCall { connection, at, caller, call });
        }
    }

    /// After lost events, any of them may have been closed.
    pub fn forget(&mut self) {
        self.0.clear();
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Who asked this `writer` to write to that cgroup. `None` if it writes for nobody else, or nobody was connected.
    pub fn callers_of(&self, writer: &Actor, at: Time, cgroup_path: &str) -> Option<Callers> {
        let is_systemd = writer.pid == 1;
        if !is_systemd && !is_tool_of_a_runtime(writer) {
            return None;
        }
        // The runtime has systemd write too, so its clients count for both.
        let current = self.0.iter().rev().filter(|open| at < open.at + LONGEST_CALL);
        let connected = current.filter(|open| is_systemd || open.call.service == Service::Runtime);
        let connected: Vec<_> = connected.unique_by(|open| open.caller.pid).collect();
        let asks_to_change = |open: &&&OpenCall| open.asks_to_change(cgroup_path);
        let asking: Vec<_> =
            connected.iter().filter(asks_to_change).filter(|open| open.names_a_cpuset()).collect();
        let reloading = connected.iter().find(|open| is_systemd && open.says_any(&RELOADS));
        let only = |open: &OpenCall| Some(open.caller.clone());
        let possible: Vec<_> = match (&asking[..], reloading) {
            ([open], _) => return Some(Callers { caller: only(open), ..Callers::default() }),
            ([], Some(open)) => return Some(Callers { reloaded_by: only(open), ..Callers::default() }),
            ([], None) => connected
                .iter()
                .filter(|open| asks_to_change(open) || !PLAIN_SPOKEN.contains(&&*open.caller.name))
                .collect(),
            _ => asking,
        };
        let possible_callers: Vec<_> =
            possible.iter().take(MOST_POSSIBLE_CALLERS).map(|open| open.caller.clone()).collect();
        (!possible_callers.is_empty()).then(|| Callers { possible_callers, ..Callers::default() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ID: &str = "3f9a000000000000000000000000000000000000000000000000000000000000";

    /// Returns the pids of the caller, the reloader and the possible callers. Each command's pid is ten and its place.
    fn blamed(writer: (u32, &str), commands: &[&str]) -> (Option<u32>, Option<u32>, Vec<u32>) {
        let actor = |pid, name: &str| {
            let parent = if name == "runc" { "containerd-shim" } else { "bash" };
            Actor { pid, name: name.into(), parent: parent.into(), ..Actor::default() }
        };
        let mut calls = OpenCalls::default();
        for (pid, command) in (10..).zip(commands) {
            let mut words = command.split(' ').map(|word| word.replace("ID", ID));
            let name = words.next().unwrap();
            let service = if name == "crictl" { Service::Runtime } else { Service::Systemd };
            calls.note(
                pid.into(),
                Time::ZERO,
                actor(pid, &name),
                Some(Call { service, arguments: words.collect() }),
            );
        }
        let path = format!("/kubepods.slice/cri-containerd-{ID}.scope");
        let found = calls.callers_of(&actor(writer.0, writer.1), Time::ZERO, &path).unwrap_or_default();
        let pid = |actor: Actor| actor.pid;
        (
            found.caller.map(pid),
            found.reloaded_by.map(pid),
            found.possible_callers.into_iter().map(pid).collect(),
        )
    }

    #[test]
    fn only_a_caller_that_asks_for_the_change_is_named() {
        let (systemd, runc) = ((1, "systemd"), (9, "runc"));
        let bystanders =
            ["systemctl status kubepods.slice", "crictl exec 3f9a sh", "crictl update --cpuset-cpus 1 77aa"];
        let update = "crictl update --cpuset-cpus=1 3f9a";
        for writer in [systemd, runc] {
            assert_eq!(blamed(writer, &bystanders), (None, None, vec![]));
            assert_eq!(blamed(writer, &[update, "runc update ID"]).0, Some(10));
            assert_eq!(blamed(writer, &["runc update ID"]), (None, None, vec![]));
            assert_eq!(blamed(writer, &["crictl update --memory 1 ID"]), (None, None, vec![10]));
            assert_eq!(blamed(writer, &[update, update]), (None, None, vec![11, 10]));
        }
        assert_eq!(
            blamed(systemd, &["systemctl set-property kubepods.slice AllowedCPUs=1", "python3 a.py"]).0,
            Some(10)
        );
        assert_eq!(blamed(systemd, &["systemctl daemon-reload"]), (None, Some(10), vec![]));
        assert_eq!(blamed(systemd, &["python3 a.py"]), (None, None, vec![10]));
        assert_eq!(blamed((9, "tee"), &[update]), (None, None, vec![]));
    }
}
