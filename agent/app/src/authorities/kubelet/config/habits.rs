//! What a distribution does about the kubelet's checkpoints, beyond what the kubelet's configuration says.

use std::io::ErrorKind;
use std::path::Path;

use allocguard_core::model::{Config, Key};

use super::files::Files;
use super::unit;

const CHECKPOINTS: [(Key, &str); 2] =
    [(Key::CpuPolicy, "cpu_manager_state"), (Key::MemoryPolicy, "memory_manager_state")];
/// OpenShift's. It runs once, before the first kubelet of a boot.
const BOOT_UNIT: &str = "kubelet-cleanup.service";
const PARTITIONING_MARKER: &str = "/etc/kubernetes/openshift-workload-pinning";

#[derive(Debug, Default, PartialEq)]
pub struct Habits {
    pub deleted_at_start: Vec<Key>,
    pub deleted_at_boot: Vec<Key>,
    /// Talos deletes the CPU checkpoint when the policy changes, and only then.
    pub follows_cpu_policy: bool,
    pub is_partitioned: bool,
}

/// The checkpoints that these settings of a unit name, in full or by a pattern such as `*_manager_state`.
fn named_in(name: &str, settings: &[&str], files: &mut Files) -> Vec<Key> {
    let Some(unit) = unit::read(name, files) else { return Vec::new() };
    let is_named = |file: &str| {
        let mut lines = settings.iter().flat_map(|setting| unit.lines(setting));
        lines.any(|line| [file, "*_manager_state", "}_manager_state"].iter().any(|form| line.contains(form)))
    };
    CHECKPOINTS.iter().filter(|(_, file)| is_named(file)).map(|(key, _)| *key).collect()
}

impl Habits {
    /// `files` are the host's.
    pub fn read(kubelet_unit: &str, files: &mut Files) -> Self {
        let system = files.read(Path::new("/etc/os-release")).unwrap_or_default();
        let marker = files.read(Path::new(PARTITIONING_MARKER));
        Self {
            deleted_at_start: named_in(kubelet_unit, &["ExecStartPre", "ExecStopPost"], files),
            deleted_at_boot: named_in(BOOT_UNIT, &["ExecStartPre", "ExecStart"], files),
            follows_cpu_policy: system.lines().any(|line| line.replace('"', "") == "ID=talos"),
            is_partitioned: !marker
                .is_err_and(|error| matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)),
        }
    }

    /// `config` has its checkpoints. `awaits_cleanup` tells whether one is left from an earlier boot, with no kubelet since.
    pub fn apply(&self, config: &mut Config, awaits_cleanup: impl Fn(Key) -> bool) {
        let policies = config.on_disk.get(&Key::CpuPolicy).zip(config.cpu_checkpoint.as_ref());
        let follows =
            self.follows_cpu_policy && policies.is_some_and(|(new, saved)| new.value != saved.policy);
        let at_this_boot = self.deleted_at_boot.iter().copied().filter(|key| awaits_cleanup(*key));
        config.discarded = self
            .deleted_at_start
            .iter()
            .copied()
            .chain(at_this_boot)
            .chain(follows.then_some(Key::CpuPolicy))
            .collect();
        config.discarded_at_boot.clone_from(&self.deleted_at_boot);
        config.is_partitioned = self.is_partitioned;
    }
}
