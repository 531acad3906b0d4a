//! Koordinator: its scheduler's annotations on this node's pods, laid over the kubelet's ledger.

mod claims;
mod devices;
mod pod;

use std::collections::BTreeMap;
use std::time::Duration;

use allocguard_core::model::{
    ApiLedger, DeviceLedger, Doubt, GroupId, Ledger, Overlay, Part, Precedence, Terms, Time, Workload,
};
use anyhow::{Context, Result};
use async_trait::async_trait;

use self::devices::Devices;
use self::pod::is_koordlet;
pub use self::pod::{Allocation, is_read};
use super::devices::Resolver;
use super::kind::Standing;
use super::{Authority, Kind, News, Pace, Reading, Recognition, Surroundings};
use crate::clients::kubernetes::{Api, Pod, Snapshot};
use crate::host::clock;
use crate::host::watch::Watch;
use crate::settings;

const BASE: &str = "kubelet";

pub const KIND: Kind = Kind {
    name: "koordinator",
    title: "Koordinator",
    start: |surroundings| Ok(Box::new(Koordinator::new(surroundings)?)),
    runs_here: |surroundings| api_to_search(surroundings).is_some_and(|api| is_in_use(&api.snapshot())),
    is_hinted: |settings| settings.koordinator == Some(true),
    // This shows it even while the API is down.
    is_shown_by: |surroundings, Workload { name, .. }| {
        let pod = name.namespace.as_ref().zip(name.pod.as_ref());
        pod.is_some_and(|(namespace, pod)| is_koordlet(namespace, pod))
            && api_to_search(surroundings).is_some()
    },
    base: Some(BASE),
    terms: Terms { entries_are_for_life: true, is_open_to_nri: true, ..Terms::NONE },
    unchecked,
    ..Kind::USUAL
};

/// koordlet polls the kubelet for pods, then works out the pools, and then writes them.
const GRACE: Duration = Duration::from_secs(30);
/// Long enough for a watch to be set up again.
const PATIENCE: Duration = Duration::from_secs(5);

/// Once it is found it stays followed: an empty node is no sign that it has gone.
struct Koordinator {
    node: String,
    api: Api,
    precedence: Option<Precedence>,
    /// When the newest pod with CPUs had come, at the first read. Shared pods may still have been on its CPUs.
    known_since: Option<Time>,
    devices: Devices,
}

fn api_to_search(surroundings: &Surroundings) -> Option<&Api> {
    surroundings.kubernetes().filter(|_| surroundings.settings.koordinator != Some(false)).map(|(_, api)| api)
}

fn live_pods(snapshot: &Snapshot) -> impl Iterator<Item = (&Pod, Allocation)> {
    snapshot.pods.values().filter(|pod| !pod.has_ended()).map(|pod| (pod, Allocation::of(pod)))
}

/// A pod's labels and annotations are no sign: anyone can set them, on any node.
fn is_in_use(snapshot: &Snapshot) -> bool {
    let is_koordlets = |Pod { metadata, .. }: &Pod| {
        let is_daemon = metadata.owner_references.iter().any(|owner| owner.kind == "DaemonSet");
        is_koordlet(&metadata.namespace, &metadata.name) || (is_daemon && metadata.name.contains("koordlet"))
    };
    snapshot.topology.as_ref().is_some_and(|topology| topology.annotations.contains_key(claims::POOLS))
        || snapshot.pods.values().filter(|pod| !pod.has_ended()).any(is_koordlets)
}

/// By the UID of each reservation pod that has been taken, that of the pod which has taken it.
fn reservations(pods: &[(&Pod, Allocation)]) -> BTreeMap<GroupId, GroupId> {
    let is_reservation = |uid: &&String| pods.iter().any(|(_, one)| one.is_reservation && one.uid == **uid);
    let link = |taker: &Allocation| {
        Some((taker.taken_from.as_ref().filter(is_reservation)?.as_str().into(), taker.uid.as_str().into()))
    };
    pods.iter().filter_map(|(_, one)| link(one)).collect()
}

fn unchecked(surroundings: &Surroundings, standing: Standing) -> Option<String> {
    let snapshot = api_to_search(surroundings)?.snapshot();
    if standing.has_workloads && snapshot.read_at.is_some() && snapshot.pods.is_empty() {
        let node = surroundings.settings.node_name();
        return Some(format!(
            "Koordinator's allocations, since the Kubernetes API has no pods on a node named {node}; see --node-name"
        ));
    }
    let problem =
        snapshot.problem.as_ref().filter(|_| !standing.is_followed && snapshot.read_at.is_none())?;
    Some(format!("whether Koordinator is in use, since the Kubernetes API cannot be read: {problem}"))
}

