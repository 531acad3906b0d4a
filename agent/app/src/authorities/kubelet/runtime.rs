//! Asking the container runtime. Each question has a task of its own, so a runtime that hangs holds nothing up.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use allocguard_core::model::Workload;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

use super::naming::{ContainerCgroup, Unnamed};
use crate::authorities::News;
use crate::clients::{Asked, cri};

/// A start may find hundreds of containers without a bundle.
const NAMES_AT_ONCE: usize = 4;

pub struct Runtime {
    probe: Asked<bool>,
    /// `None` until the first probe is answered.
    is_up: Option<bool>,
    naming: JoinSet<(String, Result<Workload, Unnamed>)>,
    turns: Arc<Semaphore>,
    /// By container id: the answers that have not been taken, and `None` for each that is still to come.
    names: BTreeMap<String, Option<Result<Workload, Unnamed>>>,
}

impl Default for Runtime {
    fn default() -> Self {
        let (probe, is_up, naming, names) = Default::default();
        Self { probe, is_up, naming, turns: Semaphore::new(NAMES_AT_ONCE).into(), names }
    }
}

impl Runtime {
    /// Asks whether it is up, unless that question is under way. One without a socket is taken to be.
    pub fn probe(&mut self, socket: Option<PathBuf>) {
        self.is_up();
        match socket {
            Some(_) if self.probe.is_pending() => {}
            Some(socket) => self.probe = Asked::new(async move { cri::is_up(&socket).await }),
            None => self.is_up = Some(true),
        }
    }

    /// Whether the runtime was up at its last answer.
    pub fn is_up(&mut self) -> bool {
        self.is_up = self.probe.take().or(self.is_up);
        self.is_up != Some(false)
    }

    /// Whether it was down when [`Self::is_up`] was last asked.
    pub fn is_down(&self) -> bool {
        self.is_up == Some(false)
    }

    pub fn awaits_first_answer(&mut self) -> bool {
        self.is_up();
        self.is_up.is_none() && self.probe.is_pending()
    }

    /// Returns the runtime's answer about this container if one has come, and asks for one otherwise.
    pub fn name(
        &mut self,
        cgroup: &ContainerCgroup,
        socket: &Path,
        plugin_dirs: &[PathBuf],
    ) -> Result<Workload, Unnamed> {
        match self.names.get(cgroup.id) {
            Some(Some(_)) => {
                return self.names.remove(cgroup.id).flatten().unwrap_or(Err(Unnamed::Unanswered));
            }
            Some(None) => return Err(Unnamed::Unanswered),
            None => self.names.insert(cgroup.id.to_owned(), None),
        };
        let (id, path, turns) = (cgroup.id.to_owned(), cgroup.path.to_owned(), self.turns.clone());
        let (socket, plugin_dirs) = (socket.to_owned(), plugin_dirs.to_vec());
        self.naming.spawn(async move {
            let _turn = turns.acquire().await;
            match ContainerCgroup::parse(&path) {
                Some(cgroup) => (id, cgroup.ask_runtime(&socket, &plugin_dirs).await),
                None => (id, Err(Unnamed::Unanswered)),
            }
        });
        Err(Unnamed::Unanswered)
    }

    pub fn is_naming(&self) -> bool {
        !self.naming.is_empty()
    }

    pub fn forget(&mut self, container_id: &str) {
        self.names.remove(container_id);
    }

    pub async fn news(&mut self) -> News {
        tokio::select! {
            () = self.probe.arrival() => {
                let was_up = self.is_up;
                if Some(self.is_up()) == was_up || was_up.is_none() { News::Answer } else { News::Change }
            }
            Some(Ok((id, answer))) = self.naming.join_next() => match (answer, self.names.remove(&id)) {
                // That is asked again at the next look, and not at once.
                (Err(Unnamed::Unanswered), _) | (_, None) => News::Answer,
                (answer, Some(_)) => {
                    self.names.insert(id, Some(answer));
                    News::Names
                }
            },
        }
    }
}
