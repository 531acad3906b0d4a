//! The programs that write on an orchestrator's behalf, by the kernel's short names or their beginnings.

/// The first eight bytes of a task's name, the first one lowest.
pub type Name = u64;

/// The bytes that count, and their values.
type Pattern = (u64, u64);

const WRITERS: [Pattern; 16] = patterns([
    b"runc",
    b"crun",
    b"containe",
    b"crio",
    b"conmon",
    b"docker",
    b"kubel",
    b"k3s",
    b"rke2",
    b"koord",
    b"systemd",
    b"nomad",
    b"podman",
    b"slurm",
    b"libvirtd",
    b"virtqemu",
]);
const RUNTIME_SOCKETS: [Pattern; 4] = patterns([b"containe", b"crio.soc", b"cri-dock", b"docker.s"]);

const SYSTEMD_SOCKETS: [Pattern; 2] = patterns([b"private\0", b"system_b"]);
const SYSTEMD_FOLDERS: [Pattern; 2] = patterns([b"systemd\0", b"dbus\0"]);

const fn patterns<const N: usize>(names: [&[u8]; N]) -> [Pattern; N] {
    let (mut patterns, mut index) = ([(0, 0); N], 0);
    while index < N {
        let mut at = 0;
        while at < names[index].len() {
            patterns[index].0 |= 0xff << (8 * at);
            patterns[index].1 |= (names[index][at] as u64) << (8 * at);
            at += 1;
        }
        index += 1;
    }
    patterns
}

#[inline(always)]
fn is_among<const N: usize>(patterns: [Pattern; N], name: Name) -> bool {
    patterns.iter().any(|(mask, value)| name & mask == *value)
}

pub fn name(text: &str) -> Name {
    text.bytes().take(8).rev().fold(0, |name, byte| name << 8 | u64::from(byte))
}

#[inline(always)]
pub fn is_writer(name: Name) -> bool {
    is_among(WRITERS, name)
}

#[inline(always)]
pub fn is_runtime_socket(file: Name) -> bool {
    is_among(RUNTIME_SOCKETS, file)
}

/// systemd's own socket, or that of the system bus.
#[inline(always)]
pub fn is_systemd_socket(file: Name, folder: impl FnOnce() -> Name) -> bool {
    is_among(SYSTEMD_SOCKETS, file) && is_among(SYSTEMD_FOLDERS, folder())
}

#[derive(Clone, Copy)]
pub struct Writer {
    pub pid: u32,
    pub name: Name,
    pub parent_pid: u32,
    pub parent: Name,
}

impl Writer {
    /// The parent counts too, since a runtime of any name is started by a shim. So is a container's first process,
    /// which is why it must be outside every workload. A wrong yes only leaves a bad value to the repair.
    #[inline(always)]
    pub fn is_authoritys(self, is_in_a_workload: impl FnOnce() -> bool) -> bool {
        self.pid == 1
            || is_writer(self.name)
            || (self.parent_pid != 1 && is_writer(self.parent) && !is_in_a_workload())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_authoritys(own: &str, parent: &str, is_in_a_workload: bool) -> bool {
        Writer { pid: 9, name: name(own), parent_pid: 8, parent: name(parent) }
            .is_authoritys(|| is_in_a_workload)
    }

    #[test]
    fn names_are_matched_by_their_beginnings() {
        let names = ["runc:[2:INIT]", "koordlet", "kubelet", "run", "kubectl"];
        assert_eq!(names.map(|name| is_authoritys(name, "sh", false)), [true, true, true, false, false]);
    }

    #[test]
    fn a_shims_child_is_a_runtime_unless_it_is_the_container() {
        assert_eq!(
            [false, true].map(|inside| is_authoritys("youki", "containerd-shim", inside)),
            [true, false]
        );
    }
}
