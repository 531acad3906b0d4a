//! The host guest's root disk: Debian 13 with Docker, Podman, Slurm and libvirt, none of which starts by itself.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::Result;
use tar::Builder;

use super::{debian_system, node_disk};
use crate::archive::add_file;
use crate::shell::{cached, keyed};

const PACKAGES: &str = "systemd,systemd-sysv,systemd-container,dbus,busybox-static,procps,mount,docker.io,docker-cli,podman,crun,slurmctld,slurmd,slurm-client,munge,libvirt-daemon-system,libvirt-clients,qemu-system-x86";

const FILES: [(&str, &str); 2] = [
    ("usr/local/bin/lab-configure", include_str!("../../guest/host/lab-configure")),
    ("usr/local/bin/lab-warm-up", include_str!("../../guest/host/lab-warm-up")),
];
/// Each of these waits for a file of its name in `/etc/lab`, so that a scenario has only what it asks for.
const ON_REQUEST: [(&str, &[&str]); 3] = [
    ("docker", &["containerd.service", "docker.service"]),
    ("slurm", &["munge.service", "slurmctld.service", "slurmd.service"]),
    ("libvirt", &["libvirtd.service", "libvirt-guests.service"]),
];

pub fn build() -> Result<PathBuf> {
    let dir = cached(&keyed("host-disk", (PACKAGES, node_disk::LAB_FILES, FILES, ON_REQUEST)), |dir| {
        let additions = tempfile::NamedTempFile::new_in(dir)?;
        write_additions(additions.path())?;
        debian_system::make_disk(dir, &[debian_system::install(PACKAGES)?, additions.path().to_owned()])
    })?;
    Ok(dir.join("disk"))
}

fn write_additions(path: &Path) -> Result<()> {
    let mut tar = Builder::new(File::create(path)?);
    node_disk::add_lab(&mut tar, &FILES)?;
    for (name, units) in ON_REQUEST {
        let condition = format!("[Unit]\nAfter=lab-configure.service\nConditionPathExists=/etc/lab/{name}\n");
        for unit in units {
            add_file(
                &mut tar,
                &format!("etc/systemd/system/{unit}.d/lab.conf"),
                0o644,
                condition.as_bytes(),
            )?;
        }
    }
    Ok(tar.finish()?)
}
