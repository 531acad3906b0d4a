//! Prometheus metrics. No label holds text from a workload, so the set of series is bounded.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use allocguard_core::engine::Engine;
use allocguard_core::model::{Action, Finding, IntruderKind, Mode, Severity, State};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};

use super::losses::Stage;
use super::sinks::Progress;
use super::{Body, Silences};
use crate::host::clock;
use crate::kernel::{Coverage, Status};

type Labels = Vec<(&'static str, String)>;

const ACTIONS: [Action; 6] = [
    Action::Refused,
    Action::Repaired,
    Action::Held,
    Action::WouldRefuse,
    Action::WouldRepair,
    Action::WouldHold,
];

pub struct Metrics {
    registry: Registry,
    findings_open: Family<Labels, Gauge>,
    findings_silenced: Gauge,
    findings: Family<Labels, Counter>,
    unsilenced: Family<Labels, Counter>,
    actions: Family<Labels, Counter>,
    events: Counter,
    quiet_writes: Counter,
    stolen: Family<Labels, Counter<f64, AtomicU64>>,
    lost: Family<Labels, Counter>,
    skips: Family<Labels, Counter>,
    capabilities: Family<Labels, Gauge>,
    mode: Family<Labels, Gauge>,
    armed: Gauge,
    disarmed: Gauge,
    braked: Gauge,
    maintenance: Gauge,
    info: Family<Labels, Gauge>,
    workloads: Gauge,
    ledger_age: Gauge<f64, AtomicU64>,
    /// In milliseconds since the boot. The age follows from it at each scrape, so that it also grows while the loop is stuck.
    ledger_confirmed_at: AtomicU64,
    ledger_trusted: Family<Labels, Gauge>,
    write_to_record: Histogram,
    write_to_repair: Histogram,
    journal_writable: Gauge,
    sink_lag: Family<Labels, Gauge>,
}

fn label(name: &'static str, value: impl Display) -> Labels {
    vec![(name, value.to_string())]
}

fn add<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
    registry.register(name, help, metric.clone());
    metric
}

impl Metrics {
    pub fn new() -> Self {
        let mut registry = Registry::with_prefix("allocguard");
        let (all, latency) = (&mut registry, || Histogram::new(exponential_buckets(0.000_125, 2.0, 16)));
        let metrics = Self {
            findings_open: add(
                all,
                "findings_open",
                "Findings that are open and not silenced",
                Family::default(),
            ),
            findings_silenced: add(
                all,
                "findings_silenced",
                "Findings that are open and silenced",
                Gauge::default(),
            ),
            findings: add(all, "findings", "Findings opened, by the first action taken", Family::default()),
            unsilenced: add(
                all,
                "findings_unsilenced",
                "Findings opened that no silence covered",
                Family::default(),
            ),
            actions: add(all, "actions", "Refusals, repairs and holds, taken or not", Family::default()),
            events: add(all, "events", "Changes that were in order", Counter::default()),
            quiet_writes: add(
                all,
                "quiet_writes",
                "Cpuset writes that changed nothing or concerned nobody",
                Counter::default(),
            ),
            stolen: add(
                all,
                "stolen_seconds",
                "Time that others than its owner took on an exclusive CPU",
                Family::default(),
            ),
            lost: add(all, "events_lost", "Events and records lost", Family::default()),
            skips: add(all, "hook_skips", "Runs of a hook that the kernel left out", Family::default()),
            capabilities: add(
                all,
                "capability",
                "1 for each kernel capability that works",
                Family::default(),
            ),
            mode: add(all, "mode", "1 for the mode that is in effect", Family::default()),
            armed: add(all, "armed", "1 while the kernel may refuse", Gauge::default()),
            disarmed: add(all, "disarmed", "1 while refusals and repairs are suspended", Gauge::default()),
            braked: add(all, "braked", "1 while the brake holds any part of a ledger", Gauge::default()),
            info: add(all, "info", "1, with the node's name and the version", Family::default()),
            maintenance: add(all, "maintenance", "1 while the node is in maintenance", Gauge::default()),
            workloads: add(all, "workloads", "Cgroups that are known as workloads", Gauge::default()),
            ledger_age: add(
                all,
                "ledger_age_seconds",
                "Time since the ledger was last confirmed",
                Gauge::default(),
            ),
            ledger_confirmed_at: AtomicU64::default(),
            ledger_trusted: add(
                all,
                "ledger_trusted",
                "1 for each part of the ledger that is believed",
                Family::default(),
            ),
            write_to_record: add(
                all,
                "write_to_record_seconds",
                "From a cpuset write to its round's records",
                latency(),
            ),
            write_to_repair: add(
                all,
                "write_to_repair_seconds",
                "From a bad write to its repair, read back",
                latency(),
            ),
            journal_writable: add(
                all,
                "journal_writable",
                "1 while the journal can be written",
                Gauge::default(),
            ),
            sink_lag: add(all, "sink_lag_records", "Records that a sink has yet to take", Family::default()),
            registry,
        };
        // A counter that first appears above zero shows no rise.
        Stage::NAMES.iter().for_each(|stage| drop(metrics.lost.get_or_create(&label("stage", stage))));
        ACTIONS.iter().for_each(|action| drop(metrics.actions.get_or_create(&label("action", action))));
        for severity in [Severity::Info, Severity::Warning, Severity::Critical] {
            drop(metrics.unsilenced.get_or_create(&label("severity", severity)));
        }
        metrics
    }

