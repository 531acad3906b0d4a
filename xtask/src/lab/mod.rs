//! QEMU guests: the only place where tests and the demo load programs or touch cgroups.
//!
//! A small guest is a stock kernel with busybox. A node guest adds systemd, containerd, and a kubelet or Nomad,
//! and a host guest Docker, Podman, Slurm and libvirt. Those boot once, are saved, and are restored for each use.
//! No guest has a network card, except for two nodes whose only link leads to each other.

mod debian_system;
mod guest;
mod host_disk;
mod initramfs;
mod kernel;
mod machine;
mod node_disk;
mod payload;
mod qemu;
mod released;

use anyhow::{Result, ensure};

pub use self::guest::Guest;
pub use self::kernel::Kernel;
pub use self::machine::{Cgroups, Machine, Node, Orchestrator, Special};
pub use self::node_disk::Contents;
pub use self::payload::{Payload, guest_cargo};
use crate::packages::host;

/// Installs what guests need on this machine.
pub fn prepare() -> Result<()> {
    ensure!(
        cfg!(all(target_os = "linux", target_arch = "x86_64")),
        "the guests are built on x86-64 Linux only; use such a machine or virtual machine"
    );
    host::require(&[host::DOWNLOAD, host::LAB].concat())
}
