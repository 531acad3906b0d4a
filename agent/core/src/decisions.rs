//! Where the subjects put what they decide.

use std::collections::BTreeSet;

use crate::findings::Findings;
use crate::messages::Effect;
use crate::model::{CgroupId, Event, Time};
use crate::safety::Safety;
use crate::settings::Settings;
use crate::workloads::Tracked;

pub struct Decisions {
    pub findings: Findings,
    /// A subject asks this before each action.
    pub safety: Safety,
    pub worklist: Worklist,
    pub effects: Vec<Effect>,
}

impl Decisions {
    pub fn new(settings: &Settings) -> Self {
        Self {
            findings: Findings::new(settings.id_prefix.clone()),
            safety: Safety::new(settings.modes.clone()),
            worklist: Worklist { has_node: true, ..Worklist::default() },
            effects: Vec::new(),
        }
    }

    pub fn record(&mut self, event: Event) {
        self.effects.push(Effect::Event(event.into()));
    }
}

/// What is to be judged at the next tick, or at a later one.
#[derive(Default)]
pub struct Worklist {
    workloads: BTreeSet<CgroupId>,
    /// The workloads that are judged whenever the node is. The others are at rest until something of their own changes.
    restless: BTreeSet<CgroupId>,
    /// The rules about the node as a whole.
    has_node: bool,
    /// A timer without a cgroup is for the node.
    timers: BTreeSet<(Time, Option<CgroupId>)>,
}

impl Worklist {
    pub fn add(&mut self, cgroup: CgroupId) {
        self.workloads.insert(cgroup);
    }

    pub fn add_each<'a>(&mut self, workloads: impl IntoIterator<Item = &'a Tracked>) {
        self.workloads.extend(workloads.into_iter().map(|tracked| tracked.cgroup));
    }

    pub fn add_at(&mut self, at: Time, cgroup: CgroupId) {
        self.timers.insert((at, Some(cgroup)));
    }

    pub fn add_node(&mut self) {
        self.has_node = true;
    }

    pub fn add_node_if(&mut self, is_needed: bool) {
        self.has_node |= is_needed;
    }

    pub fn add_node_at(&mut self, at: Time) {
        self.timers.insert((at, None));
    }

    pub fn has_node(&self) -> bool {
        self.has_node
    }

    pub fn next_due(&self) -> Option<Time> {
        let is_due = self.has_node || !self.workloads.is_empty();
        if is_due { Some(Time::ZERO) } else { self.timers.first().map(|(at, _)| *at) }
    }

    /// Takes in the timers that have run out, and returns whether the node is to be judged.
    pub fn take_node(&mut self, now: Time) -> bool {
        while let Some((_, cgroup)) = self.timers.first().copied().filter(|(at, _)| *at <= now) {
            self.timers.pop_first();
            self.workloads.extend(cgroup);
            self.has_node |= cgroup.is_none();
        }
        std::mem::take(&mut self.has_node)
    }

    /// The workloads that are not at rest.
    pub fn awake(&self) -> impl Iterator<Item = CgroupId> {
        self.workloads.union(&self.restless).copied()
    }

    pub fn take_workloads(&mut self, with_node: bool) -> BTreeSet<CgroupId> {
        if with_node {
            self.workloads.append(&mut self.restless);
        }
        std::mem::take(&mut self.workloads)
    }

    pub fn set_resting(&mut self, cgroup: CgroupId, is_resting: bool) {
        if is_resting {
            self.restless.remove(&cgroup);
        } else {
            self.restless.insert(cgroup);
        }
    }
}
