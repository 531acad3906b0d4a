//! The nodes that have no owner.

use super::{DeviceKind, DeviceNode, DeviceNumber};

/// Nodes that many workloads use at once, though plugins hand them out with their devices.
const SHARED_NAMES: [&str; 21] = [
    "/net/tun",
    "/kvm",
    "/fuse",
    "/vhost-net",
    "/vhost-vsock",
    "/vsock",
    "/vfio/vfio",
    "/iommu",
    "/kfd",
    "/infiniband/rdma_cm",
    "/loop-control",
    "/mapper/control",
    "/nvidiactl",
    "/nvidia-uvm",
    "/nvidia-uvm-tools",
    "/nvidia-modeset",
    // The capabilities to configure and to monitor MIG.
    "/nvidia-caps/nvidia-cap1",
    "/nvidia-caps/nvidia-cap2",
    "/nvidia-nvswitchctl",
    "/gdrdrv",
    "/dxg",
];
/// How the names of more such nodes, or of their folders, begin.
const SHARED_STARTS: [&[u8]; 2] = [b"nvidia-fs", b"sgx"];

impl DeviceNode {
    /// Its number, if it is of the kind that can have an owner.
    pub fn owned_number(&self) -> Option<DeviceNumber> {
        self.number.filter(|number| !is_shared(*number, &self.host_path))
    }
}

/// Whether this is a control node, or one that runtimes give to every container. It has no owner.
fn is_shared(number: DeviceNumber, host_path: &str) -> bool {
    let by_number = number.kind == DeviceKind::Char
        && matches!(
            (number.major, number.minor),
            // null, zero, full, random and urandom; tty, console and ptmx; pseudo-terminals
            (1, 3 | 5 | 7 | 8 | 9) | (5, 0..=2) | (136..=143, _)
            // vfio, tun, fuse, kvm, mapper and loop control, vhost-net and vhost-vsock
            | (10, 196 | 200 | 229 | 232 | 236 | 237 | 238 | 241)
            // nvidia-modeset and nvidiactl
            | (195, 254 | 255)
        );
    // This runs for each node after each reading, and a last letter is cheaper to compare than a name.
    let ends_with =
        |name: &&str| name.as_bytes().last() == host_path.as_bytes().last() && host_path.ends_with(name);
    let mut parts = host_path.as_bytes().split(|byte| *byte == b'/').skip(1);
    by_number
        || SHARED_NAMES.iter().any(ends_with)
        || parts.any(|part| SHARED_STARTS.iter().any(|start| part.starts_with(start)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_nodes_are_shared_under_any_prefix_or_name() {
        let char = |major, minor| DeviceNumber { kind: DeviceKind::Char, major, minor };
        assert!(is_shared(char(10, 200), "/dev/anything"));
        assert!(is_shared(char(509, 0), "/run/nvidia/driver/dev/nvidia-uvm"));
        assert!(!is_shared(char(195, 0), "/dev/nvidia0"));
        assert!(!is_shared(char(243, 0), "/dev/vfio/12"));
        assert!(!is_shared(DeviceNumber { kind: DeviceKind::Block, major: 1, minor: 3 }, "/dev/ram3"));
    }
}
