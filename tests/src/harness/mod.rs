//! What scenarios are written with. Anything unexpected panics, and the logs are then printed.

mod agent;
mod api;
mod bench;
mod cgroup;
mod cluster;
mod device_filter;
mod device_ledger;
pub mod dist;
mod hardware;
mod host;
mod http;
mod local_api;
mod node;
mod noise;
mod nomad;
mod plugin;
mod second_node;
pub mod tools;

use std::fs;
use std::os::fd::AsRawFd;
use std::process::Command;
use std::time::{Duration, Instant};

pub use self::agent::{Agent, RECORDS, Record, check, expect_valid, intruders, lost, records};
pub use self::api::Api;
pub use self::bench::{Bench, FakeKubelet};
pub use self::cgroup::{Cgroup, affinity, is_refused, is_v1};
pub use self::cluster::Cluster;
pub use self::device_ledger::{Grant, write_cdi_devices, write_cdi_spec};
pub use self::hardware::{Function, Gpus};
pub use self::host::{Domain, Engine, Host, SlurmJob};
pub use self::http::read_request;
pub use self::local_api::LocalApi;
pub use self::node::{Container, Node, Pod};
pub use self::noise::{SPIN, Spinner, Storm, move_to, run_time};
pub use self::nomad::{Job, Nomad, Task};
pub use self::plugin::{NRI_SOCKET, Plugin};
pub use self::second_node::SecondNode;

/// Only a failing scenario waits this long.
const PATIENCE: Duration = Duration::from_secs(120);

pub fn in_guest() -> bool {
    fs::read_to_string("/proc/cmdline").is_ok_and(|line| line.contains(" lab.guest "))
}

/// Some libraries wait for entropy, of which a small guest gathers none.
pub fn add_entropy() {
    const RNDADDTOENTCNT: u64 = 0x4004_5201;
    let (random, bits) = (fs::File::open("/dev/urandom").unwrap(), 256_i32);
    // SAFETY: the descriptor is open, and the request reads one integer.
    assert_eq!(unsafe { nix::libc::ioctl(random.as_raw_fd(), RNDADDTOENTCNT, &raw const bits) }, 0);
}

#[track_caller]
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let on_node = std::path::Path::new("/run/systemd").exists();
    let (patience, pause) = if on_node { (2 * PATIENCE, 250) } else { (PATIENCE / 2, 50) };
    let deadline = Instant::now() + patience;
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(pause));
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}

/// A command's exit code and what it printed, standard output first.
#[derive(Debug)]
pub struct Ran {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    pub fn was_refused(&self) -> bool {
        self.code != 0 && self.stderr.contains("not permitted")
    }
}

pub fn try_sh(script: &str) -> Ran {
    run(Command::new("sh").args(["-c", script]))
}

pub fn run(command: &mut Command) -> Ran {
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8_lossy(bytes).trim().to_owned();
    Ran {
        code: output.status.code().unwrap_or(-1),
        stdout: text(&output.stdout),
        stderr: text(&output.stderr),
    }
}

#[track_caller]
pub fn sh(script: &str) -> String {
    let ran = try_sh(script);
    assert_eq!(ran.code, 0, "`{script}` failed: {ran:?}");
    ran.stdout
}

/// Saves as the kubelet does: a temporary file, then a rename.
pub fn replace_file(path: &str, content: &str) {
    let temporary = std::path::Path::new(path).with_file_name(".saving");
    fs::write(&temporary, content).unwrap();
    fs::rename(temporary, path).unwrap();
}

/// For a server without TLS. It names no authorities, since a small guest has none to fall back on.
pub fn kubeconfig(address: &str) -> String {
    serde_json::json!({"current-context": "lab", "contexts": [{"name": "lab", "context": {"cluster": "lab"}}],
        "clusters": [{"name": "lab", "cluster": {"server": format!("http://{address}"), "certificate-authority-data": "Cg=="}}]})
    .to_string()
}

/// Two spare virtual terminals under other names. No runtime allows them by default.
pub fn make_devices() {
    sh("rm -rf /dev/lab; mkdir /dev/lab; mknod /dev/lab/accel0 c 4 60; mknod /dev/lab/accel1 c 4 61");
}

pub fn print_logs() {
    let summary = |record: Record| {
        format!(
            "{} {} {} {} {} {}\n",
            record.text("time"),
            record.text("type"),
            record.text("rule"),
            record.text("state"),
            record.text("action"),
            record.text("message")
        )
    };
    // A flood of events must not hide the findings before it.
    let mut shown = [0, 0];
    let is_recent = |record: &Record| {
        let count = &mut shown[usize::from(record.text("type") == "event")];
        *count += 1;
        *count <= 40
    };
    let newest_first: Vec<_> = agent::read_records(0).0.into_iter().rev().filter(is_recent).collect();
    let recent: String = newest_first.into_iter().rev().map(summary).collect();
    println!(
        "--- records ---\n{recent}--- agent log ---\n{}",
        try_sh(&format!("tail -n 60 {}", agent::LOG)).stdout
    );
    println!("--- pods ---\n{}", try_sh("tail -n 20 /var/log/pods/allocguard_*/*/* | cut -c 1-400").stdout);
    println!("--- journal ---\n{}", try_sh("journalctl --no-pager | grep -v -e 'node status' -e 'network not ready' | tail -n 30 | cut -c 1-300").stdout);
}
