//! What takes minutes on a node.

use std::time::Duration;

use crate::engine::{Effect, Engine, Input, Settings};
use crate::model::*;

struct Runtime {
    engine: Engine,
    now: Time,
    effects: Vec<Effect>,
}

impl Runtime {
    fn new() -> Self {
        let settings = Settings {
            modes: Modes { default: Mode::Enforce, overrides: Vec::new() },
            ..Settings::default()
        };
        Self { engine: Engine::new(settings), now: Time::from_secs(100), effects: Vec::new() }
    }

    /// Each connection is an id, a process and a plugin's name.
    fn look(&mut self, seconds: u64, connections: &[(u64, u32, &str)]) {
        self.now += Duration::from_secs(seconds);
        let connection = |(id, pid, name): &(u64, u32, &str)| Connection {
            id: *id,
            plugin: Some(name.to_string()),
            holder: Party { actor: Actor { pid: *pid, ..Actor::default() }, ..Party::default() },
            ..Connection::default()
        };
        let listeners = vec![Listener { kind: SocketKind::Nri, is_reachable: true, ..Listener::default() }];
        let sockets = Sockets {
            at: self.now,
            listeners,
            connections: connections.iter().map(connection).collect(),
            ..Sockets::default()
        };
        for input in [Input::Sockets(sockets), Input::Tick] {
            self.effects.extend(self.engine.step(input, self.now));
        }
    }

    fn endings(&self) -> Vec<(u64, Vec<u64>)> {
        let ending = |effect: &Effect| match effect {
            Effect::EndConnections { kept, ended } => Some((*kept, ended.clone())),
            _ => None,
        };
        self.effects.iter().filter_map(ending).collect()
    }

    fn lasting(&self) -> Vec<Rule> {
        self.engine.lasting_findings().map(|finding| finding.fault.rule).collect()
    }
}

#[test]
fn the_newest_connection_is_kept_once_both_have_lasted() {
    let mut runtime = Runtime::new();
    runtime.look(0, &[(1, 7, "a")]);
    for seconds in [60, 4] {
        runtime.look(seconds, &[(1, 7, "a"), (2, 8, "a")]);
    }
    assert_eq!((runtime.endings(), runtime.lasting()), (vec![], vec![Rule::NriDuplicate]));
    runtime.look(1, &[(1, 7, "a"), (2, 8, "a")]);
    assert_eq!(runtime.endings(), [(2, vec![1])]);
    let barred = |runtime: &Runtime| {
        runtime
            .engine
            .socket_refusals()
            .barred
            .iter()
            .map(|(party, kept)| (party.actor.pid, *kept))
            .collect::<Vec<_>>()
    };
    assert_eq!(barred(&runtime), [(7, 2)]);
    runtime.look(1, &[]);
    assert_eq!(barred(&runtime), []);
}

#[test]
fn a_process_with_another_plugin_is_never_barred() {
    let mut runtime = Runtime::new();
    for seconds in [0, 5] {
        runtime.look(seconds, &[(1, 7, "a"), (2, 7, "a"), (3, 7, "b")]);
    }
    assert_eq!((runtime.endings(), runtime.engine.socket_refusals().barred), (vec![(2, vec![1])], vec![]));
}

#[test]
fn two_copies_that_keep_restarting_are_left_alone_after_three_endings() {
    let mut runtime = Runtime::new();
    for id in 1..10 {
        for seconds in [1, 5] {
            runtime.look(seconds, &[(id, id as u32, "a"), (id + 1, id as u32 + 1, "a")]);
        }
    }
    assert_eq!((runtime.endings().len(), runtime.lasting()), (3, vec![Rule::NriDuplicate; 2]));
}

#[test]
fn a_plugin_is_missed_after_the_grace_and_not_for_ever() {
    let mut runtime = Runtime::new();
    runtime.look(0, &[(1, 7, "a")]);
    for (seconds, findings) in [(1, vec![]), (9, vec![]), (1, vec![Rule::PluginLost])] {
        runtime.look(seconds, &[]);
        assert_eq!(runtime.lasting(), findings);
    }
    runtime.look(600, &[]);
    runtime.look(5, &[]);
    assert_eq!(runtime.lasting(), []);
}

#[test]
fn connections_that_settle_one_by_one_are_no_fight() {
    let mut runtime = Runtime::new();
    let all: Vec<_> = (1..=5).map(|id| (id, 7, "a")).collect();
    (1..=5).for_each(|count| runtime.look(1, &all[..count]));
    runtime.look(1, &all);
    (0..4).for_each(|ended| runtime.look(1, &all[ended..]));
    runtime.look(1, &all[4..]);
    let kept: Vec<_> = runtime.engine.socket_refusals().barred.iter().map(|(_, kept)| *kept).collect();
    assert_eq!((runtime.endings().len(), runtime.lasting(), kept), (4, vec![], vec![5]));
}

#[test]
fn a_plugin_that_returns_under_a_new_name_is_back_and_its_sibling_is_not_it() {
    for (returning, findings) in [("new", vec![]), ("sibling", vec![Rule::PluginLost])] {
        let mut runtime = Runtime::new();
        runtime.look(0, &[(1, 7, "old"), (2, 7, "sibling")]);
        runtime.look(1, &[]);
        for seconds in [1, 60] {
            runtime.look(
                seconds,
                &[(3, 8, "sibling"), (4, 8, returning)][..if returning == "new" { 2 } else { 1 }],
            );
        }
        assert_eq!(runtime.lasting(), findings);
    }
}

#[test]
fn a_plugin_that_removes_its_file_and_then_ends_is_not_missed() {
    for (remover, findings) in [("own", vec![]), ("kubelet", vec![Rule::PluginLost])] {
        let mut runtime = Runtime::new();
        let party = |group: &str| Party { group: group.into(), ..Party::default() };
        let listener =
            Listener { kind: SocketKind::DevicePlugin, holder: party("own"), ..Listener::default() };
        let looks = [(1, vec![listener.clone()]), (2, vec![]), (60, vec![])];
        runtime
            .engine
            .step(Input::SocketAct((listener, SocketAct::Removed, party(remover)).into()), runtime.now);
        for (seconds, listeners) in looks {
            let at = Time::from_secs(100 + seconds);
            runtime.engine.step(Input::Sockets(Sockets { at, listeners, ..Sockets::default() }), at);
        }
        assert_eq!(runtime.lasting(), findings);
    }
}
