//! Looking at plugins' sockets, and carrying out what the engine decides about them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use allocguard_core::engine::Input;
use allocguard_core::model::{
    Actor, CgroupId, Connection, Listener, Outcome, Party, SocketAct, SocketKind, Sockets, Time, WorkloadName,
};

use super::Monitor;
use crate::host::sockets::{self, Hints, Known, Places, Survey};
use crate::host::{clock, processes};
use crate::kernel::{Capability, GuardedSocket, KernelEvent, SocketHappening, Status};

/// An event comes before its call has taken effect, and a flood of them needs no more looks than this.
const AFTER_EVENT: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Plugins {
    survey: Survey,
    hints: Hints,
    /// By socket, as it was first seen: its holder and the hash of that one's command line.
    holders: BTreeMap<u64, (Party, u32)>,
    acts: Vec<(Target, SocketAct, Party, Time)>,
    /// By connection. An agent passes these on to the next.
    pub names: BTreeMap<u64, String>,
    pub due: Option<Time>,
    can_look: Option<bool>,
}

enum Target {
    /// The inode numbers of the folder and of the file.
    Inodes(u64, u64),
    File((u64, u64)),
}

/// Process ids are reused.
fn lives(Party { actor, .. }: &Party) -> bool {
    processes::describe(actor.pid.cast_signed(), "").is_some_and(|now| now.executable == actor.executable)
}

impl Plugins {
    pub fn look_at(&mut self, at: Time) {
        self.due = Some(self.due.map_or(at, |due| due.min(at)));
    }

    pub fn has_nri_socket(&self) -> bool {
        self.survey.of_kind(SocketKind::Nri).next().is_some()
    }

    /// After events were lost, or before their hooks were there.
    pub fn search_all(&mut self) {
        self.hints.thorough = true;
        self.look_at(Time::ZERO);
    }

    pub fn is_blind(&self) -> bool {
        self.can_look == Some(false)
    }
}

impl Monitor {
    pub(super) fn note_socket_event(&mut self, event: &KernelEvent, what: &SocketHappening) {
        let pid = event.actor.pid.cast_signed();
        let act = match (what, event.outcome) {
            (SocketHappening::NriBarred, _) => {
                return self.feed_all([Input::Barred(event.actor.pid, event.at)]);
            }
            (SocketHappening::NriSent { socket, bytes }, _) => {
                self.plugins.hints.sent.entry(*socket).or_insert((pid, Vec::new())).1.extend(bytes);
                None
            }
            (SocketHappening::Bound(_), Outcome::Done) => {
                self.plugins.hints.binders.push(pid);
                None
            }
            (SocketHappening::Bound(path), _) => {
                let Some(file) = self.file_meant(event, Path::new(path)) else { return };
                Some((Target::File(file), SocketAct::BindFailed))
            }
            (SocketHappening::Removed { folder, file }, outcome) => {
                let act =
                    if outcome == Outcome::Refused { SocketAct::RemovalRefused } else { SocketAct::Removed };
                Some((Target::Inodes(*folder, *file), act))
            }
        };
        if let Some((target, act)) = act {
            let party = self.party(self.actor_of(event), event.actor_cgroup);
            self.plugins.acts.push((target, act, party, event.at));
        }
        self.plugins.look_at(clock::now() + AFTER_EVENT);
    }

    /// A process whose `bind` fails often exits at once. Its container's mounts then say what its path meant.
    fn file_meant(&self, event: &KernelEvent, path: &Path) -> Option<(u64, u64)> {
        let pid = event.actor.pid.cast_signed();
        if let Ok(folder) = std::fs::read_link(format!("/proc/{pid}/cwd")) {
            return sockets::as_seen_by(pid, &folder.join(path));
        }
        let path = Some(path).filter(|path| path.is_absolute())?;
        let on_host = match self.tree.workload(event.actor_cgroup) {
            Some(workload) => self.authority.host_path(&self.tree.path(workload), path)?,
            None => path.to_owned(),
        };
        Some(sockets::file_id(&on_host.metadata().ok()?))
    }

