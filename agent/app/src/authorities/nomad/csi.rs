//! What Nomad promises a CSI plugin's task: a socket, and three mounts.

use std::path::{Path, PathBuf};

use allocguard_core::model::Mount;

use crate::clients::nomad::{CsiPlugin, Snapshot, Task};
use crate::host::files::names_in;

/// The first version that gives each allocation a socket folder of its own.
const OWN_FOLDERS: [u32; 2] = [1, 3];
const MOUNTING_DRIVERS: [&str; 3] = ["docker", "exec", "java"];

pub struct Promise<'a> {
    task: &'a Task,
    plugin: &'a CsiPlugin,
    /// The folder that all plugins of this type and id share.
    common: PathBuf,
    own: Option<PathBuf>,
}

/// With `-dev` the state is in a temporary folder, which no answer names.
fn temporary_state_dir(allocation: &str) -> Option<PathBuf> {
    let names = names_in("/tmp").into_iter().filter(|name| name.starts_with("NomadClient"));
    names
        .map(|name| Path::new("/tmp").join(name))
        .find(|folder| folder.join("csi/plugins").join(allocation).exists())
}

impl<'a> Promise<'a> {
    pub fn of(snapshot: &Snapshot, allocation: &str, task: &'a Task) -> Option<Self> {
        let plugin = task.csi_plugin.as_ref()?;
        let is_dev = snapshot.client.as_ref().is_some_and(|client| client.state_dir.is_none());
        let temporary = is_dev.then(|| temporary_state_dir(allocation)).flatten();
        let root = temporary.or_else(|| snapshot.state_dir.clone())?.join("csi");
        let own = (!snapshot.node.is_older_than(OWN_FOLDERS)).then(|| root.join("plugins").join(allocation));
        Some(Self {
            task,
            plugin,
            common: root.join(&plugin.r#type).join(plugin.id.trim_start_matches('/')),
            own,
        })
    }

    fn has_mounts(&self) -> bool {
        MOUNTING_DRIVERS.contains(&&*self.task.driver)
    }

    /// The socket's path on the host. `None` if the job names a path that only Nomad can work out.
    pub fn socket(&self) -> Option<PathBuf> {
        let folder = self.own.as_ref().unwrap_or(&self.common);
        let Some(endpoint) = &self.task.csi_endpoint else { return Some(folder.join("csi.sock")) };
        let path = Some(endpoint.trim_start_matches("unix:").trim_start_matches('/'))
            .filter(|path| !path.contains("${"));
        let path = Path::new("/").join(path?);
        match self.has_mounts() {
            true => Some(folder.join(path.strip_prefix(self.mount_dir()).ok()?)),
            false => Some(path).filter(|_| endpoint.trim_start_matches("unix://").starts_with('/')),
        }
    }

    pub fn folders(&self) -> impl Iterator<Item = PathBuf> + use<> {
        let named = self.socket().and_then(|socket| Some(socket.parent()?.to_owned()));
        [Some(self.common.clone()), self.own.clone(), named].into_iter().flatten()
    }

    fn mount_dir(&self) -> PathBuf {
        inside(&self.plugin.mount_dir, "csi")
    }

    /// Any one of these sets will do: a task that has run since before 1.3 keeps the mounts of that time.
    pub fn mounts(&self) -> Vec<Vec<Mount>> {
        let mount = |source: &Path, destination| Mount { source: source.to_owned(), destination };
        let dev = mount(Path::new("/dev"), "/dev".into());
        let staging = mount(&self.common, inside(&self.plugin.stage_publish_base_dir, "local/csi"));
        let new = self.own.as_ref().map(|own| vec![mount(own, self.mount_dir()), staging, dev.clone()]);
        let old = vec![mount(&self.common, self.mount_dir()), dev];
        new.into_iter().chain([old]).filter(|_| self.has_mounts()).collect()
    }
}

fn inside(stated: &str, default: &str) -> PathBuf {
    Path::new("/").join(if stated.is_empty() { default } else { stated })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::clients::nomad::Node;

    fn socket(version: &str, allocation: &str, driver: &str, endpoint: Option<&str>) -> Option<String> {
        let node = Node { version: version.into(), ..Node::default() };
        let snapshot = Snapshot { node, state_dir: Some("/s".into()), ..Snapshot::default() };
        let task = Task {
            driver: driver.into(),
            csi_plugin: Some(CsiPlugin { id: "ebs".into(), r#type: "node".into(), ..CsiPlugin::default() }),
            csi_endpoint: endpoint.map(str::to_owned),
            ..Task::default()
        };
        Some(Promise::of(&snapshot, allocation, &task)?.socket()?.display().to_string())
    }

    #[test]
    fn allocations_share_a_socket_only_before_1_3() {
        for allocation in ["a", "b"] {
            assert_eq!(socket("1.2.6", allocation, "docker", None).unwrap(), "/s/csi/node/ebs/csi.sock");
            let own = format!("/s/csi/plugins/{allocation}/csi.sock");
            assert_eq!(socket("1.3.0", allocation, "docker", None), Some(own));
        }
    }

    #[test]
    fn a_jobs_own_endpoint_counts_where_it_can_be_placed() {
        let own = |driver, endpoint| socket("1.11.3", "a", driver, Some(endpoint));
        assert_eq!(own("docker", "unix://csi/b.sock").unwrap(), "/s/csi/plugins/a/b.sock");
        assert_eq!(own("raw_exec", "unix:///run/b.sock").unwrap(), "/run/b.sock");
        assert_eq!(own("docker", "unix:///run/b.sock"), None);
        assert_eq!(own("raw_exec", "unix://b.sock"), None);
        assert_eq!(own("raw_exec", "unix:///run/${NOMAD_ALLOC_ID}.sock"), None);
    }
}
