//! Whether a kubelet would start from a configuration, with the drop-ins, flags and checkpoints given beside it.

use allocguard_core::model::{Config, CpuSet, Key, SavedPolicy};
use allocguard_core::obstacles_to_start;
use serde::Serialize;
use serde_json::{Value, json};

use super::concerns::{Concern, Effect};
use super::validation::Merged;
use super::{Configuration, Extent, merge};
use crate::authorities::kubelet::checkpoint::{Checkpoint, Checksum, CpuState, MemoryState};
use crate::authorities::kubelet::config::Document;
use crate::cli::inspect::{Content, Report, double_owners};

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    Starts,
    Fails,
    Unknown,
}

#[derive(Serialize)]
pub struct Start {
    pub verdict: Verdict,
    /// The drop-ins, flags and checkpoints that were taken with the configuration.
    pub with: Vec<String>,
    /// Why it fails, or why that is not known.
    pub reasons: Vec<String>,
    pub assumptions: Vec<String>,
}

/// What is known so far of one kubelet's start.
#[derive(Default)]
struct Trial {
    config: Config,
    obstacles: Vec<String>,
    doubts: Vec<String>,
    assumptions: Vec<String>,
}

fn configuration(report: &Report) -> Option<&Configuration> {
    if let Some(Content::KubeletConfiguration(found)) = &report.content { Some(found) } else { None }
}

fn checkpoint(report: &Report) -> Option<&Checkpoint> {
    if let Some(Content::Checkpoint(found)) = &report.content { Some(found) } else { None }
}

fn is_overlay(report: &Report) -> bool {
    configuration(report).is_some_and(|found| matches!(found.extent, Extent::DropIn | Extent::Flags))
}

/// Each configuration is another kubelet's, while drop-ins, flags and checkpoints go with all of them.
pub fn judge(reports: &mut [Report], online: Option<&CpuSet>) {
    let places = |is_wanted: fn(&Report) -> bool| {
        (0..reports.len()).filter(|at| is_wanted(&reports[*at])).collect::<Vec<_>>()
    };
    let mut bases = places(|report| configuration(report).is_some() && !is_overlay(report));
    if bases.is_empty() {
        bases.extend(places(is_overlay).first());
    }
    for at in bases {
        let Some((concerns, start)) = try_start(&reports[at], reports, online) else { continue };
        let has_checkpoints = reports.iter().any(|report| checkpoint(report).is_some());
        let Report { content: Some(Content::KubeletConfiguration(found)), error, .. } = &mut reports[at]
        else {
            continue;
        };
        let failure = start.reasons.first().filter(|_| start.verdict == Verdict::Fails);
        *error = error.take().or(failure.map(|reason| format!("the kubelet will not start: {reason}")));
        found.start = (has_checkpoints || start.verdict == Verdict::Fails).then_some(start);
        found.warnings.extend(concerns);
        // What is rejected is among the reasons, and need not be said twice.
        found.warnings.retain(|concern| concern.effect != Effect::Rejected);
    }
}

/// Also returns what is wrong with the merged settings.
fn try_start(base: &Report, all: &[Report], online: Option<&CpuSet>) -> Option<(Vec<Concern>, Start)> {
    let own = configuration(base)?;
    let is_running = own.source.is_running;
    let overlays: Vec<_> =
        all.iter().filter(|other| is_overlay(other) && !std::ptr::eq(*other, base) && !is_running).collect();
    let layers: Vec<_> =
        [own].into_iter().chain(overlays.iter().filter_map(|report| configuration(report))).collect();
    let document = merge(&Vec::from_iter(layers.iter().map(|layer| &layer.source)));
    let mut trial = Trial::new(&document, own.extent);
    let concerns = Merged { document: &document, settings: &trial.config.on_disk, is_running }.concerns();
    if !is_running {
        trial.assumptions.push("no other flag or drop-in changes these settings".to_owned());
    }
    let checkpoints: Vec<_> = all.iter().filter_map(|report| Some((report, checkpoint(report)?))).collect();
    trial.add_checkpoints(&checkpoints);
    trial.apply_rules(online);
    for concern in layers.iter().flat_map(|layer| &layer.warnings).chain(&concerns) {
        match concern.effect {
            Effect::Rejected => trial.obstacles.push(concern.text.clone()),
            Effect::Doubtful => trial.doubts.push(concern.text.clone()),
            Effect::Ignored => {}
        }
    }
    let unread = all.iter().filter(|report| report.content.is_none());
    trial.doubts.extend(unread.map(|report| format!("{} could not be read", report.place())));
    let with = overlays
        .into_iter()
        .chain(checkpoints.iter().map(|(report, _)| *report))
        .map(Report::place)
        .collect();
    Some((concerns, trial.conclude(with)))
}

