//! What allocguard says. The serialised names are a public interface.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Actor, WorkloadName};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Rule {
    CpuDoublePin,
    CpuDrift,
    MemsDrift,
    CpuOffline,
    AffinityNarrowed,
    EntitlementLost,
    LedgerConflict,
    LedgerUnusable,
    WriterFight,
    ActionLimitReached,
    DeviceMissing,
    DeviceMismatch,
    DeviceNotReady,
    DeviceRevoked,
    DeviceForeign,
    DeviceUnhealthy,
    DeviceUnusable,
    NriDuplicate,
    PluginLost,
    SocketCollision,
    MountMissing,
    ConfigDrift,
    TopologyStale,
    TopologyChanged,
    NumaMisaligned,
    CpuIntruded,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Subject {
    Cpu,
    Memory,
    Device,
    Ledger,
    Plugin,
    Config,
    Isolation,
}

impl Rule {
    pub fn subject(self) -> Subject {
        match self {
            Self::MemsDrift => Subject::Memory,
            Self::DeviceMissing
            | Self::DeviceMismatch
            | Self::DeviceNotReady
            | Self::DeviceRevoked
            | Self::DeviceUnhealthy
            | Self::DeviceUnusable
            | Self::DeviceForeign => Subject::Device,
            Self::LedgerConflict | Self::LedgerUnusable | Self::ActionLimitReached => Subject::Ledger,
            Self::NriDuplicate | Self::PluginLost | Self::SocketCollision | Self::MountMissing => {
                Subject::Plugin
            }
            Self::ConfigDrift | Self::TopologyStale | Self::TopologyChanged | Self::NumaMisaligned => {
                Subject::Config
            }
            Self::CpuIntruded => Subject::Isolation,
            _ => Subject::Cpu,
        }
    }

