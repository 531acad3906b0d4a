//! Finding the kubelet, and the few things about its configuration that bear on allocations.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use allocguard_core::model::Time;
use anyhow::{Context, Result};
use procfs::process::Process;
use serde_json::Value;

use crate::text;

pub const DEFAULT_ROOT: &str = "/var/lib/kubelet";
const OTHER_ROOTS: [&str; 2] = ["/var/lib/k0s/kubelet", "/var/snap/microk8s/common/var/lib/kubelet"];
const RUNTIME_SOCKETS: [&str; 6] = [
    "/run/k3s/containerd/containerd.sock",
    "/run/k0s/containerd.sock",
    "/var/snap/microk8s/common/run/containerd.sock",
    "/run/crio/crio.sock",
    "/run/cri-dockerd.sock",
    "/run/containerd/containerd.sock",
];
const DEFAULT_RECONCILE_PERIOD: Duration = Duration::from_secs(10);

type Flags = BTreeMap<String, String>;

/// A running kubelet, with its configuration as it was when it was first seen.
pub struct KubeletProcess {
    pub pid: i32,
    start_time: u64,
    root: Option<PathBuf>,
    pub config: Config,
}

#[derive(Debug, Default, PartialEq)]
pub struct Config {
    pub static_cpu_policy: bool,
    reconcile_period: Option<Duration>,
    runtime_socket: Option<PathBuf>,
}

impl Config {
    pub fn reconcile_period(&self) -> Duration {
        self.reconcile_period
            .filter(|period| !period.is_zero())
            .unwrap_or(DEFAULT_RECONCILE_PERIOD)
            .min(Duration::from_secs(86_400))
    }

    pub fn runtime_socket(&self) -> Option<PathBuf> {
        self.runtime_socket
            .clone()
            .or_else(|| RUNTIME_SOCKETS.iter().map(PathBuf::from).find(|socket| socket.exists()))
    }

    /// The kubelet's own precedence: the file, then drop-ins in lexical order, then flags.
    fn load(flags: &Flags, working_dir: &Path) -> Self {
        let mut files: Vec<PathBuf> =
            flags.get("config").map(|file| working_dir.join(file)).into_iter().collect();
        files.extend(flags.get("config-dir").map(|dir| drop_ins(&working_dir.join(dir))).unwrap_or_default());
        let mut keys = BTreeMap::new();
        for file in files {
            match read_keys(&file)
                .with_context(|| format!("cannot read the kubelet's configuration {}", file.display()))
            {
                Ok(found) => keys.extend(found),
                Err(error) => tracing::warn!("{error:#}; assuming the kubelet's defaults"),
            }
        }
        let setting =
            |flag: &str, key: &str| flags.get(flag).map(String::as_str).or_else(|| keys.get(key)?.as_str());
        Self {
            static_cpu_policy: setting("cpu-manager-policy", "cpuManagerPolicy") == Some("static"),
            reconcile_period: setting("cpu-manager-reconcile-period", "cpuManagerReconcilePeriod")
                .and_then(|period| humantime::parse_duration(period).ok()),
            runtime_socket: setting("container-runtime-endpoint", "containerRuntimeEndpoint")
                .filter(|endpoint| !endpoint.is_empty())
                .map(|endpoint| endpoint.trim_start_matches("unix://").into()),
        }
    }
}

fn read_keys(file: &Path) -> Result<BTreeMap<String, Value>> {
    text::parse_yaml(&text::read(file)?.0)
}

fn drop_ins(directory: &Path) -> Vec<PathBuf> {
    let mut entries: Vec<_> = fs::read_dir(directory).into_iter().flatten().flatten().collect();
    entries.sort_by_key(fs::DirEntry::file_name);
    let files = |entry: &fs::DirEntry| match entry.file_type() {
        Ok(kind) if kind.is_dir() => drop_ins(&entry.path()),
        _ => Some(entry.path())
            .into_iter()
            .filter(|path| path.extension().is_some_and(|extension| extension == "conf"))
            .collect(),
    };
    entries.iter().flat_map(files).collect()
}

/// Reads `--name=value` and `--name value`. k3s passes the kubelet's as `--kubelet-arg=name=value`.
fn parse_flags(arguments: &[String]) -> Flags {
    let mut flags = Flags::new();
    let mut words = arguments.iter().peekable();
    while let Some(word) = words.next() {
        let Some(flag) = word.strip_prefix("--") else { continue };
        let (name, value) = flag
            .split_once('=')
            .unwrap_or_else(|| (flag, words.next_if(|next| !next.starts_with("--")).map_or("", |next| next)));
        let (name, value) =
            if name == "kubelet-arg" { value.split_once('=').unwrap_or((value, "")) } else { (name, value) };
        flags.insert(name.trim_start_matches('-').replace('_', "-"), value.trim_matches('"').to_owned());
    }
    flags
}

