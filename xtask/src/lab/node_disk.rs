//! The node guest's root disk: Debian 13 with containerd, Docker, kubelets, a control plane, Helm, Nomad and one container image.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use tar::Builder;

use super::debian_system;
use super::initramfs::{COMMAND_SERVER, busybox};
use crate::archive::{add_file, add_link};
use crate::dist::Arch;
use crate::packages::conda;
use crate::packages::debian::Index;
use crate::shell::{Run, cached, keyed, sha256};

const PACKAGES: &str = "systemd,systemd-sysv,dbus,containerd,runc,crun,runsc,busybox-static,procps,jq,mount,etcd-server,curl,openssl,docker.io,docker-cli,irqbalance";
const DEMO_PACKAGES: &str = "systemd,systemd-sysv,dbus,containerd,runc,busybox-static,procps,jq,mount";

pub const LAB_FILES: [(&str, &str); 3] = [
    ("usr/local/bin/lab-commands", COMMAND_SERVER),
    ("etc/systemd/system/lab.service", include_str!("../../guest/node/lab.service")),
    ("etc/systemd/system/lab-configure.service", include_str!("../../guest/node/lab-configure.service")),
];
const FILES: [(&str, &str); 9] = [
    ("usr/local/bin/lab-configure", include_str!("../../guest/node/lab-configure")),
    ("usr/local/bin/lab-warm-up", include_str!("../../guest/node/lab-warm-up")),
    ("etc/systemd/system/kubelet.service", include_str!("../../guest/node/kubelet.service")),
    ("usr/local/bin/lab-configure-nomad", include_str!("../../guest/node/lab-configure-nomad")),
    ("usr/local/bin/lab-warm-up-nomad", include_str!("../../guest/node/lab-warm-up-nomad")),
    ("etc/systemd/system/nomad@.service", include_str!("../../guest/node/nomad@.service")),
    ("etc/systemd/system/docker.service.d/lab.conf", ONLY_WITH_NOMAD),
    ("etc/systemd/system/docker.socket.d/lab.conf", ONLY_WITH_NOMAD),
    (
        "etc/systemd/system/irqbalance.service.d/lab.conf",
        "[Unit]\nConditionPathExists=/run/irqbalance-wanted\n",
    ),
];
const ONLY_WITH_NOMAD: &str = "[Unit]\nConditionKernelCommandLine=lab.nomad\n";
const ENABLED: [&str; 2] = ["lab.service", "lab-configure.service"];
const KUBELETS: [conda::Package; 2] = [conda::KUBELET_NEW, conda::KUBELET_OLD];
const NOMADS: [conda::Package; 2] = [conda::NOMAD_NEW, conda::NOMAD_OLD];
const TOOLS: [(conda::Package, &str); 5] = [
    (conda::CONTROL_PLANE, "kube-apiserver"),
    (conda::CONTROL_PLANE, "kube-controller-manager"),
    (conda::CONTROL_PLANE, "kube-scheduler"),
    (conda::KUBECTL, "kubectl"),
    (conda::HELM, "helm"),
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Contents {
    Usual,
    /// In place of Debian 13's containerd 1.7.
    WithContainerd2,
    /// Only containerd, runc and the newest kubelet.
    Demo,
}

/// The kubelets, the Nomads and the tools.
type Programs<'a> = (&'a [conda::Package], &'a [conda::Package], &'a [(conda::Package, &'a str)]);

pub fn build(contents: Contents) -> Result<PathBuf> {
    let newer = (contents == Contents::WithContainerd2).then(containerd_2).transpose()?;
    let (packages, programs @ (kubelets, nomads, tools)): (_, Programs) = match contents {
        Contents::Demo => (DEMO_PACKAGES, (&KUBELETS[..1], &[], &[])),
        _ => (PACKAGES, (&KUBELETS, &NOMADS, &TOOLS)),
    };
    let dir =
        cached(&keyed("node-disk", (packages, LAB_FILES, FILES, kubelets, nomads, tools, &newer)), |dir| {
            let additions = tempfile::NamedTempFile::new_in(dir)?;
            write_additions(additions.path(), programs, newer.as_deref())?;
            debian_system::make_disk(dir, &[debian_system::install(packages)?, additions.path().to_owned()])
        })?;
    Ok(dir.join("disk"))
}

/// The folder with the files of the package in Debian's testing.
fn containerd_2() -> Result<PathBuf> {
    cached("containerd-2", |dir| {
        let index = Index::fetch("forky", Arch::Amd64)?;
        let version = index.field("containerd", "Version").unwrap_or_default();
        ensure!(version.starts_with("2."), "Debian's testing has containerd {version}");
        index.unpack("containerd", dir)
    })
}

/// Adds what each guest with systemd has, and its own `files`.
pub fn add_lab(tar: &mut Builder<File>, files: &[(&str, &str)]) -> Result<()> {
    for (name, content) in LAB_FILES.iter().chain(files) {
        add_file(tar, name, if content.starts_with("#!") { 0o755 } else { 0o644 }, content.as_bytes())?;
    }
    for unit in ENABLED {
        add_link(tar, &format!("etc/systemd/system/multi-user.target.wants/{unit}"), &format!("../{unit}"))?;
    }
    add_file(tar, "opt/busybox-image.tar", 0o644, &container_image()?)
}

fn write_additions(
    path: &Path,
    (kubelets, nomads, tools): Programs,
    containerd: Option<&Path>,
) -> Result<()> {
    let mut tar = Builder::new(File::create(path)?);
    if let Some(folder) = containerd {
        tar.append_dir_all("usr/bin", folder.join("usr/bin"))?;
    }
    add_lab(&mut tar, &FILES)?;
    for kubelet in kubelets {
        let binary = fs::read(kubelet.unpacked()?.join("bin/kubelet"))?;
        add_file(&mut tar, &format!("opt/kubernetes-{}/kubelet", kubelet.version), 0o755, &binary)?;
    }
    for nomad in nomads {
        let binary = fs::read(nomad.unpacked()?.join("bin/nomad"))?;
        add_file(&mut tar, &format!("opt/nomad-{}/nomad", nomad.version), 0o755, &binary)?;
    }
    for (package, name) in tools {
        add_file(
            &mut tar,
            &format!("opt/{name}"),
            0o755,
            &fs::read(package.unpacked()?.join("bin").join(name))?,
        )?;
    }
    // The scenarios that need etcd start their own.
    add_link(&mut tar, "etc/systemd/system/etcd.service", "/dev/null")?;
    Ok(tar.finish()?)
}

/// `lab.test/busybox:1` in the format of `docker save`. It serves as sandbox and as workload.
fn container_image() -> Result<Vec<u8>> {
    let busybox = busybox(Arch::Amd64)?;
    let mut layer = Builder::new(Vec::new());
    add_file(&mut layer, "bin/busybox", 0o755, &fs::read(&busybox)?)?;
    let applets = std::process::Command::new(&busybox).arg("--list").read_text()?;
    for applet in applets.lines().filter(|applet| *applet != "busybox") {
        add_link(&mut layer, &format!("bin/{applet}"), "busybox")?;
    }
    let layer = layer.into_inner()?;
    let config = format!(
        r#"{{"architecture":"amd64","os":"linux","config":{{"Env":["PATH=/bin"],"Cmd":["sleep","inf"]}},"rootfs":{{"type":"layers","diff_ids":["sha256:{}"]}}}}"#,
        sha256(&layer)
    );
    let manifest = r#"[{"Config":"config.json","RepoTags":["lab.test/busybox:1"],"Layers":["layer.tar"]}]"#;
    let mut image = Builder::new(Vec::new());
    add_file(&mut image, "layer.tar", 0o644, &layer)?;
    add_file(&mut image, "config.json", 0o644, config.as_bytes())?;
    add_file(&mut image, "manifest.json", 0o644, manifest.as_bytes())?;
    Ok(image.into_inner()?)
}
