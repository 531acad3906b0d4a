//! The product, as an operator sees it: a process, its records and its port.

use std::cell::RefCell;
use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom, Write};
use std::net::TcpStream;
use std::process::{Child, Command};
use std::sync::atomic::{AtomicU32, Ordering};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

use super::{Cgroup, try_sh, wait_for, wait_until};

pub const RECORDS: &str = "/tmp/records.jsonl";
pub const LOG: &str = "/tmp/agent.log";

#[derive(Clone, Debug)]
pub struct Record(pub Value);

impl Record {
    /// A field by its dotted path, or "" if it is absent.
    pub fn text(&self, path: &str) -> String {
        match path.split('.').fold(&self.0, |value, key| &value[key]) {
            Value::Null => String::new(),
            Value::String(text) => text.clone(),
            other => other.to_string(),
        }
    }

    pub fn number(&self, path: &str) -> f64 {
        self.text(path).parse().unwrap_or_else(|_| panic!("no number {path} in {}", self.0))
    }

    pub fn matches(&self, fields: &[(&str, &str)]) -> bool {
        fields.iter().all(|(path, value)| self.text(path) == *value)
    }

    #[track_caller]
    pub fn expect(&self, fields: &[(&str, &str)]) -> &Self {
        assert!(self.matches(fields), "expected {fields:?} in {}", self.0);
        self
    }
}

/// The whole records from `offset` on, and where they end.
pub fn read_records(offset: u64) -> (Vec<Record>, u64) {
    let mut bytes = Vec::new();
    let _ = File::open(RECORDS)
        .and_then(|mut file| file.seek(SeekFrom::Start(offset)).and_then(|_| file.read_to_end(&mut bytes)));
    let whole = bytes.iter().rposition(|byte| *byte == b'\n').map_or(0, |last| last + 1);
    let records = serde_json::Deserializer::from_slice(&bytes[..whole]).into_iter();
    (records.map(|record| Record(record.unwrap())).collect(), offset + whole as u64)
}

/// Of text with one on each line.
pub fn records(lines: &str) -> Vec<Record> {
    lines.lines().map(|line| Record(line.parse().unwrap())).collect()
}

/// What their gaps count for this stage.
pub fn lost(records: &[Record], stage: &str) -> usize {
    records
        .iter()
        .filter(|one| one.text("stage") == stage)
        .map(|gap| gap.text("count").parse::<usize>().unwrap())
        .sum()
}

/// By the published schema.
#[track_caller]
pub fn expect_valid(records: &[Record]) {
    if super::in_guest() {
        super::add_entropy();
    }
    let (mut compiler, mut schemas) = (boon::Compiler::new(), boon::Schemas::new());
    compiler.enable_format_assertions();
    compiler
        .add_resource("record.json", include_str!("../../../docs/record.schema.json").parse().unwrap())
        .unwrap();
    let schema = compiler.compile("record.json", &mut schemas).unwrap();
    assert!(schemas.validate(&serde_json::json!({"type": "gap"}), schema).is_err());
    for Record(record) in records {
        schemas.validate(record, schema).unwrap_or_else(|error| panic!("{record}: {error:#}"));
    }
}

/// Who `allocguard explain` says has run on the CPUs of this subject, the worst first.
pub fn intruders(subject: &str) -> Vec<Record> {
    let explanation: Value =
        super::sh(&format!("allocguard explain {subject} --output json")).parse().unwrap();
    explanation["intruders"].as_array().unwrap().iter().cloned().map(Record).collect()
}

/// `allocguard check`: its exit code and its findings.
pub fn check(arguments: &str) -> (i32, Vec<Record>) {
    let ran = try_sh(&format!("allocguard check --output json {arguments}"));
    let report: Value = serde_json::from_str(&ran.stdout).unwrap_or_else(|_| panic!("check printed {ran:?}"));
    (ran.code, report["findings"].as_array().unwrap().iter().cloned().map(Record).collect())
}

pub struct Agent {
    /// `None` if systemd runs it.
    process: Option<Child>,
    /// What has been read of this run's records, and up to where.
    seen: RefCell<(Vec<Record>, u64)>,
}

impl Agent {
    /// Runs `allocguard run` with these arguments, and waits until it is ready.
    pub fn start(arguments: &str) -> Self {
        Self::start_with(&format!("exec allocguard run {arguments}"))
    }