impl KubeletProcess {
    pub fn find() -> Option<Self> {
        procfs::process::all_processes().ok()?.flatten().find_map(|process| Self::from_process(&process))
    }

    fn from_process(process: &Process) -> Option<Self> {
        let stat = process
            .stat()
            .ok()
            .filter(|stat| ["kubelet", "kubelite", "k3s-server", "k3s-agent"].contains(&&*stat.comm))?;
        // Anyone can name a process so, and a pod can run a cluster of its own.
        let namespace = |pid: &str| fs::read_link(format!("/proc/{pid}/ns/pid")).ok();
        if process.uid().ok()? != 0
            || namespace(&process.pid.to_string()).is_some_and(|theirs| Some(theirs) != namespace("self"))
        {
            return None;
        }
        let mut flags = parse_flags(&process.cmdline().ok()?);
        if let Some(file) = flags.get("kubelet-args-file") {
            let words: Vec<String> =
                text::read(Path::new(file)).ok()?.0.split_whitespace().map(str::to_owned).collect();
            flags = parse_flags(&words);
        } else if stat.comm.starts_with("k3s") {
            flags
                .entry("config-dir".to_owned())
                .or_insert("/var/lib/rancher/k3s/agent/etc/kubelet.conf.d".to_owned());
        }
        let working_dir = process.cwd().unwrap_or_else(|_| "/".into());
        let root = flags.get("root-dir").map(|root| working_dir.join(root));
        Some(Self {
            pid: process.pid,
            start_time: stat.starttime,
            root,
            config: Config::load(&flags, &working_dir),
        })
    }

    pub fn is_alive(&self) -> bool {
        Process::new(self.pid)
            .and_then(|process| process.stat())
            .is_ok_and(|stat| stat.starttime == self.start_time && stat.state != 'Z')
    }

    pub fn started(&self) -> Time {
        Time::from_millis(self.start_time.saturating_mul(1000) / procfs::ticks_per_second().max(1))
    }

    pub fn root(&self) -> PathBuf {
        self.root.clone().unwrap_or_else(|| DEFAULT_ROOT.into())
    }
}

/// Where a kubelet that is not running has left its state.
pub fn likely_root() -> PathBuf {
    let mut roots = [DEFAULT_ROOT].iter().chain(&OTHER_ROOTS).map(PathBuf::from);
    roots.find(|root| root.join("cpu_manager_state").exists()).unwrap_or_else(|| DEFAULT_ROOT.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn flags(line: &str) -> Flags {
        parse_flags(&line.split(' ').map(str::to_owned).collect::<Vec<_>>())
    }

    #[test]
    fn flags_in_every_form() {
        for line in [
            "kubelet --root-dir=/k",
            "kubelet --v --root-dir /k",
            "k3s --kubelet-arg root-dir=/k",
            "k3s --kubelet-arg=--root-dir=/k",
        ] {
            assert_eq!(flags(line)["root-dir"], "/k", "{line}");
        }
    }

    #[test]
    fn drop_ins_win_over_the_file_and_flags_over_both() {
        let dir = tempfile::tempdir().unwrap();
        fs::create_dir(dir.path().join("d")).unwrap();
        let file = "\u{feff}# mine\r\ncpuManagerPolicy: none\r\ncpuManagerReconcilePeriod: 0s\r\nreservedSystemCPUs: 1,3\r\n";
        fs::write(dir.path().join("k.yaml"), file).unwrap();
        assert_eq!(Config::load(&flags("--config=k.yaml"), dir.path()).reconcile_period().as_secs(), 10);

        fs::write(
            dir.path().join("d/1.conf"),
            r#"{"cpuManagerPolicy": "static", "cpuManagerReconcilePeriod": "1m30s"}"#,
        )
        .unwrap();
        fs::write(dir.path().join("d/2.conf.bak"), "cpuManagerPolicy: none").unwrap();
        let config = Config::load(&flags("--config=k.yaml --config-dir=d"), dir.path());
        assert_eq!((config.static_cpu_policy, config.reconcile_period().as_secs()), (true, 90));
        let config = Config::load(&flags("--config-dir=d --cpu-manager-reconcile-period 5s"), dir.path());
        assert_eq!(config.reconcile_period().as_secs(), 5);
    }
}
