//! Docker: the records that its daemon saves for each container. Its socket is never touched, since that would start it.

mod record;

use std::path::{Path, PathBuf};

use self::record::Files;
use super::Kind;
use super::bundle::{Bundle, container_id};
use super::secondary::containers::{Containers, Engine, Found};
use super::secondary::daemon_runs;
use crate::host::files::names_in;

pub const KIND: Kind = Kind {
    name: "docker",
    title: "Docker",
    covers: "containers' --cpuset-cpus, --cpuset-mems, --device and --gpus",
    start: Containers::<Docker>::start,
    setting: |settings| settings.docker,
    may_own: |path| {
        path.ends_with("/docker.service") || path.contains("/docker-") || path.starts_with("/docker/")
    },
    ..Kind::SECONDARY
};

const USUAL_ROOT: &str = "/var/lib/docker";
const PID_FILES: [&str; 2] = ["/run/docker.pid", "/var/snap/docker/current/run/docker.pid"];
/// Of the system's containerd, and of one that Docker has started itself.
const CONTAINERD_STATES: [&str; 3] =
    ["/run/containerd", "/run/docker/containerd/daemon", "/run/snap.docker/containerd/daemon"];

#[derive(Default)]
struct Docker;

/// With `userns-remap`, the namespace has a user's number after its name.
fn bundle_folders() -> impl Iterator<Item = PathBuf> {
    CONTAINERD_STATES.into_iter().flat_map(|state| {
        let tasks = Path::new(state).join("io.containerd.runtime.v2.task");
        names_in(&tasks).into_iter().filter(|name| name.starts_with("moby")).map(move |name| tasks.join(name))
    })
}

/// Docker mounts such files as `/etc/hosts` from the container's folder, or from that of one whose network it shares.
fn record_folder(bundle: &Bundle, id: &str) -> Option<PathBuf> {
    let folders = bundle.mounted().filter_map(|mount| mount.source.ancestors().nth(2));
    folders
        .filter(|folder| folder.ends_with("containers"))
        .map(|folder| folder.join(id))
        .find(|own| own.exists())
}

impl Engine for Docker {
    type Record = Files;
    const KIND: &'static Kind = &KIND;
    const WRITERS: &'static [&'static str] = &["docker", "containerd", "runc", "crun", "systemd"];

    /// With `live-restore`, containers run on without the daemon.
    fn runs(&mut self) -> bool {
        PID_FILES.iter().any(|file| daemon_runs(file, "dockerd"))
            || bundle_folders().any(|folder| folder.read_dir().is_ok_and(|mut names| names.next().is_some()))
    }

    fn find(&mut self, cgroup_path: &str) -> Option<Found<Files>> {
        let (above, leaf) = cgroup_path.rsplit_once('/').filter(|_| !cgroup_path.contains("kubepods"))?;
        let id = container_id(leaf)?;
        let bundle = Bundle::read(bundle_folders().map(|folder| folder.join(id)));
        let stated = bundle.as_ref().and_then(|(bundle, _)| record_folder(bundle, id));
        let folder = stated.unwrap_or_else(|| Path::new(USUAL_ROOT).join("containers").join(id));
        // Anywhere else, one without a trace here is that of a user's own daemon, or of one in a container.
        let is_in_the_usual_place =
            above == "/docker" || (above == "/system.slice" && leaf.starts_with("docker-"));
        let record = (is_in_the_usual_place || folder.exists()).then(|| Files::read(&folder))?;
        (!record.is_an_orchestrators()).then(|| Found { id: id.to_owned(), record, bundle })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_container_on_anothers_network_has_its_record_under_the_same_root() {
        let root = tempfile::tempdir().unwrap();
        let own = root.path().join("containers/own");
        std::fs::create_dir_all(&own).unwrap();
        let mounts =
            [Path::new("/srv/containers/a/b").to_owned(), root.path().join("containers/other/hosts")];
        let bundle =
            serde_json::json!({"mounts": mounts.map(|source| serde_json::json!({"source": source}))});
        assert_eq!(record_folder(&serde_json::from_value(bundle).unwrap(), "own"), Some(own));
    }
}
