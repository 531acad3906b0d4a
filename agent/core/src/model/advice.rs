//! What an operator should do next about a finding.

use super::{Action, Mode, Rule};

impl Rule {
    /// The short form of its entry in the runbook, after this `action`. `mode` is the one that is configured, if that is known.
    pub fn next_step(self, action: Action, mode: Option<Mode>) -> &'static str {
        let is_mended = matches!(action, Action::Refused | Action::Repaired);
        let would_repair = mode == Some(Mode::Audit);
        match self {
            Self::CpuDoublePin | Self::CpuDrift | Self::MemsDrift => match (is_mended, would_repair) {
                (true, _) => "Stop the writer. The workload has its expected set.",
                (false, true) => "Stop the writer, then restore the expected set or use --mode repair.",
                (false, false) => "Stop the writer, then restore the expected set.",
            },
            Self::CpuIntruded => "Move the intruder off, or set fence = true. See `allocguard top`.",
            Self::CpuOffline => "Bring the CPU back online, or recreate the workload.",
            Self::AffinityNarrowed => {
                "Remove CPUAffinity from the runtime's service, and restart the container."
            }
            Self::EntitlementLost | Self::NumaMisaligned => {
                "Recreate the workload, so that it is admitted anew."
            }
            Self::LedgerConflict => "Recreate one of the two workloads, or drain the node.",
            Self::LedgerUnusable => "Look for a full disk, a hand edit or an API that is down.",
            Self::WriterFight => "Stop what undoes the repairs, or declare shared CPUs in shared_cpus.",
            Self::ActionLimitReached => "Correct the ledger, or if it is right run `allocguard arm`.",
            Self::DeviceMissing => "Check the device and its driver on the host.",
            Self::DeviceMismatch => "Renew any stale CDI spec, and recreate the workload.",
            Self::DeviceNotReady => "Bring the device plugin back, and restart whatever began without it.",
            Self::DeviceRevoked if is_mended => {
                "Access is restored. Find what has rebuilt the device filter."
            }
            Self::DeviceRevoked if would_repair => "Use --mode repair, or restart the container.",
            Self::DeviceRevoked => "Restart the container.",
            Self::DeviceForeign => "Request the device, or list the workload under infrastructure.",
            Self::DeviceUnhealthy => "Read the device plugin's log, and move the workload.",
            Self::DeviceUnusable => "Remove what the message names as being in the way.",
            Self::NriDuplicate => "Restart the plugin, or stop one copy of it.",
            Self::PluginLost => "Restart the plugin, and recreate what started without it.",
            Self::SocketCollision => "Give each plugin a socket of its own, or stop one.",
            Self::MountMissing => "Replace the plugin's allocation or pod.",
            Self::ConfigDrift => "Revert the edit, or restart the kubelet as the message says.",
            Self::TopologyStale => "Restart the topology exporter, or for a rejected pod the scheduler.",
            Self::TopologyChanged => "Restart the topology-aware scheduler.",
        }
    }
}
