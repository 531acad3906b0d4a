//! Koordinator as an authority beside the kubelet: its scheduler's annotations on this node's pods.

mod cpus;
mod devices;
mod pod;

use std::time::Duration;

use allocguard_core::model::{ApiLedger, Doubt, Ledger, Time};
use anyhow::{Result, ensure};

pub use self::pod::{Allocation, is_koordlet, is_read};
use super::devices::Resolver;
use crate::clients::kubernetes::{Pod, Snapshot};
use crate::host::{clock, cpusets};
use crate::settings::{Authority, Settings};

const KOORDINATOR: &str = "Koordinator";
const KUBELET: &str = "the kubelet";
/// koordlet polls the kubelet for pods, then works out the pools, and then writes them.
const GRACE: Duration = Duration::from_secs(30);
/// Long enough for a watch to be set up again.
const PATIENCE: Duration = Duration::from_secs(5);

pub struct Koordinator {
    node: String,
    /// Once it is, it stays so: an empty node is no sign that it has gone.
    pub is_in_use: bool,
    winner: Option<Authority>,
    /// When the newest pod with CPUs had come, at the first read. Shared pods may still have been on its CPUs.
    first_read_gap: Option<Time>,
    resolver: Resolver,
}

/// The class label is no sign: anyone can set it, on any node.
fn shows_koordinator(allocation: &Allocation) -> bool {
    allocation.cpus.is_some()
        || !allocation.devices.is_empty()
        || allocation.cpu_problem.is_some()
        || allocation.is_koordlet()
}

fn arrival(pod: &Pod) -> Time {
    let date = pod.status.start_time.as_ref().or(pod.metadata.creation_timestamp.as_ref());
    date.and_then(|date| humantime::parse_rfc3339(date).ok()).map_or_else(clock::now, clock::from_date)
}

impl Koordinator {
    pub fn new(settings: &Settings, node: Option<&str>) -> Result<Option<Self>> {
        let is_in_use = settings.koordinator == Some(true);
        ensure!(
            node.is_some() || !is_in_use,
            "Koordinator is read from the Kubernetes API; give --kubeconfig, or run in a pod"
        );
        Ok(node.filter(|_| settings.koordinator != Some(false)).map(|node| Self {
            node: node.to_owned(),
            is_in_use,
            winner: settings.authority,
            first_read_gap: None,
            resolver: Resolver::new(settings.cdi_dirs()),
        }))
    }

    pub fn describe(&self, snapshot: &Snapshot) -> Option<String> {
        self.is_in_use
            .then(|| format!("Koordinator, with {} pods on node {}", snapshot.pods.len(), self.node))
    }

    pub fn unchecked(&self, snapshot: &Snapshot, pods_run: bool) -> Option<String> {
        if pods_run && snapshot.read_at.is_some() && snapshot.pods.is_empty() {
            let node = &self.node;
            return Some(format!(
                "Koordinator's allocations, since the Kubernetes API has no pods on a node named {node}; see --node-name"
            ));
        }
        let problem = snapshot.problem.as_ref().filter(|_| !self.is_in_use && snapshot.read_at.is_none())?;
        Some(format!("whether Koordinator is in use, since the Kubernetes API cannot be read: {problem}"))
    }

    /// Turns the kubelet's ledger into the joint one. Returns when the last full read of the API began.
    pub fn add_to(&mut self, ledger: &mut Ledger, snapshot: &Snapshot) -> Option<Time> {
        let live = snapshot.pods.values().filter(|pod| !pod.has_ended());
        let no_topology = Default::default();
        let topology = &snapshot.topology.as_ref().unwrap_or(&no_topology).annotations;
        let pods: Vec<_> = live.map(|pod| (pod, Allocation::of(pod))).collect();
        self.is_in_use |=
            topology.contains_key(cpus::POOLS) || pods.iter().any(|(_, one)| shows_koordinator(one));
        if !self.is_in_use {
            return None;
        }
        let kubelet = ledger.cpus.value.take();
        let uid = |(_, allocation): &(&Pod, Allocation)| allocation.uid.as_str().into();
        ledger.api = Some(ApiLedger {
            groups: pods.iter().map(uid).collect(),
            agents: pods.iter().filter(|(_, one)| one.is_koordlet()).map(uid).collect(),
            disputes: kubelet.as_ref().map(|kubelet| cpus::disputes(&pods, kubelet)).unwrap_or_default(),
            winner: self
                .winner
                .map(|winner| if winner == Authority::Kubelet { KUBELET } else { KOORDINATOR }.to_owned()),
            client: None,
        });
        ledger.grace = ledger.grace.max(GRACE);

        let doubt = |problem: fn(&Allocation) -> &Option<String>| {
            let cause = snapshot
                .problem
                .as_ref()
                .or_else(|| pods.iter().find_map(|(_, one)| problem(one).as_ref()))?;
            Some(Doubt {
                patience: PATIENCE,
                ..Doubt::new("Koordinator's record in the Kubernetes API", cause)
            })
        };
        ledger.cpus.doubt = ledger.cpus.doubt.take().or_else(|| doubt(|one| &one.cpu_problem));
        ledger.devices.doubt = ledger.devices.doubt.take().or_else(|| doubt(|one| &one.device_problem));
        let read_at = snapshot.read_at?;
        let newest = || pods.iter().filter(|(_, one)| one.cpus.is_some()).map(|(pod, _)| arrival(pod)).max();
        let gap_ended = *self.first_read_gap.get_or_insert_with(|| newest().unwrap_or_default());
        ledger.cpus.value = match kubelet {
            // A pod whose entry cannot be read has not lost it.
            _ if ledger.cpus.doubt.is_some() => None,
            Some(kubelet) if self.winner == Some(Authority::Kubelet) => Some(kubelet),
            _ => cpusets::online_cpus().map(|online| {
                let mut joint = cpus::ledger(&pods, topology, &online, kubelet.as_ref());
                (joint.gaps, joint.gap_ended) = (joint.gaps + 1, joint.gap_ended.max(gap_ended));
                joint
            }),
        };
        self.resolver.begin_pass();
        let allocations: Vec<_> =
            pods.iter().flat_map(|(pod, one)| devices::allocations(pod, one, &mut self.resolver)).collect();
        ledger.devices.value.get_or_insert_default().allocations.extend(allocations);
        Some(read_at)
    }
}