    pub fn start_with(script: &str) -> Self {
        let append = |path| File::options().create(true).append(true).open(path).unwrap();
        let records = append(RECORDS);
        let offset = records.metadata().unwrap().len();
        let process =
            Command::new("sh").args(["-c", script]).stdout(records).stderr(append(LOG)).spawn().unwrap();
        let mut agent = Self { process: Some(process), seen: RefCell::new((Vec::new(), offset)) };
        wait_until("/readyz", || {
            assert_eq!(agent.process.as_mut().unwrap().try_wait().unwrap(), None, "the agent has ended");
            agent.get("/readyz").starts_with("HTTP/1.0 200")
        });
        agent
    }

    /// Has systemd run the shipped unit from the next boot on.
    pub fn install_unit() {
        let output = format!("[Service]\nStandardOutput=append:{RECORDS}\nStandardError=append:{LOG}\n");
        fs::write(
            "/etc/systemd/system/allocguard.service",
            include_str!("../../../deploy/systemd/allocguard.service").to_owned() + &output,
        )
        .unwrap();
        super::sh("systemctl enable allocguard");
    }

    /// An agent that something else runs. Its records are followed, across its restarts.
    pub fn installed() -> Self {
        wait_until("the agent's socket", || fs::exists("/run/allocguard/control.sock").unwrap());
        let agent = Self::start_with("exec allocguard events --follow --output json");
        agent.catch_up();
        agent
    }

    pub fn of_unit() -> Self {
        wait_until("the unit", || try_sh("systemctl is-active allocguard").code == 0);
        Self { process: None, seen: RefCell::default() }
    }

    pub fn forget_earlier_runs() {
        for path in [RECORDS, LOG] {
            let _ = fs::remove_file(path);
        }
    }

    pub fn pid(&self) -> u32 {
        self.process.as_ref().unwrap().id()
    }

