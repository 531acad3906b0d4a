//! What is shipped, as it arrives in a guest.

use std::fs;

use super::{sh, try_sh};

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
/// What an agent can leave on a node.
const TRACES: &str = "/sys/fs/bpf/allocguard /run/allocguard /var/lib/allocguard /opt/allocguard";

pub(super) const UNPACK: &str =
    "dd if=/dev/vda bs=1M skip=128 2>/dev/null | tar -x -C /opt && cd /opt/dist && sha256sum -c SHA256SUMS";

/// Puts the artefacts in `/opt/dist`, and the repository's `deploy` in `/opt/deploy`.
pub fn unpack() {
    sh(UNPACK);
}

pub fn image() -> String {
    format!("/opt/dist/allocguard-{VERSION}-amd64.oci.tar")
}

pub fn traces() -> String {
    try_sh(&format!("ls -d {TRACES}")).stdout
}

/// allocguard's programs in the kernel. The device filters of systemd and runc have no BTF, and systemd has one more.
pub fn loaded_programs() -> usize {
    let all = aya::programs::loaded_programs().flatten();
    all.filter(|program| program.btf_id().is_some() && program.name_as_str() != Some("restrict_filesy"))
        .count()
}

/// Whose command line is `allocguard` with this first argument.
pub fn process(command: &str) -> Option<u32> {
    let pids =
        fs::read_dir("/proc").unwrap().flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let is_it = |pid: &u32| {
        let line = fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        line.split_once('\0')
            .is_some_and(|(program, rest)| program.ends_with("allocguard") && rest.starts_with(command))
    };
    pids.filter(is_it).max()
}