    fn party(&self, actor: Actor, cgroup: CgroupId) -> Party {
        let workload = self.tree.workload(cgroup).and_then(|id| self.workloads.get(&id)?.workload.as_ref());
        if let Some(workload) = workload.map(|one| self.authority.member_of(one, actor.pid.cast_signed())) {
            // The tasks of one allocation share a socket folder, and no socket.
            let group = match &workload.name.task {
                Some(task) => format!("{}/{task}", workload.holder.group).into(),
                None => workload.holder.group.clone(),
            };
            return Party { actor, name: workload.name.clone(), group, is_workload: true };
        }
        // On cgroup v1 all services share the root cpuset.
        let group = if &*actor.cgroup == "/" { &actor.executable } else { &actor.cgroup };
        let name = WorkloadName {
            name: actor.cgroup.to_string(),
            cgroup: Some(actor.cgroup.to_string()),
            ..Default::default()
        };
        Party { group: group.clone(), name: name.into(), actor, is_workload: false }
    }

    fn holder(&self, id: u64, pid: i32) -> Option<(u64, (Party, u32))> {
        let describe = || {
            let path = self.hierarchy.path_of(pid)?;
            let party = self.party(processes::describe(pid, &path)?, self.hierarchy.id_of(&path)?);
            Some((party, processes::command_hash(pid)))
        };
        // What seems a host process may be in a container that could not be named yet.
        let known = self
            .plugins
            .holders
            .get(&id)
            .filter(|(party, _)| party.actor.pid.cast_signed() == pid && party.is_workload);
        Some((id, known.cloned().or_else(describe)?))
    }

    fn listener(&self, known: &Known) -> Option<Listener> {
        let survey = &self.plugins.survey;
        Some(Listener {
            id: known.handle.inode,
            path: known.path.display().to_string(),
            kind: survey.places.kind_of(&known.path),
            holder: self.plugins.holders.get(&known.handle.inode)?.0.clone(),
            is_reachable: known.is_reachable,
            lacks_kubelet: survey.lacks_kubelet(known),
        })
    }

    pub(super) fn look_at_sockets(&mut self) {
        self.plugins.due = None;
        if !*self.plugins.can_look.get_or_insert_with(sockets::can_look) {
            return (self.plugins.hints, self.plugins.acts) = Default::default();
        }
        let at = clock::now();
        self.survey_sockets();
        let Plugins { survey, holders, .. } = &self.plugins;
        let connection = |(id, one): (&u64, &sockets::Connection)| {
            let (holder, command) = holders.get(id)?.clone();
            Some(Connection {
                id: *id,
                socket: one.socket.display().to_string(),
                plugin: one.plugin.clone(),
                holder,
                command,
            })
        };
        let all = Sockets {
            at,
            listeners: survey.listeners.live.values().filter_map(|known| self.listener(known)).collect(),
            dead: survey
                .listeners
                .dead
                .values()
                .map(|path| (path.display().to_string(), survey.places.kind_of(path)))
                .collect(),
            connections: survey.connections.open.iter().filter_map(connection).collect(),
            living: self
                .engine
                .absent_plugins()
                .filter(|one| lives(&one.holder))
                .map(|one| one.holder.actor.pid)
                .collect(),
        };
        self.plugins.names =
            all.connections.iter().filter_map(|one| Some((one.id, one.plugin.clone()?))).collect();
        let acts: Vec<_> = std::mem::take(&mut self.plugins.acts)
            .into_iter()
            .filter_map(|(target, act, party, at)| {
                Some(Input::SocketAct((self.listener(self.listener_hit(&target, at)?)?, act, party).into()))
            })
            .collect();
        self.feed_all(acts.into_iter().chain([Input::Sockets(all)]));
        self.install_socket_refusals();
    }

