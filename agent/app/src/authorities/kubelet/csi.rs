//! The mounts without which a CSI plugin's container cannot work.

use std::path::{Path, PathBuf};

use allocguard_core::model::Mount;

use super::Kubelet;
use super::naming::ContainerCgroup;

/// Nothing, unless one of the mounts is a plugin's socket folder. `roots` are the names of the kubelet's root.
fn needed(mounts: Vec<Mount>, roots: &[PathBuf]) -> Vec<Mount> {
    let is_below =
        |mount: &Mount, folder: &str| roots.iter().any(|root| mount.source.starts_with(root.join(folder)));
    if !mounts.iter().any(|mount| is_below(mount, "plugins")) {
        return Vec::new();
    }
    let is_needed = |mount: &Mount| {
        is_below(mount, "plugins")
            || is_below(mount, "plugins_registry")
            || roots.iter().any(|root| mount.source == *root || mount.source == root.join("pods"))
            || mount.source == Path::new("/dev")
    };
    mounts.into_iter().filter(is_needed).collect()
}

impl Kubelet {
    pub(super) fn bundles_mounts(&self, cgroup_path: &str) -> Option<&[Mount]> {
        Some(self.mounts.get(ContainerCgroup::parse(cgroup_path)?.id)?)
    }

    /// By the pod's spec where the API has it, and else by what the kubelet made of that spec.
    pub(super) fn plugins_mounts(&self, cgroup_path: &str) -> Vec<Mount> {
        let in_spec = || {
            let holder = &self.containers.get(ContainerCgroup::parse(cgroup_path)?.id)?.holder;
            let snapshot = self.api.as_ref()?.snapshot();
            snapshot.pods.get(&*holder.group)?.spec.host_mounts(&holder.member)
        };
        let mounts =
            in_spec().or_else(|| self.bundles_mounts(cgroup_path).map(<[_]>::to_vec)).unwrap_or_default();
        // Most containers are done with here, without a look at the disk.
        if !mounts.iter().any(|mount| mount.source.iter().any(|name| name == "plugins")) {
            return Vec::new();
        }
        needed(mounts, &[self.root.clone(), self.root.canonicalize().unwrap_or_else(|_| self.root.clone())])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_plugins_own_mounts_are_needed() {
        let count = |sources: &[&str]| {
            let mounts = sources.iter().map(|source| Mount { source: source.into(), ..Mount::default() });
            needed(mounts.collect(), &["/k".into()]).len()
        };
        assert_eq!(count(&["/k/plugins/ebs", "/k/pods", "/dev", "/k/pods/1/etc-hosts", "/etc"]), 3);
        assert_eq!(count(&["/k/pods", "/dev", "/k/plugins_registry"]), 0);
    }
}