    pub fn severity(self) -> Severity {
        match self {
            Self::AffinityNarrowed | Self::TopologyChanged => Severity::Info,
            Self::ConfigDrift | Self::TopologyStale | Self::NumaMisaligned => Severity::Warning,
            Self::CpuDrift | Self::MemsDrift | Self::LedgerUnusable | Self::WriterFight => Severity::Warning,
            Self::PluginLost | Self::SocketCollision | Self::ActionLimitReached => Severity::Warning,
            Self::DeviceUnhealthy | Self::CpuIntruded => Severity::Warning,
            _ => Severity::Critical,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Severity {
    Info,
    Warning,
    Critical,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Action {
    None,
    Refused,
    Repaired,
    Held,
    WouldRefuse,
    WouldRepair,
    WouldHold,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum State {
    Open,
    Resolved,
}

/// A broken promise, as a rule describes it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Fault {
    pub rule: Rule,
    pub severity: Severity,
    pub action: Action,
    pub message: String,
    /// The workload whose cgroup is wrong, or that opened the device.
    pub workload: Option<Arc<WorkloadName>>,
    /// The second party: the rightful owner.
    pub other: Option<Arc<WorkloadName>>,
    pub actor: Option<Actor>,
    pub expected: Option<String>,
    pub observed: Option<String>,
    /// When a hold ends at the latest, in RFC 3339.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub until: Option<String>,
    /// How long an intruder had kept the owner waiting, in the ten seconds before it was reported.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stolen_ms: Option<u64>,
    /// Tells apart faults of one rule and one workload: the owner, the device or the file. It is part of the
    /// finding's key, so a rule keeps its spelling.
    #[serde(skip)]
    pub about: String,
}

impl Fault {
    pub fn new(rule: Rule, message: String) -> Self {
        Self {
            rule,
            severity: rule.severity(),
            action: Action::None,
            message,
            workload: None,
            other: None,
            actor: None,
            expected: None,
            observed: None,
            until: None,
            stolen_ms: None,
            about: String::new(),
        }
    }

    pub fn of(self, workload: &Arc<WorkloadName>) -> Self {
        Self { workload: Some(workload.clone()), ..self }
    }

    pub fn against(self, other: &Arc<WorkloadName>) -> Self {
        Self { other: Some(other.clone()), ..self }
    }

    pub fn by(self, actor: Option<&Actor>) -> Self {
        Self { actor: actor.cloned(), ..self }
    }

    pub fn about(self, about: impl ToString) -> Self {
        Self { about: about.to_string(), ..self }
    }

    pub fn comparing(self, expected: impl ToString, observed: impl ToString) -> Self {
        Self { expected: Some(expected.to_string()), observed: Some(observed.to_string()), ..self }
    }

    pub fn with_severity(self, severity: Severity) -> Self {
        Self { severity, ..self }
    }

    pub fn with_action(self, action: Action) -> Self {
        Self { action, ..self }
    }
}

/// How a text that may be absent is spelt in what a finding's key is made from.
pub fn optional_in_key(text: Option<&str>) -> String {
    text.map_or_else(|| "None".to_owned(), |text| format!("Some({text:?})"))
}

/// A fault over its life: opened once, counted, and resolved.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Finding {
    pub id: String,
    /// The same each time that this fault comes back.
    pub key: String,
    pub state: State,
    #[serde(flatten)]
    pub fault: Fault,
    pub count: u64,
    /// How often it has been recorded again while open, because its facts had changed.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub revision: u64,
    /// How often each action was taken, or would have been.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub actions: BTreeMap<Action, u64>,
    /// When the fault began, or was first seen, in RFC 3339.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub since: Option<String>,
    /// How long the fault lasted. Only a resolved finding has it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub duration_ms: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ended_by: Option<Ending>,
    /// Whose write ended it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restorer: Option<Actor>,
}

/// What ended a fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Ending {
    /// allocguard refused it, so it never took effect.
    Refusal,
    Repair,
    /// Someone else wrote a value that is in order.
    Write,
    /// The value stayed, and the ledger or the other workloads changed.
    AllocationChange,
    WorkloadEnd,
    /// A later look no longer found it.
    Recovery,
    /// The next agent did not find it again, so its duration is an upper bound.
    Unseen,
}

fn is_zero(number: &u64) -> bool {
    *number == 0
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum EventKind {
    CpusetWrite,
    TaskMove,
    DeviceOpen,
    /// Part of an allocation cannot be checked.
    DeviceUnchecked,
    /// A new exclusive workload shared its CPUs until the others were moved off.
    SharedWindow,
    /// allocguard moved a shared workload ahead of the kubelet, or undid that.
    PoolApplied,
    /// A repair changed one file, or one property of a unit.
    RepairWrite,
    /// An interrupt, a workqueue or packet processing was steered onto an exclusive CPU.
    WorkSteered,
    /// The fence changed one setting of the host, or put it back.
    FenceWrite,
    /// Part of the host's work cannot be kept off exclusive CPUs.
    FenceDeclined,
    NriRegistered,
    /// allocguard ended a duplicate connection.
    NriEnded,
    /// Something other than the ledger's authority places containers, so cpusets are not judged.
    CpusetsUnchecked,
    /// A running task's processes are in no cgroup that is judged.
    TaskUnchecked,
    /// No cgroup is what an entry of the ledger file names.
    EntryUnchecked,
    /// Part of the configuration or of the Kubernetes API is out of reach.
    SetupUnchecked,
    /// An authority or its runtime has stopped answering.
    AuthoritySilent,
    /// It answers again, after `duration_ms`.
    AuthorityBack,
}

/// A change that is in order.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Event {
    pub event: EventKind,
    pub message: String,
    pub workload: Option<Arc<WorkloadName>>,
    pub actor: Option<Actor>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cgroup: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub file: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed: Option<String>,
    /// What the file held before.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub previous: Option<String>,
    /// 0 for success.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub errno: Option<i32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub duration_ms: Option<u64>,
    /// It happened before the agent's start, under a ledger that is not known, so it need not have been in order.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unjudged: bool,
}

impl EventKind {
    /// Whether it says that something is out of reach, as opposed to recording a change.
    pub fn is_about_coverage(self) -> bool {
        matches!(
            self,
            Self::DeviceUnchecked
                | Self::CpusetsUnchecked
                | Self::TaskUnchecked
                | Self::EntryUnchecked
                | Self::SetupUnchecked
                | Self::AuthoritySilent
                | Self::AuthorityBack
        )
    }
}

impl Event {
    pub fn new(event: EventKind, message: String, workload: Option<&Arc<WorkloadName>>) -> Self {
        let workload = workload.cloned();
        Self {
            event,
            message,
            workload,
            actor: None,
            cgroup: None,
            file: None,
            observed: None,
            previous: None,
            errno: None,
            duration_ms: None,
            unjudged: false,
        }
    }
}

/// These print as they are serialised.
macro_rules! display_as_serialised {
    ($($name:ty),*) => {$(
        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.serialize(f)
            }
        }
    )*};
}
display_as_serialised!(Rule, Severity, Action, super::Mode, super::IntruderKind);
