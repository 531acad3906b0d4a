//! The list of scenarios. `kernel` ones run in the small guest, `node` ones beside a real kubelet,
//! `nomad` ones beside a real Nomad, and `host` ones beside Docker, Podman, Slurm and libvirt.

/// What a scenario needs of its guest. `cargo xtask test` reads these by name.
#[derive(Clone, Copy, Debug)]
pub enum Need {
    Node,
    /// The node guest with the newest kubelet, systemd's cgroup driver and runc.
    UsualNode,
    /// The node guest with kubelet 1.23.
    OldNode,
    /// The usual node on Debian's PREEMPT_RT kernel.
    RealTimeNode,
    /// With `--full`, it also runs on that kernel, with and without BPF LSM.
    AlsoRealTime,
    /// With `--full`, it also runs on arm64, with and without BPF LSM.
    AlsoArm64,
    /// A small guest with Linux 6.1 on arm64.
    OldArm64,
    Nomad,
    /// The newest Nomad on cgroup v2, with Docker on systemd's cgroup driver.
    UsualNomad,
    /// Any guest with the newest Nomad.
    NewNomad,
    /// Nomad 1.6.
    OldNomad,
    /// The guest with Docker, Podman, Slurm and libvirt.
    Host,
    CgroupV2,
    /// A small guest with a virtual IOMMU.
    Iommu,
    /// A small guest with `allocguard.disarm` among its boot arguments.
    BootedDisarmed,
    /// A small guest with CPUs 2-3 under `isolcpus` and `nohz_full`.
    Isolated,
    /// A second node, at the end of a private link.
    Linked,
    /// Linux 6.12 or later.
    NewKernel,
    /// The image, the packages and the chart.
    Packages,
    /// The last release, as `allocguard-released`.
    Released,
    /// Left out unless `--full` or its name asks for it.
    Long,
}

pub struct Scenario {
    path: &'static str,
    pub needs: &'static [Need],
    pub run: fn(),
}

impl Scenario {
    pub fn name(&self) -> &'static str {
        self.path.trim_start_matches("allocguard_tests::scenarios::")
    }
}

/// Declares a module's scenarios, each with what it needs.
macro_rules! scenarios {
    ($($name:ident $([$($need:ident),*])?),* $(,)?) => {
        pub const ALL: &[$crate::scenarios::Scenario] = &[$($crate::scenarios::Scenario {
            path: concat!(module_path!(), "::", stringify!($name)),
            needs: &[$($($crate::scenarios::Need::$need),*)?],
            run: $name,
        }),*];
    };
}

mod kernel {
    pub mod answers;
    pub mod audit_log;
    pub mod brake;
    pub mod commands;
    pub mod config;
    pub mod container;
    pub mod cpusets;
    pub mod device_faults;
    pub mod device_owners;
    pub mod device_reach;
    pub mod devices;
    pub mod distributions;
    pub mod fence;
    pub mod gpus;
    pub mod graces;
    pub mod holds;
    pub mod isolation;
    pub mod journal;
    pub mod kubelet_files;
    pub mod lifecycle;
    pub mod limits;
    pub mod nri;
    pub mod patrols;
    pub mod pci;
    pub mod placing;
    pub mod repair;
    pub mod sockets;
    pub mod staleness;
    pub mod stress;
    pub mod upgrade;
    pub mod vendors;
    pub mod ways_round;
}

mod node {
    pub mod api_pods;
    pub mod audit_log;
    pub mod config;
    pub mod csi;
    pub mod devices;
    pub mod dra;
    pub mod helm;
    pub mod holds;
    pub mod host_logs;
    pub mod isolation;
    pub mod koordinator;
    pub mod main_job;
    pub mod never_wrong;
    pub mod nri;
    pub mod numa;
    pub mod packages;
    pub mod placers;
    pub mod repair;
    pub mod rollout;
    pub mod runtimes;
    pub mod strangers;
    pub mod topology;
    pub mod vendors;
}

mod nomad {
    pub mod cores;
    pub mod csi;
    pub mod devices;
    pub mod job;
    pub mod source;
}

mod host {
    pub mod containers;
    pub mod libvirt;
    pub mod slurm;
    pub mod together;
}

pub fn all() -> Vec<&'static Scenario> {
    let modules = [
        kernel::lifecycle::ALL,
        kernel::container::ALL,
        kernel::upgrade::ALL,
        kernel::cpusets::ALL,
        kernel::devices::ALL,
        kernel::device_owners::ALL,
        kernel::device_reach::ALL,
        kernel::pci::ALL,
        kernel::gpus::ALL,
        kernel::device_faults::ALL,
        kernel::vendors::ALL,
        kernel::holds::ALL,
        kernel::staleness::ALL,
        kernel::repair::ALL,
        kernel::brake::ALL,
        kernel::graces::ALL,
        kernel::limits::ALL,
        kernel::placing::ALL,
        kernel::patrols::ALL,
        kernel::isolation::ALL,
        kernel::fence::ALL,
        kernel::ways_round::ALL,
        kernel::kubelet_files::ALL,
        kernel::config::ALL,
        kernel::distributions::ALL,
        kernel::journal::ALL,
        kernel::audit_log::ALL,
        kernel::commands::ALL,
        kernel::answers::ALL,
        kernel::sockets::ALL,
        kernel::nri::ALL,
        kernel::stress::ALL,
        node::main_job::ALL,
        node::repair::ALL,
        node::runtimes::ALL,
        node::strangers::ALL,
        node::audit_log::ALL,
        node::devices::ALL,
        node::holds::ALL,
        node::nri::ALL,
        node::koordinator::ALL,
        node::api_pods::ALL,
        node::config::ALL,
        node::host_logs::ALL,
        node::numa::ALL,
        node::topology::ALL,
        node::csi::ALL,
        node::never_wrong::ALL,
        node::isolation::ALL,
        node::helm::ALL,
        node::rollout::ALL,
        node::dra::ALL,
        node::placers::ALL,
        node::vendors::ALL,
        node::packages::ALL,
        nomad::cores::ALL,
        nomad::source::ALL,
        nomad::devices::ALL,
        nomad::csi::ALL,
        nomad::job::ALL,
        host::containers::ALL,
        host::slurm::ALL,
        host::libvirt::ALL,
        host::together::ALL,
    ];
    modules.into_iter().flatten().collect()
}