fn arrival(pod: &Pod) -> Time {
    let date = pod.status.start_time.as_ref().or(pod.metadata.creation_timestamp.as_ref());
    date.and_then(|date| humantime::parse_rfc3339(date).ok()).map_or_else(clock::now, clock::from_date)
}

fn doubt(about: &str, cause: &str) -> Doubt {
    Doubt { patience: PATIENCE, ..Doubt::new(format!("Koordinator's record {about}"), cause) }
}

impl Koordinator {
    fn new(surroundings: &Surroundings) -> Result<Self> {
        let (server, api) = surroundings
            .kubernetes()
            .context("Koordinator is read from the Kubernetes API; give --kubeconfig, or run in a pod")?;
        let precedence = surroundings.settings.authority.map(|first| match first {
            settings::Authority::Kubelet => Precedence::Base,
            settings::Authority::Koordinator => Precedence::Overlay,
        });
        api.treat_as_ledger();
        let devices = Devices::new(Resolver::new(surroundings.settings.cdi_dirs()));
        Ok(Self { node: server.node.to_string(), api: api.clone(), precedence, known_since: None, devices })
    }
}

#[async_trait(?Send)]
impl Authority for Koordinator {
    fn describe(&self) -> Result<String> {
        Ok(format!("Koordinator, with {} pods on node {}", self.api.snapshot().pods.len(), self.node))
    }

    fn read(&mut self, _watch: &mut Watch, _pace: Pace) -> Reading {
        self.api.mark_seen();
        let snapshot = self.api.snapshot();
        let pods: Vec<_> = live_pods(&snapshot).collect();
        let uid = |(_, allocation): &(&Pod, Allocation)| allocation.uid.as_str().into();
        let unreadable = |problem: fn(&Allocation) -> &Option<String>| {
            let of_pod = |pod @ (_, one): &(&Pod, Allocation)| {
                Some((
                    uid(pod),
                    doubt(&format!("of pod {}/{}", one.namespace, one.name), problem(one).as_ref()?),
                ))
            };
            pods.iter().filter_map(of_pod).collect()
        };
        let api = ApiLedger {
            groups: pods.iter().map(uid).collect(),
            agents: pods.iter().filter(|(_, one)| one.is_koordlet()).map(uid).collect(),
            reservations: reservations(&pods),
            unreadable_cpus: unreadable(|one| &one.cpu_problem),
            unreadable_devices: unreadable(|one| &one.device_problem),
            ..ApiLedger::default()
        };
        if snapshot.read_at.is_some() && self.known_since.is_none() {
            let pinned = pods.iter().filter(|(_, one)| one.cpus.is_some());
            self.known_since = Some(pinned.map(|(pod, _)| arrival(pod)).max().unwrap_or_default());
        }
        let overlay = Overlay {
            base: Kind::id_of(BASE),
            claims: claims::of(&pods, snapshot.topology.as_ref().map(|topology| &topology.annotations)),
            precedence: self.precedence,
            known_since: self.known_since.unwrap_or_default(),
            ..Overlay::default()
        };
        let allocations = self.devices.allocations(&pods, &api.reservations);
        let problem =
            snapshot.problem.as_deref().or(snapshot.read_at.is_none().then_some("it has not answered yet"));
        let doubt = problem.map(|cause| doubt("in the Kubernetes API", cause));
        let ledger = Ledger {
            cpus: Part { value: None, doubt: doubt.clone() },
            devices: Part { value: Some(DeviceLedger { allocations, ..DeviceLedger::default() }), doubt },
            grace: GRACE,
            api: Some(api),
            overlay: Some(overlay),
            ..Ledger::default()
        };
        let api_read_at = snapshot.read_at;
        Reading {
            ledger,
            setup: None,
            vouched: true,
            changed_at: api_read_at.unwrap_or_default(),
            api_read_at,
        }
    }

    /// Its pods are the kubelet's workloads.
    fn recognise(&mut self, _cgroup_path: &str, _may_ask: bool) -> Recognition {
        Recognition::NotAWorkload
    }

    fn is_asking(&mut self) -> bool {
        !self.api.has_been_tried()
    }

    async fn news(&mut self) -> News {
        self.api.changed().await;
        News::Change
    }

    fn read_afresh(&self) {
        self.api.read_afresh();
    }
}
