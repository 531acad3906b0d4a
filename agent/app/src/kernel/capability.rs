//! What the kernel side can do on this node.

use std::collections::BTreeMap;
use std::fmt;

use schemars::JsonSchema;
use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Capability {
    CgroupEvents,
    TaskMoves,
    CpusetWrites,
    RuntimeCallers,
    CharDeviceOpens,
    BlockDeviceOpens,
    PassedDevices,
    DeviceDenials,
    DeviceUnbinds,
    /// The kernel notices by itself that a ledger file has changed.
    LedgerSignal,
    CpusetRefusal,
    DeviceRefusal,
    StartHolds,
    SocketEvents,
    SocketRefusal,
    FailedBinds,
    ConfigWrites,
    NriRegistrations,
    NriRefusal,
    InterruptMoves,
    QueueSteering,
    SwitchTracing,
}

#[derive(Clone, Debug, PartialEq, Serialize, JsonSchema)]
#[serde(tag = "status", content = "detail", rename_all = "kebab-case")]
#[schemars(rename = "CapabilityStatus")]
pub enum Status {
    /// It was tried, and worked.
    Proven(String),
    /// Attached, but it could not be tried yet.
    Waiting(String),
    Missing(String),
}

pub type Coverage = BTreeMap<Capability, Status>;

impl Capability {
    /// The capabilities whose hooks are attached only on a node with an NRI socket.
    pub(super) const NRI: [Self; 2] = [Self::NriRegistrations, Self::NriRefusal];

    /// Those that cannot be tried without changing the node, each with that change and with what proves it in the end.
    pub(super) const UNTRIABLE: [(Self, &str, &str); 2] = [
        (Self::DeviceUnbinds, "taking a device from its driver", "unbind"),
        (Self::InterruptMoves, "moving an interrupt", "interrupt's move"),
    ];

    /// What the node loses without it.
    pub fn consequence(self) -> &'static str {
        match self {
            Self::CgroupEvents => "new workloads are found by the next scan, and short ones may be missed",
            Self::TaskMoves => "tasks that are moved between workloads are not noticed",
            Self::CpusetWrites => "wrong cpusets are found by the next scan, without their writer",
            Self::CharDeviceOpens | Self::BlockDeviceOpens => {
                "foreign opens are found only while the device stays open"
            }
            Self::PassedDevices => {
                "a device that is handed to a workload open is found only by the next scan"
            }
            Self::RuntimeCallers => {
                "nobody is named who asks systemd or the runtime for a write, and all updates through the runtime count towards the action limit"
            }
            Self::DeviceDenials => "a revoked device is found only by the next scan",
            Self::DeviceUnbinds => "a device that is unbound or unplugged is found without who did it",
            Self::StartHolds => "a pod that starts before its device plugin is reported, not held",
            Self::SocketEvents => "a lost socket is found by the next scan, without who removed it",
            Self::SocketRefusal => "the takeover of a socket is reported, not refused",
            Self::FailedBinds => "a plugin that lacks a mount may be missed if it exits at once",
            Self::ConfigWrites => {
                "an edit of the kubelet's configuration is found by the next scan, without its writer"
            }
            Self::NriRegistrations => "NRI plugins have no names, so a duplicate is only suspected",
            Self::NriRefusal => "an NRI plugin whose duplicate was ended can connect again",
            Self::InterruptMoves => {
                "an interrupt that is moved onto an exclusive CPU is counted, without who moved it"
            }
            Self::QueueSteering => "steering a workqueue or packets onto an exclusive CPU is not recorded",
            Self::SwitchTracing => "brief intruders stay unattributed",
            Self::LedgerSignal => "nothing is refused",
            Self::CpusetRefusal => "bad writes are repaired, not refused",
            Self::DeviceRefusal => "foreign opens are reported, not refused",
        }
    }
}

impl fmt::Display for Capability {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
