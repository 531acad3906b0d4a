//! The guests that the tests run in, and the parts that a run is split into.

use std::fmt;

use clap::ValueEnum;

use crate::dist::Arch;
use crate::lab::{Cgroups, Contents, Kernel, Machine, Node, Orchestrator, Special};
use crate::packages::conda;

pub const OLD_KUBELET: Orchestrator = Orchestrator::Kubelet(conda::KUBELET_OLD.version);
pub const OLD_NOMAD: Orchestrator = Orchestrator::Nomad(conda::NOMAD_OLD.version);
pub const SPECIALS: [Special; 3] = [Special::Iommu, Special::BootedDisarmed, Special::Isolated];

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Part {
    /// Format, lints, the chart, and all tests that need no guest
    Checks,
    /// The small guests
    Kernels,
    /// All guests on the PREEMPT_RT kernel
    RealTime,
    /// The small guests on arm64
    Arm64,
    Kubernetes,
    Nomad,
    /// Docker, Podman, Slurm and libvirt
    Hosts,
}

impl Part {
    pub fn of(machine: &Machine) -> Self {
        match machine.node.map(|node| node.orchestrator) {
            _ if machine.kernel == Kernel::REAL_TIME => Self::RealTime,
            _ if machine.kernel.arch() == Arch::Arm64 => Self::Arm64,
            None => Self::Kernels,
            Some(Orchestrator::Kubelet(_)) => Self::Kubernetes,
            Some(Orchestrator::Nomad(_)) => Self::Nomad,
            Some(Orchestrator::Host(_)) => Self::Hosts,
        }
    }
}

/// As `--part` takes it.
impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

pub fn machines(is_full: bool) -> Vec<Machine> {
    let mut machines = vec![
        Machine::SMALL,
        Machine::NODE,
        Machine::NOMAD,
        Machine::HOST,
        Machine::REAL_TIME_NODE,
        Machine::TWO_NODES,
    ];
    if is_full {
        for kernel in [Kernel::V5_10, Kernel::V6_1, Kernel::V6_12, Kernel::NEWEST, Kernel::REAL_TIME] {
            let variants = [true, false].map(|bpf_lsm| Machine { kernel, bpf_lsm, ..Machine::SMALL });
            machines.extend(variants.into_iter().filter(|machine| *machine != Machine::SMALL));
        }
        // Debian builds its later kernels without the v1 cpuset controller.
        let v1 = |kernel| Machine { kernel, cgroups: Cgroups::V1, ..Machine::SMALL };
        let old = Node { orchestrator: OLD_KUBELET, cgroup_driver: "cgroupfs", ..Node::USUAL };
        let crun = Node { runtime: "crun", ..Node::USUAL };
        let nomad = |orchestrator, cgroup_driver| Some(Node { orchestrator, cgroup_driver, ..Node::NOMAD });
        machines.extend([
            Machine { kernel: Kernel::ARM64, ..Machine::SMALL },
            Machine { kernel: Kernel::ARM64, bpf_lsm: false, ..Machine::SMALL },
            Machine { kernel: Kernel::OLD_ARM64, ..Machine::SMALL },
            v1(Kernel::V5_10),
            v1(Kernel::V6_1),
            Machine { node: Some(old), ..v1(Kernel::V6_1) },
            Machine { node: Some(crun), bpf_lsm: false, ..Machine::NODE },
            Machine {
                node: Some(Node { contents: Contents::WithContainerd2, ..Node::USUAL }),
                ..Machine::NODE
            },
            Machine { bpf_lsm: false, ..Machine::REAL_TIME_NODE },
            Machine { node: nomad(Node::NOMAD.orchestrator, "cgroupfs"), bpf_lsm: false, ..Machine::NOMAD },
            Machine { node: nomad(Node::NOMAD.orchestrator, "cgroupfs"), ..v1(Kernel::V6_1) },
            Machine { node: nomad(OLD_NOMAD, "systemd"), ..Machine::NOMAD },
            Machine { node: nomad(OLD_NOMAD, "cgroupfs"), ..v1(Kernel::V6_1) },
        ]);
    }
    let small = machines.iter().filter(|machine| machine.node.is_none());
    let special =
        small.flat_map(|machine| SPECIALS.map(|special| Machine { special: Some(special), ..*machine }));
    machines.extend(special.collect::<Vec<_>>());
    machines
}
