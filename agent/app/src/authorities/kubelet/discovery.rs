//! Finding the kubelet, and the settings that say how to follow it.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use allocguard_core::model::{Key, Time};
use procfs::process::Process;

use super::config::flag_file::{self, Variables};
use super::config::{Document, Files, Flags, k3s};
use crate::host::{cgroups, processes};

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

pub struct KubeletProcess {
    pub pid: i32,
    start_time: u64,
    pub flags: Flags,
    /// Where it has its flags from, if not from its command line.
    pub flag_file: Option<PathBuf>,
    /// Its environment, if it has such a file.
    pub variables: Variables,
    pub working_dir: PathBuf,
    /// It is part of k3s.
    pub is_embedded: bool,
    /// The unit that shows the options of that k3s.
    pub k3s_unit: Option<String>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Config {
    pub static_cpu_policy: bool,
    reconcile_period: Option<Duration>,
    pub runtime_socket: Option<PathBuf>,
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
}

impl KubeletProcess {
    pub fn find() -> Option<Self> {
        processes::named(|name| ["kubelet", "kubelite", "k3s-server", "k3s-agent"].contains(&name))
            .find_map(|process| Self::from_process(&process))
    }

    fn from_process(process: &Process) -> Option<Self> {
        let stat = process.stat().ok()?;
        // Anyone can name a process so, and a pod can run a cluster of its own.
        let namespace = |pid: &str| fs::read_link(format!("/proc/{pid}/ns/pid")).ok();
        if process.uid().ok()? != 0
            || namespace(&process.pid.to_string()).is_some_and(|theirs| Some(theirs) != namespace("self"))
        {
            return None;
        }
        let is_query =
            |word: &String| ["--version", "--help", "-h"].iter().any(|flag| word.starts_with(flag));
        // A process that is ending has no command line.
        let words =
            process.cmdline().ok().filter(|words| !words.is_empty() && !words.iter().any(is_query))?;
        let flags = Flags::parse(words.iter().map(|word| (&**word, None)));
        let mut found = Self {
            pid: process.pid,
            start_time: stat.starttime,
            flag_file: flags.get("kubelet-args-file").map(PathBuf::from),
            flags,
            variables: Variables::new(),
            working_dir: process.cwd().unwrap_or_else(|_| "/".into()),
            is_embedded: stat.comm.starts_with("k3s"),
            k3s_unit: None,
        };
        if let Some(file) = &found.flag_file {
            let variables = process.environ().into_iter().flatten();
            found.variables = variables
                .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()))
                .collect();
            found.flags = flag_file::read(file, &found.variables, &mut Files::as_seen_by(process.pid))?;
        } else if found.is_embedded {
            found.k3s_unit =
                found.unit().filter(|unit| k3s::of_unit(unit, &mut Files::as_seen_by(1)).is_some());
            found.flags = found.load().0.flags;
        }
        Some(found)
    }

    /// Its flags, over the files that they name as those are now.
    pub fn load(&self) -> (Document, Files) {
        let mut files = Files::as_seen_by(if self.k3s_unit.is_some() { 1 } else { self.pid });
        let document = match &self.k3s_unit {
            Some(unit) => k3s::of_unit(unit, &mut files).unwrap_or_default(),
            None if self.is_embedded => k3s::of_usual_files(&mut files).unwrap_or_default(),
            None => {
                let flags = self
                    .flag_file
                    .as_ref()
                    .and_then(|file| flag_file::read(file, &self.variables, &mut files));
                Document::load(flags.unwrap_or_else(|| self.flags.clone()), &self.working_dir, &mut files)
            }
        };
        (document, files)
    }

    pub fn variables_worth_keeping(&self) -> Variables {
        let kept = |file: &PathBuf| {
            flag_file::worth_keeping(file, &self.variables, &mut Files::as_seen_by(self.pid))
        };
        self.flag_file.as_ref().map(kept).unwrap_or_default()
    }

    pub fn config(&self) -> Config {
        let (document, _) = self.load();
        Config {
            static_cpu_policy: document
                .settings()
                .get(&Key::CpuPolicy)
                .is_some_and(|policy| policy.value == "static"),
            reconcile_period: document.reconcile_period(),
            runtime_socket: document.runtime_socket(),
        }
    }

    pub fn has_relative_paths(&self) -> bool {
        ["config", "config-dir"]
            .iter()
            .filter_map(|flag| self.flags.get(flag))
            .any(|path| Path::new(path).is_relative())
    }

    /// The systemd service that it runs in. `kubeletCgroups` can move it out of every hierarchy but systemd's.
    pub fn unit(&self) -> Option<String> {
        let memberships = cgroups::memberships(self.pid)?;
        let mut leaves = memberships.iter().filter_map(|entry| entry.pathname.rsplit('/').next());
        leaves.find(|leaf| leaf.ends_with(".service")).map(str::to_owned)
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
        self.working_dir.join(self.flags.get("root-dir").unwrap_or(DEFAULT_ROOT))
    }
}

/// Where a kubelet that is not running has left its state.
pub fn likely_root() -> PathBuf {
    let mut roots = [DEFAULT_ROOT].iter().chain(&OTHER_ROOTS).map(PathBuf::from);
    roots.find(|root| root.join("cpu_manager_state").exists()).unwrap_or_else(|| DEFAULT_ROOT.into())
}