    pub fn name_node(&self, node: &str) {
        // As Kubernetes spells it.
        let node = String::from_iter(
            node.to_lowercase()
                .chars()
                .filter(|letter| letter.is_ascii_alphanumeric() || ".-_".contains(*letter)),
        );
        self.info
            .get_or_create(&[label("node", node), label("version", env!("CARGO_PKG_VERSION"))].concat())
            .set(1);
    }

    pub fn count(&self, body: &Body) {
        match body {
            Body::Finding { finding, silenced_by }
                if finding.state == State::Open && finding.revision == 0 =>
            {
                let labels =
                    [label("rule", finding.fault.rule), label("action", finding.fault.action)].concat();
                self.findings.get_or_create(&labels).inc();
                self.unsilenced
                    .get_or_create(&label("severity", finding.fault.severity))
                    .inc_by(silenced_by.is_none().into());
            }
            Body::Finding { .. } => {}
            Body::Event(_) => drop(self.events.inc()),
            Body::Gap { stage, count, .. } => {
                self.lost.get_or_create(&label("stage", stage)).inc_by(*count);
            }
            Body::Agent { coverage, .. } => coverage.iter().for_each(|coverage| self.set_coverage(coverage)),
        }
    }

    pub fn count_quiet_writes(&self, count: u64) {
        self.quiet_writes.inc_by(count);
    }

    pub fn count_stolen(&self, stolen: impl Iterator<Item = (u32, IntruderKind, Duration)>) {
        for (cpu, kind, time) in stolen {
            self.stolen
                .get_or_create(&[label("cpu", cpu), label("kind", kind)].concat())
                .inc_by(time.as_secs_f64());
        }
    }

    pub fn count_skips(&self, skips: impl Iterator<Item = (&'static str, u64)>) {
        for (program, runs) in skips {
            self.skips.get_or_create(&label("program", program)).inc_by(runs);
        }
    }

    /// One that cannot be tried yet is neither proven nor missing, and has no series.
    fn set_coverage(&self, coverage: &Coverage) {
        self.capabilities.clear();
        self.capabilities.get_or_create(&label("capability", "ebpf")).set((!coverage.is_empty()).into());
        for (capability, status) in
            coverage.iter().filter(|(_, status)| !matches!(status, Status::Waiting(_)))
        {
            self.capabilities
                .get_or_create(&label("capability", capability))
                .set(matches!(status, Status::Proven(_)).into());
        }
    }

    /// `counted` is how many of the engine's actions are in the metric already.
    pub fn set_engine(&self, engine: &Engine, silences: &Silences, counted: &mut BTreeMap<Action, u64>) {
        for mode in [Mode::Audit, Mode::Repair, Mode::Enforce] {
            self.mode.get_or_create(&label("mode", mode)).set((mode == engine.mode()).into());
        }
        self.set_findings(engine.open_findings(), silences);
        for (action, total) in engine.actions().iter().filter(|(action, _)| ACTIONS.contains(action)) {
            let new = total.saturating_sub(counted.insert(*action, *total).unwrap_or(0));
            self.actions.get_or_create(&label("action", action)).inc_by(new);
        }
        for (part, is_trusted) in engine.ledger_parts() {
            self.ledger_trusted.get_or_create(&label("part", part)).set(is_trusted.into());
        }
        self.ledger_confirmed_at.store(engine.confirmed_at().unwrap_or_default().as_millis() as u64, Relaxed);
        self.braked.set((!engine.held_by_the_brake().is_empty()).into());
        self.maintenance.set(silences.maintenance().is_some().into());
    }

    /// This follows each round and labels are dear, so the findings are counted first.
    fn set_findings<'a>(&self, findings: impl Iterator<Item = &'a Finding>, silences: &Silences) {
        let in_force: Vec<_> = silences.in_force().collect();
        let (mut open, mut silenced) = (BTreeMap::new(), 0);
        for finding in findings {
            if in_force.iter().any(|silence| silence.covers(finding)) {
                silenced += 1;
            } else {
                *open.entry((finding.fault.rule, finding.fault.severity)).or_default() += 1;
            }
        }
        self.findings_silenced.set(silenced);
        self.findings_open.clear();
        for ((rule, severity), count) in open {
            let labels = [label("rule", rule), label("severity", severity)].concat();
            self.findings_open.get_or_create(&labels).set(count);
        }
    }

    pub fn set_kernel(&self, armed: bool, disarmed: bool, workloads: usize) {
        self.disarmed.set(disarmed.into());
        self.armed.set(armed.into());
        self.workloads.set(workloads.try_into().unwrap_or(i64::MAX));
    }

    pub fn set_delivery<'a>(
        &self,
        is_writable: bool,
        newest: u64,
        sinks: impl Iterator<Item = (&'a str, Progress)>,
    ) {
        self.journal_writable.set(is_writable.into());
        self.sink_lag.clear();
        for (name, progress) in sinks {
            self.sink_lag
                .get_or_create(&label("sink", name))
                .set(newest.saturating_sub(progress.cursor).cast_signed());
        }
    }

    pub fn observe(
        &self,
        to_record: impl Iterator<Item = Duration>,
        to_repair: impl Iterator<Item = Duration>,
    ) {
        to_record.for_each(|time| self.write_to_record.observe(time.as_secs_f64()));
        to_repair.for_each(|time| self.write_to_repair.observe(time.as_secs_f64()));
    }

    pub fn render(&self) -> String {
        let confirmed_at = Duration::from_millis(self.ledger_confirmed_at.load(Relaxed));
        self.ledger_age.set(clock::now().saturating_sub(confirmed_at).as_secs_f64());
        let mut text = String::new();
        // Writing to a string cannot fail.
        let _ = prometheus_client::encoding::text::encode(&mut text, &self.registry);
        text
    }
}
