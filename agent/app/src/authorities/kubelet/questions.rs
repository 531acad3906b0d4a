//! Asking the kubelet's PodResources API, whose rate limit other clients can use up.

use std::time::Duration;

use allocguard_core::model::{CpuSet, Time};

use super::Kubelet;
use crate::clients::pod_resources::{self, Allocatable, Pod};
use crate::text;

/// Being turned down for less than this is ordinary, and is not reported.
const BRIEF_LIMIT: Duration = Duration::from_secs(10);

/// How the rate limit has met the questions of the current reading.
#[derive(Default)]
pub struct RateLimit {
    /// The pods were not listed. The kubelet is up all the same, and its last word stands.
    pub hid_pods: bool,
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

impl Kubelet {
    pub(super) async fn ask(&mut self) -> Option<Vec<Pod>> {
        (self.rate_limit.hid_pods, self.rate_limit.hid_allocatable) = (false, false);
        let socket = Some(self.socket()).filter(|socket| socket.exists())?;
        let answer = pod_resources::list(&socket).await;
        self.rate_limit.hid_pods = answer.as_ref().is_err_and(pod_resources::is_rate_limit);
        let failure = answer.as_ref().err().filter(|_| !self.rate_limit.hid_pods);
        if let (Some(error), false) = (failure, std::mem::replace(&mut self.is_silent, failure.is_some())) {
            tracing::warn!("{}", text::inert(&format!("{error:#}")));
        }
        let pods = answer.ok()?;
        if self.allocatable.as_ref().is_none_or(|cpus| cpus.is_empty() && self.config.static_cpu_policy) {
            self.allocatable =
                self.ask_allocatable().await.and_then(|all| CpuSet::from_members(all.cpu_ids).ok());
        }
        // The API answers early. It has CPUs to offer only once the CPU manager has started, and saved.
        self.cpu_file.expected |= self.allocatable.as_ref().is_some_and(|cpus| !cpus.is_empty());
        Some(pods)
    }

    /// `None` if the kubelet does not say.
    pub(super) async fn ask_allocatable(&mut self) -> Option<Allocatable> {
        if self.rate_limit.was_met() {
            return None;
        }
        let answer = pod_resources::allocatable(&self.socket()).await;
        self.rate_limit.hid_allocatable = answer.as_ref().is_err_and(pod_resources::is_rate_limit);
        answer.ok()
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
