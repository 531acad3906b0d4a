//! allocguard and its peers, each as processes that write lines to a file.

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::os::fd::AsFd;
use std::process::{Child, Command};

use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};

use super::counting::{pass, run_by};
use super::crowd::{API_FLAGS, uncovered};
use crate::harness::{Agent, RECORDS, sh, try_sh, wait_until};

const PEER_LOG: &str = "/tmp/peer.log";

/// On the same rare function as allocguard's own hook. It knows no allocations, so it logs every write.
const SCRIPT: &str = r#"BEGIN { printf("ready\n"); }
fexit:cpuset_write_resmask {
    printf("write %llu %d %s %llu %s %s %d\n", nsecs, pid, comm, args.of->kn->parent->id,
        str(args.of->kn->name), str(args.buf), retval);
}"#;

const AUDITD_CONFIG: &str = "log_file = /tmp/peer.log\nlog_format = RAW\nflush = NONE\nmax_log_file_action = IGNORE\n\
    space_left = 2\nspace_left_action = IGNORE\nadmin_space_left = 1\nadmin_space_left_action = IGNORE\n\
    disk_full_action = IGNORE\n";

enum Running {
    Agent(Agent),
    Peer(Child),
}

pub struct Watcher {
    pub column: &'static str,
    pub pids: Vec<u32>,
    pub sees_each_write: bool,
    /// What is in a line that reports a bad write, and in one for any write.
    pub marks: (&'static str, &'static str),
    running: Running,
}

impl Watcher {
    /// More flags may follow the `mode`.
    pub fn allocguard(column: &'static str, mode: &str) -> Self {
        // The default limit would end the repairs after the first few. Like the other watchers, it is to log every write.
        let flags =
            format!("--mode {mode} --action-limit 10000 --log-all-writes true --log-level debug {API_FLAGS}");
        Self::allocguard_with(column, &flags)
    }

    pub fn allocguard_with(column: &'static str, flags: &str) -> Self {
        sh("rm -rf /var/lib/allocguard /run/allocguard");
        Agent::forget_earlier_runs();
        let agent = Agent::start(flags);
        let marks = (r#""state":"open""#, r#""event":"cpuset-write""#);
        Self { column, pids: vec![agent.pid()], sees_each_write: true, marks, running: Running::Agent(agent) }
    }

    fn peer(column: &'static str, command: &mut Command, (ready, mark): (&str, &'static str)) -> Self {
        let process = command.stdout(File::create(PEER_LOG).unwrap()).spawn().unwrap();
        wait_until(column, || fs::read_to_string(PEER_LOG).unwrap().contains(ready));
        pass(1000);
        let pids = vec![process.id()];
        Self { column, pids, sees_each_write: true, marks: (mark, mark), running: Running::Peer(process) }
    }

    pub fn poller() -> Self {
        let poller = Self::peer("poller", Command::new("scenarios").arg("poller"), ("ready", "wrong"));
        Self { sees_each_write: false, ..poller }
    }

    pub fn bpftrace() -> Self {
        let mut command = uncovered("bpftrace");
        // Short strings are cheaper, and the buffer is then as large as allocguard's.
        command.envs([("BPFTRACE_MAX_STRLEN", "64"), ("BPFTRACE_PERF_RB_PAGES", "256")]);
        Self::peer("bpftrace", command.args(["-B", "line", "-e", SCRIPT]), ("ready", "write "))
    }

    /// One rule for the whole tree costs other calls less than one for each file.
    pub fn auditd() -> Self {
        fs::create_dir_all("/etc/audit/plugins.d").unwrap();
        fs::write("/etc/audit/auditd.conf", AUDITD_CONFIG).unwrap();
        sh(&format!("chmod 600 {PEER_LOG}; mkdir -p /var/run /run/audit"));
        let mut command = Command::new("/peers/usr/sbin/auditd");
        let mut auditd = Self::peer("auditd", command.arg("-n"), ("DAEMON_START", r#"key="cpuset""#));
        sh("cd /peers/usr/sbin; ./auditctl -b 8192 && ./auditctl -w /sys/fs/cgroup/kubepods -p w -k cpuset");
        auditd.pids.push(sh("pidof kauditd").parse().unwrap());
        pass(1000);
        auditd
    }

    pub fn agent(&self) -> &Agent {
        let Running::Agent(agent) = &self.running else { panic!("{} is a peer", self.column) };
        agent
    }

    pub fn is_peer(&self) -> bool {
        matches!(self.running, Running::Peer(_))
    }

    pub fn instructions(&self) -> u64 {
        run_by(&self.pids)
    }

    /// What it writes from now on.
    pub fn output(&self) -> Output {
        let path = if self.is_peer() { PEER_LOG } else { RECORDS };
        let (mut file, changes) = (File::open(path).unwrap(), Inotify::init(InitFlags::IN_CLOEXEC).unwrap());
        changes.add_watch(path, AddWatchFlags::IN_MODIFY).unwrap();
        file.seek(SeekFrom::End(0)).unwrap();
        Output { file, changes }
    }

    pub fn stop(self) {
        match self.running {
            Running::Agent(agent) => agent.stop(),
            Running::Peer(mut process) => process.kill().and_then(|()| process.wait()).map(drop).unwrap(),
        }
        try_sh("allocguard unload");
        pass(2000);
    }
}

pub struct Output {
    file: File,
    changes: Inotify,
}

impl Output {
    pub fn take(&mut self) -> String {
        let mut text = String::new();
        self.file.read_to_string(&mut text).unwrap();
        text
    }

    /// Returns when the text was written.
    pub fn wait_for(&mut self, marks: &[&str]) -> u64 {
        loop {
            let mut wanted = [PollFd::new(self.changes.as_fd(), PollFlags::POLLIN)];
            assert_eq!(poll(&mut wanted, 60_000_u16), Ok(1), "no line has {marks:?}");
            self.changes.read_events().unwrap();
            let at = super::counting::since_boot();
            if self.take().lines().any(|line| marks.iter().all(|mark| line.contains(mark))) {
                return at;
            }
        }
    }
}