/// The `reservedMemory` that the checkpoint was made under, in the spelling that settings are compared in.
fn earlier_reservation(state: &MemoryState) -> Option<String> {
    let one =
        |((node, kind), bytes): (&(u32, String), &u64)| json!({"numaNode": node, "limits": {kind: bytes}});
    let document =
        Document::from_value(json!({"reservedMemory": state.reserved.iter().map(one).collect::<Value>()}));
    Some(document.settings().remove(&Key::ReservedMemory)?.value).filter(|value| !value.is_empty())
}

impl Trial {
    fn new(document: &Document, extent: Extent) -> Self {
        let config = Config { on_disk: document.settings(), is_untried: true, ..Config::default() };
        let mut trial = Self { config, ..Self::default() };
        if extent == Extent::Whole {
            trial.config.memory_totals = document.memory_totals();
        } else {
            trial.config.on_disk.retain(|_, setting| setting.file.is_some());
            trial.doubts.push("nothing here stops it, but this is only part of its configuration".to_owned());
        }
        trial
    }

    fn value(&self, key: Key) -> Option<&str> {
        Some(&self.config.on_disk.get(&key)?.value)
    }

    fn add_checkpoints(&mut self, checkpoints: &[(&Report, &Checkpoint)]) {
        for (report, checkpoint) in checkpoints {
            let kind = std::mem::discriminant(*checkpoint);
            if checkpoints.iter().filter(|(_, other)| std::mem::discriminant(*other) == kind).count() > 1 {
                self.doubts.push(format!(
                    "{} is one of several checkpoints of its kind, and was left out",
                    report.place()
                ));
                continue;
            }
            let saved = |file: &str, policy: &String| {
                Some(SavedPolicy { file: file.to_owned(), policy: policy.clone() })
            };
            match checkpoint {
                Checkpoint::Cpu(state) => {
                    self.config.cpu_checkpoint = saved("cpu_manager_state", &state.policy);
                    self.add_cpus(state);
                }
                Checkpoint::Memory(state) => {
                    self.config.memory_checkpoint = saved("memory_manager_state", &state.policy);
                    self.config
                        .running
                        .extend(earlier_reservation(state).map(|value| (Key::ReservedMemory, value)));
                    if state.policy == "Static" {
                        self.assumptions.push(
                            "the node has the memory and huge pages that its checkpoint lists".to_owned(),
                        );
                    }
                }
                // The kubelet logs a device checkpoint that it cannot read, and goes on.
                Checkpoint::Device(_) => continue,
                Checkpoint::Dra(_) => {}
            }
            if checkpoint.checksum() == Checksum::Invalid {
                self.obstacles.push(format!("the checksum of {} is wrong; unless only this copy was edited, drain the node and delete that file", report.place()));
            }
        }
        if !checkpoints.is_empty() {
            self.assumptions.push("it finds these checkpoints and no others".to_owned());
        }
    }

    fn add_cpus(&mut self, state: &CpuState) {
        self.config.saved_cpus =
            Some((state.shared_cpus.clone(), state.all_cpus())).filter(|(_, all)| !all.is_empty());
        if state.policy == "static" {
            let overlap = double_owners::in_checkpoints_pool(state);
            self.obstacles.extend(overlap.map(|overlap| {
                format!(
                    "its checkpoint is unsound, as {overlap}; drain the node and delete cpu_manager_state"
                )
            }));
        }
    }

    /// Without the node's own list, the online CPUs are taken to be numbered with no gap.
    fn apply_rules(&mut self, online: Option<&CpuSet>) {
        let obstacles = |online: &CpuSet| obstacles_to_start(&self.config, online);
        let (None, Some((_, saved))) = (online, &self.config.saved_cpus) else {
            return self.obstacles.extend(obstacles(online.unwrap_or(&CpuSet::default())));
        };
        let named =
            saved | &self.value(Key::ReservedCpus).and_then(|cpus| cpus.parse().ok()).unwrap_or_default();
        let gapless = CpuSet::from_members(0..=u64::from(named.last().unwrap_or(0))).unwrap_or_default();
        let found = obstacles(&gapless);
        if !found.is_empty() && obstacles(&named).is_empty() {
            let gaps = &gapless - &named;
            self.doubts.push(format!(
                "its checkpoint lacks CPUs {gaps}, so it starts only if those are offline; give --online-cpus"
            ));
        } else {
            self.assumptions.push(format!("CPUs {gapless} are online, since --online-cpus was not given"));
            self.obstacles.extend(found);
        }
    }

    fn conclude(self, with: Vec<String>) -> Start {
        let (verdict, reasons) = match (self.obstacles.is_empty(), self.doubts.is_empty()) {
            (false, _) => (Verdict::Fails, self.obstacles),
            (true, false) => (Verdict::Unknown, self.doubts),
            (true, true) => (Verdict::Starts, Vec::new()),
        };
        Start { verdict, with, reasons, assumptions: self.assumptions }
    }
}