    pub fn get(&self, path: &str) -> String {
        let mut reply = String::new();
        if let Ok(mut stream) = TcpStream::connect("127.0.0.1:9478") {
            stream.set_read_timeout(Some(std::time::Duration::from_secs(5))).unwrap();
            let _ = stream
                .write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes())
                .and_then(|()| stream.read_to_string(&mut reply));
        }
        reply
    }

    /// A whole number, by its name with any labels.
    pub fn metric(&self, series: &str) -> Option<usize> {
        self.get("/metrics")
            .lines()
            .find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
    }

    /// The seconds that intruders of this kind have taken on this CPU, by its metrics.
    pub fn stolen(&self, cpu: &str, kind: &str) -> f64 {
        let series = format!(r#"allocguard_stolen_seconds_total{{cpu="{cpu}",kind="{kind}"}} "#);
        self.get("/metrics").lines().find_map(|line| line.strip_prefix(&series)?.parse().ok()).unwrap_or(0.0)
    }

    /// Returns once so many more seconds of the first owner's time have been judged.
    pub fn measure_for(&self, seconds: u64) {
        let measured = || {
            let overview: Value = super::sh("allocguard status --output json").parse().unwrap();
            overview["isolation"][0]["measured_ms"].as_u64().unwrap_or(0)
        };
        let until = measured() + 1000 * seconds;
        wait_until("the time to be measured", || {
            // Asking all the time would be noise of the test's own making.
            std::thread::sleep(std::time::Duration::from_secs(1));
            measured() >= until
        });
    }

    /// How many repairs it has verified.
    pub fn repairs(&self) -> usize {
        self.metric(r#"allocguard_actions_total{action="repaired"}"#).unwrap_or(0)
    }

    pub fn log(&self) -> String {
        fs::read_to_string(LOG).unwrap()
    }

    pub fn all(&self, fields: &[(&str, &str)]) -> Vec<Record> {
        let (seen, offset) = &mut *self.seen.borrow_mut();
        let (new, end) = read_records(*offset);
        seen.extend(new);
        *offset = end;
        seen.iter().filter(|record| record.matches(fields)).cloned().collect()
    }

    #[track_caller]
    pub fn record(&self, fields: &[(&str, &str)]) -> Record {
        wait_for(&format!("a record with {fields:?}"), || self.all(fields).pop())
    }

    #[track_caller]
    pub fn finding(&self, rule: &str, workload: &str) -> Record {
        self.record(&[("rule", rule), ("state", "open"), ("workload.name", workload)])
    }

    #[track_caller]
    pub fn resolution(&self, finding: &Record) -> Record {
        self.record(&[("id", &finding.text("id")), ("state", "resolved")])
    }

    /// Returns once the agent has dealt with everything that has happened so far.
    pub fn catch_up(&self) {
        static CALLS: AtomicU32 = AtomicU32::new(0);
        // The second write is read in a later round than the first, whose findings are out by then.
        for _ in 0..2 {
            let path = format!("/marker-{}", CALLS.fetch_add(1, Ordering::Relaxed));
            let marker = Cgroup::create(&path);
            // A value that is no list is logged wherever it is written.
            marker.set_cpus("marker").unwrap_err();
            self.record(&[("cgroup", &path), ("file", "cpuset.cpus"), ("observed", "marker")]);
        }
    }

    pub fn wait_until_armed(&self) {
        self.catch_up();
        wait_until("the policy to be armed", || self.metric("allocguard_armed") == Some(1));
    }

    /// Asserts that `attempt` is refused. Any save of a live kubelet's suspends refusals for a moment, so
    /// an attempt that falls into one is made again, once its finding is out of the way.
    #[track_caller]
    pub fn expect_refusal(&self, attempt: impl Fn() -> bool) {
        for _ in 0..3 {
            self.wait_until_armed();
            let earlier = self.openings().len();
            if attempt() {
                return;
            }
            self.catch_up();
            self.openings()[earlier..].iter().for_each(|finding| drop(self.resolution(finding)));
        }
        panic!("it was never refused");
    }

    /// The rules of all findings opened so far, in order.
    pub fn rules_fired(&self) -> Vec<String> {
        self.catch_up();
        self.openings().iter().map(|finding| finding.text("rule")).collect()
    }

    fn openings(&self) -> Vec<Record> {
        self.all(&[("type", "finding"), ("state", "open"), ("revision", "")])
    }

    /// The same, once any plugin that is away now would have been reported with a `plugin_grace` of 1s.
    /// A listener of the test's own loses its file, and its finding shows that the time has come.
    #[track_caller]
    pub fn expect_lasting_silence(&self) {
        self.expect_silence();
        let path = "/var/lib/kubelet/plugins_registry/clock.sock";
        super::sh("mkdir -p /var/lib/kubelet/plugins_registry");
        let clock = Cgroup::create("/clock");
        let _listener = super::Plugin::start(&clock, &format!("listen {path}"));
        self.wait_for_sockets();
        clock.run(&format!("rm {path}"));
        self.record(&[("rule", "plugin-lost"), ("observed", path)]);
        let others: Vec<_> =
            self.all(&[("type", "finding")]).into_iter().filter(|one| one.text("observed") != path).collect();
        assert!(others.is_empty(), "expected silence, got {others:#?}");
    }

    /// Returns once the agent has looked at the sockets as they are now. `arm` makes it scan.
    pub fn wait_for_sockets(&self) {
        for (command, status) in [("disarm", "disarmed"), ("arm", "armed")] {
            let before = self.all(&[("status", status)]).len();
            super::sh(&format!("allocguard {command}"));
            wait_until("the switch", || self.all(&[("status", status)]).len() > before);
        }
        self.catch_up();
    }

    #[track_caller]
    pub fn expect_silence(&self) {
        self.catch_up();
        let findings: Vec<_> =
            self.all(&[("state", "open")]).iter().map(|finding| finding.0.to_string()).collect();
        assert!(findings.is_empty(), "expected silence, got {findings:#?}");
        let [failures, recoveries] =
            ["journal-failing", "journal-recovered"].map(|one| self.all(&[("status", one)]).len());
        assert!(recoveries <= failures, "the journal has recovered from nothing");
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid().cast_signed()), signal).unwrap();
        if signal == Signal::SIGSTOP {
            wait_until("the agent to stop", || {
                fs::read_to_string(format!("/proc/{}/stat", self.pid())).unwrap().contains(") T ")
            });
        }
    }

    /// Takes the pinned programs whose names begin so off their hooks, as if the kernel skipped each run.
    pub fn skip_hooks(&self, start: &str) {
        let links = || aya::programs::loaded_links().count();
        let (before, pins) = (links(), format!("/sys/fs/bpf/allocguard/*/{start}*"));
        let count = super::sh(&format!("ls {pins} && rm {pins}")).lines().count();
        // A worker thread takes a link off the list first, and off its hook afterwards.
        let is_idle = || try_sh("grep -q '(kworker.*) [RD] ' /proc/[0-9]*/stat").code != 0;
        wait_until("the programs to be detached", || links() <= before - count && is_idle());
    }

    /// Ends it as a service manager would.
    pub fn stop(mut self) {
        self.signal(Signal::SIGTERM);
        self.wait_for_clean_end();
    }

    pub fn wait_for_clean_end(&mut self) {
        assert!(self.process.take().unwrap().wait().unwrap().success());
    }

    pub fn kill(self) {}
}

impl Drop for Agent {
    fn drop(&mut self) {
        if let Some(process) = &mut self.process {
            let _ = process.kill();
            let _ = process.wait();
        }
    }
}
