//! Whether each allocation's device plugin has registered with the current kubelet, and since when it has not.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::time::Duration;

use allocguard_core::model::{Holder, Outage, Time};

use super::checkpoint::{DeviceEntry, DeviceState};
use crate::host::clock;

/// The kubelet forgets a plugin that has not come back within this.
const REGISTRATION_TIME: Duration = Duration::from_secs(300);

/// The ids of each resource's healthy devices.
pub type Healthy = BTreeMap<String, BTreeSet<String>>;

/// The kubelet and its plugins at one moment.
pub struct Moment<'a> {
    pub at: Time,
    /// `None` while there is none.
    pub kubelet_started: Option<Time>,
    /// What the kubelet calls healthy, if it has answered.
    pub healthy: Option<&'a Healthy>,
    pub file: &'a DeviceState,
    pub file_written: Time,
    pub root: &'a Path,
    pub plugin_dir: &'a Path,
}

#[derive(Default)]
pub struct Readiness {
    kubelet_started: Option<Time>,
    /// The kubelet's last answer, and the date of the file then. It stands until the file changes.
    last_answer: Option<(Healthy, Time)>,
    /// By holder and resource: the latest outage, and when the entry was last seen not ready.
    outages: BTreeMap<(Holder, String), (Option<Outage>, Time)>,
    /// By resource, when an agent first saw it ready under the current kubelet. It is kept across agents.
    pub first_ready: BTreeMap<String, Time>,
}

impl Moment<'_> {
    /// Each list that a plugin sends is saved, so an older file means that no plugin has sent one.
    fn has_heard_from_a_plugin(&self) -> bool {
        self.kubelet_started.is_some_and(|started| started < self.file_written)
    }

    fn is_ready(&self, entry: &DeviceEntry) -> bool {
        match self.healthy {
            Some(healthy) => healthy.get(&entry.resource).is_some_and(|ids| entry.device_ids.is_subset(ids)),
            None => {
                let saved =
                    self.file.registered.get(&entry.resource).filter(|_| self.has_heard_from_a_plugin());
                saved.is_some_and(|ids| entry.device_ids.iter().all(|id| ids.contains(id)))
            }
        }
    }

    /// Whether this kubelet found the pod on disk. One that it admitted itself had its plugin.
    fn is_replayed(&self, entry: &DeviceEntry, started: Time) -> bool {
        let folder = fs::metadata(self.root.join("pods").join(&entry.pod_uid));
        folder.and_then(|folder| folder.created()).is_ok_and(|created| clock::from_date(created) < started)
    }

    /// A plugin listens before it registers. Its socket's name is its own choice, and only a hint.
    fn listening_since(&self, resource: &str) -> Option<Time> {
        let folders = [self.plugin_dir.to_owned(), self.root.join("plugins_registry")];
        let entries = folders.iter().flat_map(fs::read_dir).flatten().flatten();
        let sockets: Vec<_> = entries
            .filter(|entry| {
                entry.file_name() != "kubelet.sock" && entry.file_type().is_ok_and(|kind| kind.is_socket())
            })
            .filter_map(|entry| {
                Some((entry.file_name().into_string().ok()?, clock::modified(&entry.metadata().ok()?)))
            })
            .filter(|(_, made)| !made.is_zero())
            .collect();
        let hint = resource.rsplit('/').next().unwrap_or(resource);
        let named = sockets.iter().filter(|(name, _)| name.contains(hint)).map(|(_, made)| *made).min();
        named.or_else(|| sockets.iter().map(|(_, made)| *made).min())
    }
}

