//! Asking the kubelet's PodResources API, whose rate limit other clients can use up.

use std::path::PathBuf;
use std::time::Duration;

use allocguard_core::model::{CpuSet, Reconciler, Time};
use anyhow::Result;

use super::Kubelet;
use crate::authorities::Authority;
use crate::clients::Asked;
use crate::clients::pod_resources::{self, Allocatable, Pod};
use crate::host::clock;
use crate::text;

/// Being turned down for less than this is ordinary, and is not reported.
const BRIEF_LIMIT: Duration = Duration::from_secs(10);

/// How the rate limit has met the questions of the current reading.
#[derive(Default)]
pub struct RateLimit {
    hid_pods: bool,
    hid_allocatable: bool,
    /// Since when each reading has met it.
    since: Option<Time>,
}

impl RateLimit {
    pub fn was_met(&self) -> bool {
        self.hid_pods || self.hid_allocatable
    }

    /// Ends a reading. Returns what goes unchecked, once that has lasted.
    pub fn conclude(&mut self, now: Time) -> Option<(String, String)> {
        self.since = self.since.or(Some(now)).filter(|_| self.was_met());
        let why = "what the kubelet has in memory, since other clients use up the rate limit of its PodResources API";
        (self.since? + BRIEF_LIMIT <= now).then(|| ("pod-resources".to_owned(), why.to_owned()))
    }
}

/// What came back from one question.
pub struct Replies {
    pub pods: Result<Vec<Pod>>,
    /// `None` if it was not asked for. With it goes the time of that question.
    pub allocatable: Option<(Time, Result<Allocatable>)>,
}

/// What the kubelet has said for one reading.
#[derive(Default)]
pub struct Heard {
    pub pods: Option<Vec<Pod>>,
    /// The kubelet is not known to be down, though it may not have listed its pods.
    pub is_up: bool,
    /// Its answer is still to come.
    pub is_awaited: bool,
    pub allocatable: Option<(Time, Allocatable)>,
}

pub fn put(socket: PathBuf, wants_allocatable: bool) -> Asked<Replies> {
    Asked::new(async move {
        let pods = pod_resources::list(&socket).await;
        let allocatable = match wants_allocatable && pods.is_ok() {
            true => Some((clock::now(), pod_resources::allocatable(&socket).await)),
            false => None,
        };
        Replies { pods, allocatable }
    })
}

impl Kubelet {
    /// The devices' health and the NUMA nodes' amounts are asked for only where they are of use.
    fn needs_health(&self) -> bool {
        self.files.devices.value.as_ref().is_some_and(|state| !state.entries.is_empty()) || self.needs_zones()
    }

    fn lacks_allocatable_cpus(&self) -> bool {
        self.allocatable.as_ref().is_none_or(|cpus| cpus.is_empty() && self.config.static_cpu_policy)
    }

    pub(super) fn put_question(&mut self) {
        let socket = Some(self.socket()).filter(|socket| socket.exists());
        if socket.is_some() {
            self.runtime.probe(self.runtime_socket());
        }
        let wants_allocatable = self.needs_health() || self.lacks_allocatable_cpus();
        self.question = socket.map(|socket| put(socket, wants_allocatable)).unwrap_or_default();
    }

    /// Takes in the replies to the last question, if they have come.
    pub(super) fn hear(&mut self) -> Heard {
        if self.is_asking() {
            return Heard {
                is_up: self.reconciler != Some(Reconciler::Down),
                is_awaited: true,
                ..Heard::default()
            };
        }
        (self.rate_limit.hid_pods, self.rate_limit.hid_allocatable) = (false, false);
        let Some(Replies { pods, allocatable }) = self.question.take() else { return Heard::default() };
        self.rate_limit.hid_pods = pods.as_ref().is_err_and(pod_resources::is_rate_limit);
        self.rate_limit.hid_allocatable = allocatable
            .as_ref()
            .is_some_and(|(_, reply)| reply.as_ref().is_err_and(pod_resources::is_rate_limit));
        let failure = pods.as_ref().err().filter(|_| !self.rate_limit.hid_pods);
        if let (Some(error), false) = (failure, std::mem::replace(&mut self.is_silent, failure.is_some())) {
            tracing::warn!("{}", text::inert(&format!("{error:#}")));
        }
        let allocatable = allocatable.and_then(|(at, reply)| Some((at, reply.ok()?)));
        if let Some((_, all)) = allocatable.as_ref().filter(|_| self.lacks_allocatable_cpus()) {
            self.allocatable = CpuSet::from_members(all.cpu_ids.iter().copied()).ok();
        }
        let allocatable = allocatable.filter(|_| self.needs_health());
        Heard { is_up: !self.is_silent, pods: pods.ok(), is_awaited: false, allocatable }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_lasting_limit_is_reported() {
        let mut limit = RateLimit::default();
        let reported = [(true, 1), (false, 5), (true, 12), (true, 22), (false, 23)].map(|(is_met, now)| {
            limit.hid_pods = is_met;
            limit.conclude(Time::from_secs(now)).is_some()
        });
        assert_eq!(reported, [false, false, false, true, false]);
    }
}
