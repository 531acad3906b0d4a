//! Pods that look after the node's GPUs, and so open them with no allocation.
//!
//! A name proves nothing, nor does a privilege. An observer is a node agent by its spec, mounts some of the host's
//! plumbing, and has no GPU of its own. It may open GPUs, and nothing else.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Devices;
use crate::known::Known;
use crate::model::{HostPath, NodeAgent};
use crate::workloads::Tracked;

/// How long after a container's creation a watch that works has surely brought its pod.
const WATCH_LAG: Duration = Duration::from_secs(30);

/// The mount that makes a pod one, and the kind of agent that it is. Without its spec, the kind may be unknown.
#[derive(Clone, Copy)]
pub struct Observer<'a> {
    pub plumbing: &'a HostPath,
    kind: Option<NodeAgent>,
}

impl Observer<'_> {
    /// Whether its opens are reported, for want of its spec. They are never refused.
    pub fn is_in_question(self, known: &Known, tracked: &Tracked) -> bool {
        let awaits_spec = known.setup.follows_pods && known.now < tracked.workload.created_at + WATCH_LAG;
        self.kind.is_none() && !awaits_spec
    }

    fn describe(self) -> String {
        let kind = match self.kind {
            Some(NodeAgent::DaemonSet) => "a DaemonSet that",
            Some(NodeAgent::StaticPod) => "a static pod that",
            Some(NodeAgent::Pinned) => "a pod pinned here that",
            None => "reported, since its spec is unknown; it",
        };
        format!("any GPU: {kind} mounts {}", self.plumbing)
    }
}

impl Devices {
    pub(super) fn observer<'a>(&self, known: &'a Known, tracked: &'a Tracked) -> Option<Observer<'a>> {
        let group = &tracked.holder().group;
        let by_spec = known.setup.pods.get(group);
        let nature = by_spec.unwrap_or(&tracked.workload.nature);
        let observer = Observer { plumbing: nature.plumbing.as_ref()?, kind: nature.agent };
        let may_be_one = known.settings.observers
            && (observer.kind.is_some() || by_spec.is_none())
            && !self.grants.get(group).is_some_and(|grants| grants.has_gpu);
        may_be_one.then_some(observer)
    }

    pub fn let_through(&self, known: &Known) -> BTreeMap<String, String> {
        let has_gpus = self.managed.values().any(|device| device.is_gpu);
        let reason = |tracked: &Tracked| {
            let group = &tracked.holder().group;
            let borrows = |resource| format!("others' devices, which come with its {resource}");
            let mut lending = self.allocations_of(known, group).filter(|one| {
                let is_managed = |number| self.managed.contains_key(&number);
                one.nodes.iter().any(|node| node.borrowed && node.number.is_some_and(is_managed))
            });
            let why = match self.exempt.contains(group) {
                true => "any device: a plugin, or declared infrastructure".to_owned(),
                false => (self.observer(known, tracked).filter(|_| has_gpus).map(Observer::describe))
                    .or_else(|| lending.next().map(|one| borrows(&one.resource)))?,
            };
            let pod = tracked.name().pod_name().map(|(namespace, pod)| format!("{namespace}/{pod}"));
            Some((pod.unwrap_or_else(|| tracked.name().name.clone()), why))
        };
        let running =
            known.workloads.iter().filter(|tracked| tracked.is_judged() && !self.managed.is_empty());
        running.filter_map(reason).collect()
    }
}