impl Readiness {
    /// Returns the latest outage of each of the file's entries.
    pub fn follow(&mut self, moment: &Moment) -> Vec<Option<Outage>> {
        // A start that is taken from a file's date jitters.
        let last_start = std::mem::replace(&mut self.kubelet_started, moment.kubelet_started);
        let is_new_kubelet =
            last_start.zip(moment.kubelet_started).is_none_or(|(last, now)| last.abs_diff(now).as_secs() > 0);
        self.first_ready.retain(|_, at| moment.kubelet_started.is_some_and(|started| started <= *at));
        let last_answer = match moment.healthy {
            Some(healthy) => Some((healthy.clone(), moment.file_written)),
            None => self
                .last_answer
                .take()
                .filter(|(_, written)| *written == moment.file_written && !is_new_kubelet),
        };
        let moment = &Moment { healthy: last_answer.as_ref().map(|(healthy, _)| healthy), ..*moment };
        self.last_answer.clone_from(&last_answer);
        let before = std::mem::take(&mut self.outages);
        let follow_one = |entry: &DeviceEntry| {
            let key = (Holder::new(&entry.pod_uid, &entry.container), entry.resource.clone());
            let (last, last_unready) = before.get(&key).copied().unwrap_or_default();
            let is_ready = moment.is_ready(entry);
            let outage = match (last.filter(|outage| outage.until.is_none()), is_ready) {
                (Some(ongoing), true) => Some(Outage { until: Some(last_unready), ..ongoing }),
                (Some(ongoing), false) => Some(ongoing),
                (None, _) if is_new_kubelet || !before.contains_key(&key) => {
                    self.reconstruct(moment, entry, is_ready).or(last)
                }
                (None, true) => last,
                (None, false) => Some(Outage { from: moment.at, until: None, inferred: false }),
            };
            if is_ready {
                self.first_ready.entry(entry.resource.clone()).or_insert(moment.at);
            }
            self.outages.insert(key, (outage, if is_ready { last_unready } else { moment.at }));
            outage
        };
        moment.file.entries.iter().map(follow_one).collect()
    }

    /// What the time since the kubelet's start must have been like, for an entry that nobody watched.
    fn reconstruct(&self, moment: &Moment, entry: &DeviceEntry, is_ready: bool) -> Option<Outage> {
        let from_now = (!is_ready).then_some(Outage { from: moment.at, until: None, inferred: false });
        let Some(from) = moment.kubelet_started.filter(|started| !started.is_zero()) else { return from_now };
        if !is_ready && !moment.has_heard_from_a_plugin() {
            return Some(Outage { from, until: None, inferred: false });
        }
        if !moment.is_replayed(entry, from) {
            return from_now;
        }
        let first_ready = self.first_ready.get(&entry.resource).copied();
        if !is_ready {
            let is_listed = moment.file.registered.get(&entry.resource).is_some_and(|ids| !ids.is_empty());
            let never_came = !is_listed && first_ready.is_none() && moment.at < from + REGISTRATION_TIME;
            return if never_came { Some(Outage { from, until: None, inferred: true }) } else { from_now };
        }
        let until = moment.listening_since(&entry.resource)?.min(first_ready.unwrap_or(Time::MAX));
        (until < from + REGISTRATION_TIME).then_some(Outage { from, until: Some(until), inferred: true })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::authorities::kubelet::checkpoint::Checkpoint;

    #[test]
    fn an_unanswered_question_ends_no_outage() {
        let file = r#"{"Data": {"PodDeviceEntries": [{"PodUID": "a", "ContainerName": "c", "ResourceName": "r",
            "DeviceIDs": ["0"], "AllocResp": ""}], "RegisteredDevices": {"r": ["0"]}}, "Checksum": 1}"#;
        let Ok(Checkpoint::Device(file)) = Checkpoint::parse(file) else { panic!() };
        let mut readiness = Readiness::default();
        let mut is_waiting = |healthy: Option<&Healthy>, written| {
            let (root, plugin_dir) = (Path::new("/nowhere"), Path::new("/nowhere"));
            let [started, at, file_written] = [1, 900, written].map(Time::from_secs);
            let kubelet_started = Some(started);
            let moment = Moment { at, kubelet_started, healthy, file: &file, file_written, root, plugin_dir };
            readiness.follow(&moment)[0].is_some_and(|outage| outage.until.is_none())
        };
        assert!(is_waiting(Some(&Healthy::new()), 5));
        assert!(is_waiting(None, 5), "the kubelet does not save when a plugin goes");
        assert!(!is_waiting(None, 6));
    }
}
