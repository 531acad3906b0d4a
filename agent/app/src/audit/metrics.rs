//! Prometheus metrics. No label holds text from a workload, so the set of series is bounded.

use std::fmt::Display;

use allocguard_core::model::{Finding, Mode, State};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use super::Body;
use crate::kernel::{Coverage, Status};

type Labels = Vec<(&'static str, String)>;

pub struct Metrics {
    registry: Registry,
    findings_open: Family<Labels, Gauge>,
    findings: Family<Labels, Counter>,
    events: Counter,
    lost: Family<Labels, Counter>,
    capabilities: Family<Labels, Gauge>,
    mode: Family<Labels, Gauge>,
    armed: Gauge,
    workloads: Gauge,
}

fn label(name: &'static str, value: impl Display) -> Labels {
    vec![(name, value.to_string())]
}

impl Metrics {
    pub fn new() -> Self {
        let mut metrics = Self {
            registry: Registry::with_prefix("allocguard"),
            findings_open: Family::default(),
            findings: Family::default(),
            events: Counter::default(),
            lost: Family::default(),
            capabilities: Family::default(),
            mode: Family::default(),
            armed: Gauge::default(),
            workloads: Gauge::default(),
        };
        let registry = &mut metrics.registry;
        registry.register("findings_open", "Findings that are open", metrics.findings_open.clone());
        registry.register("findings", "Findings opened, by the first action taken", metrics.findings.clone());
        registry.register("events", "Changes that were in order", metrics.events.clone());
        registry.register("events_lost", "Events and records lost", metrics.lost.clone());
        registry.register(
            "capability",
            "1 for each kernel capability that is proven",
            metrics.capabilities.clone(),
        );
        registry.register("mode", "1 for the mode that is in effect", metrics.mode.clone());
        registry.register("armed", "1 while the kernel may refuse", metrics.armed.clone());
        registry.register("workloads", "Cgroups that are known as workloads", metrics.workloads.clone());
        for stage in ["kernel", "stdout"] {
            metrics.count_lost(stage, 0);
        }
        metrics
    }

    pub fn count(&self, body: &Body) {
        match body {
            Body::Finding(finding) => self.count_finding(finding),
            Body::Event(_) => drop(self.events.inc()),
            Body::Gap { stage, count, .. } => self.count_lost(stage, *count),
            Body::Agent { coverage, .. } => coverage.iter().for_each(|coverage| self.set_coverage(coverage)),
        }
    }

    fn count_finding(&self, Finding { state, fault, .. }: &Finding) {
        self.findings_open.get_or_create(&label("rule", fault.rule)).inc_by(if *state == State::Open {
            1
        } else {
            -1
        });
        if *state == State::Open {
            self.findings
                .get_or_create(&[label("rule", fault.rule), label("action", fault.action)].concat())
                .inc();
        }
    }

    pub fn count_lost(&self, stage: &str, count: u64) {
        self.lost.get_or_create(&label("stage", stage)).inc_by(count);
    }

    fn set_coverage(&self, coverage: &Coverage) {
        self.capabilities.clear();
        for (capability, status) in coverage {
            self.capabilities
                .get_or_create(&label("capability", capability))
                .set(matches!(status, Status::Proven(_)).into());
        }
    }

    pub fn set_state(&self, mode: Mode, armed: bool, workloads: usize) {
        for candidate in [Mode::Audit, Mode::Repair, Mode::Enforce] {
            self.mode.get_or_create(&label("mode", candidate)).set((candidate == mode).into());
        }
        self.armed.set(armed.into());
        self.workloads.set(workloads.try_into().unwrap_or(i64::MAX));
    }

    pub fn render(&self) -> String {
        let mut text = String::new();
        // Writing to a string cannot fail.
        let _ = prometheus_client::encoding::text::encode(&mut text, &self.registry);
        text
    }
}
