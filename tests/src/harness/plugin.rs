//! Processes of the `socket-plugin` program.

use std::fs::{self, File};
use std::process::{Child, Command};
use std::sync::atomic::{AtomicU32, Ordering};

use super::{Cgroup, wait_until};

pub const NRI_SOCKET: &str = "/run/nri/nri.sock";

/// It is killed when this is dropped.
pub struct Plugin {
    process: Child,
    log: String,
}

impl Plugin {
    /// Runs a script that ends in `exec socket-plugin`, and waits until that is ready.
    pub fn run(cgroup: &Cgroup, script: &str) -> Self {
        static RUNS: AtomicU32 = AtomicU32::new(0);
        let log = format!("/tmp/plugin-{}", RUNS.fetch_add(1, Ordering::Relaxed));
        let output = File::create(&log).unwrap();
        let process =
            Command::new("sh").args(["-c", &cgroup.entering(script)]).stdout(output).spawn().unwrap();
        let plugin = Self { process, log };
        plugin.wait_for("ready", 1);
        plugin
    }

    pub fn start(cgroup: &Cgroup, arguments: &str) -> Self {
        Self::run(cgroup, &format!("exec socket-plugin {arguments}"))
    }

    pub fn nri(cgroup: &Cgroup, habit: &str, names: &str) -> Self {
        Self::start(cgroup, &format!("nri {NRI_SOCKET} {habit} {names}"))
    }

    pub fn pid(&self) -> String {
        self.process.id().to_string()
    }

    /// How many lines of its output have `text`.
    pub fn count(&self, text: &str) -> usize {
        fs::read_to_string(&self.log).unwrap().matches(text).count()
    }

    #[track_caller]
    pub fn wait_for(&self, text: &str, times: usize) {
        wait_until(&format!("the plugin to say {text:?} {times} times"), || self.count(text) >= times);
    }

    /// How many sockets it has open.
    pub fn sockets(&self) -> usize {
        let links = fs::read_dir(format!("/proc/{}/fd", self.pid()))
            .unwrap()
            .flatten()
            .flat_map(|entry| fs::read_link(entry.path()));
        links.filter(|link| link.to_string_lossy().starts_with("socket:")).count()
    }
}

impl Drop for Plugin {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