    fn survey_sockets(&mut self) {
        let (root, device_plugins) = self.authority.kubelet_folders();
        let places = Places::new(
            &root,
            device_plugins,
            self.authority.socket_folders(),
            &self.settings.socket_dirs,
            &self.settings.nri_sockets,
        );
        let coverage =
            self.kernel.as_ref().and_then(|kernel| kernel.coverage.get(&Capability::NriRegistrations));
        let hints = Hints {
            search_nri: !matches!(coverage, Some(Status::Proven(_))),
            ..std::mem::take(&mut self.plugins.hints)
        };
        let plugins = &mut self.plugins;
        let nri_before: Vec<_> =
            plugins.survey.of_kind(SocketKind::Nri).map(|one| one.handle.inode).collect();
        plugins.survey.refresh(places, hints, &plugins.names);
        // Plugins may have connected before the kernel was told of the socket.
        if plugins.survey.of_kind(SocketKind::Nri).any(|one| !nri_before.contains(&one.handle.inode))
            && self.kernel.is_some()
        {
            plugins.search_all();
        }
        let survey = &self.plugins.survey;
        let ids = survey.listeners.live.keys().chain(survey.connections.open.keys());
        self.plugins.holders = ids.filter_map(|id| self.holder(*id, survey.handle(*id)?.pid)).collect();
        self.watch_sockets();
    }

    pub fn watch_sockets(&mut self) {
        let (survey, Some(kernel)) = (&self.plugins.survey, &mut self.kernel) else { return };
        let listened = survey.of_kind(SocketKind::Nri).map(|one| one.path.clone());
        let nri: Vec<PathBuf> = listened
            .chain(survey.listeners.found_nri.iter().chain(&survey.places.nri_sockets).cloned())
            .collect();
        kernel.sockets.watch(survey.listeners.folders.keys().map(|(_, inode)| *inode), &nri);
    }

    /// A file's inode number is reused, so a listener that came after the act is not the one that it hit.
    fn listener_hit(&self, target: &Target, at: Time) -> Option<&Known> {
        let listeners = &self.plugins.survey.listeners;
        listeners.live.values().find(|known| {
            let is_older =
                !known.is_reachable || known.path.metadata().is_ok_and(|file| clock::modified(&file) <= at);
            is_older
                && match target {
                    Target::File(file) => known.file == *file,
                    Target::Inodes(folder, file) => {
                        known.file.1 == *file && listeners.folders.contains_key(&(known.file.0, *folder))
                    }
                }
        })
    }

    fn install_socket_refusals(&mut self) {
        let refusals = self.engine.socket_refusals();
        let Plugins { survey, holders, .. } = &self.plugins;
        let guard = |id: &u64| {
            let (known, (holder, _)) = (survey.listeners.live.get(id)?, holders.get(id)?);
            let own = holder.name.cgroup.as_deref()?;
            let pod = own.rsplit_once('/').filter(|_| holder.name.pod.is_some());
            Some(GuardedSocket {
                path: known.path.clone(),
                file: known.file.1,
                socket: *id,
                owner: self.hierarchy.id_of(pod.map_or(own, |(pod, _)| pod))?,
                spares_host: survey.places.kind_of(&known.path).is_cleared_by_host(),
            })
        };
        let guards: Vec<_> = refusals.guarded.iter().filter_map(guard).collect();
        let bars: Vec<_> = refusals
            .barred
            .iter()
            .filter(|(party, _)| lives(party))
            .map(|(party, kept)| (party.actor.pid, *kept))
            .collect();
        if let Some(kernel) = &mut self.kernel {
            kernel
                .sockets
                .refuse(&guards, &bars, |id| survey.handle(id).is_some_and(|handle| handle.is_open()));
        }
    }

    pub(super) fn end_connections(&mut self, kept: u64, ended: &[u64]) -> Input {
        self.install_socket_refusals();
        let survey = &self.plugins.survey;
        let others = ended.iter().filter_map(|id| survey.handle(*id));
        Input::ConnectionsEnded(
            survey.handle(kept).map_or_else(Vec::new, |kept| crate::repair::end_duplicates(kept, others)),
        )
    }
}
