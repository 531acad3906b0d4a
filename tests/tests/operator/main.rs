//! The agent beside real receivers, a real Prometheus and a real API server, on loopback.
//!
//! These run on this machine, so the agent is never root here: it then loads nothing, and only scans.

mod fleet;
mod monitoring;
mod sinks;

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use allocguard_tests::harness::tools::{Running, free_address, tool};
use allocguard_tests::harness::{Record, records, try_sh, wait_until};
use tempfile::TempDir;

const NOBODY: u32 = 65534;

fn get(url: &str) -> Option<String> {
    Some(try_sh(&format!("curl --noproxy '*' -fsS {url}"))).filter(|ran| ran.code == 0).map(|ran| ran.stdout)
}

fn built_agent() -> PathBuf {
    std::env::current_exe().unwrap().parent().unwrap().with_file_name("allocguard")
}

struct Host {
    dir: TempDir,
    address: String,
}

impl Host {
    fn new(host: &str, config: &str) -> Self {
        let this = Self { dir: tempfile::tempdir().unwrap(), address: free_address(host) };
        fs::set_permissions(&this.dir, fs::Permissions::from_mode(0o777)).unwrap();
        // A copy, since the build's folder may be closed to other users. `cp` makes it, so that no child of
        // another test's thread holds it open for writing.
        assert!(Command::new("cp").arg(built_agent()).arg(this.dir.path()).status().unwrap().success());
        this.write("ledger.toml", "[[workload]]\nname = 'absent'\ncgroup = '/allocguard-test-absent'\n");
        this.write(
            "config.toml",
            &format!("ledger = 'ledger.toml'\nstate_dir = 'state'\nlisten = '{}'\n{config}", this.address),
        );
        this
    }

    fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    fn write(&self, name: &str, content: &str) {
        fs::write(self.path(name), content).unwrap();
        fs::set_permissions(self.path(name), fs::Permissions::from_mode(0o644)).unwrap();
    }

    fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(self.path("allocguard"));
        command
            .args(arguments.split(' '))
            .current_dir(&self.dir)
            .env_clear()
            .env("ALLOCGUARD_CONFIG", self.path("config.toml"));
        if nix::unistd::geteuid().is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }

    #[track_caller]
    fn run(&self, arguments: &str) -> String {
        let output = self.command(arguments).output().unwrap();
        assert!(output.status.success(), "{arguments}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    fn spawn(&self, arguments: &str, output: &str) -> Running {
        self.spawn_by(self.command(arguments), output)
    }

    fn spawn_by(&self, mut command: Command, output: &str) -> Running {
        let append = |name| File::options().create(true).append(true).open(self.path(name)).unwrap();
        Running(command.stdout(append(output)).stderr(append("log")).spawn().unwrap())
    }

    fn start_agent(&self) -> Running {
        self.start_agent_by(self.command("run"))
    }

    fn start_agent_by(&self, command: Command) -> Running {
        let mut agent = self.spawn_by(command, "stdout");
        wait_until("/readyz", || {
            assert_eq!(agent.0.try_wait().unwrap(), None, "{:?}", fs::read_to_string(self.path("log")));
            get(&format!("http://{}/readyz", self.address)).is_some()
        });
        agent
    }

    /// Each command is one record.
    fn make_records(&self, count: usize) {
        (0..count).for_each(|_| drop(self.run("silence --rule cpu-offline --for 1h --reason test")));
    }

    fn journal(&self) -> Vec<Record> {
        records(&self.run("events"))
    }
}

fn seq(record: &Record) -> u64 {
    record.0["seq"].as_u64().unwrap()
}

#[test]
fn a_follower_misses_nothing_and_sees_nothing_twice_across_crashes() {
    let host = Host::new("127.0.0.11", "");
    let _follower = host.spawn("events --follow", "followed");
    for _ in 0..4 {
        let _agent = host.start_agent();
        host.make_records(10);
    }
    let _agent = host.start_agent();
    host.make_records(1);
    let journal = host.run("events");
    wait_until("the follower", || fs::read_to_string(host.path("followed")).unwrap().starts_with(&journal));
    let all = records(&journal);
    assert!(all.is_sorted_by(|one, next| seq(one) < seq(next)) && all.len() > 30);
    assert_eq!(seq(&records(&host.run(&format!("events --after-seq {}", seq(&all[20]))))[0]), seq(&all[21]));
}

#[test]
fn the_manual_and_the_completions_know_the_commands() {
    let host = Host::new("127.0.0.12", "");
    let manual = host.run("man");
    assert!(
        manual.contains(".SH \"ALLOCGUARD EXPLAIN\"")
            && manual.contains(r"\-\-after\-seq")
            && !manual.contains("TRIAL")
    );
    let completions = host.run("completions bash");
    assert!(!completions.contains("trial-open"));
    host.write("completions", &completions);
    let complete = "source completions; COMP_WORDS=(allocguard events --aft); COMP_CWORD=2; _allocguard allocguard --aft events; echo $COMPREPLY";
    assert_eq!(
        Command::new("bash").args(["-c", complete]).current_dir(&host.dir).output().unwrap().stdout,
        b"--after-seq\n"
    );
}
