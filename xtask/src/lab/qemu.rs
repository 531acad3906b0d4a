//! QEMU's command line and monitor, and whether KVM works here.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::errno::Errno;
use nix::libc;

use super::{Guest, Machine, Special, initramfs};
use crate::dist::Arch;
use crate::shell::{Run, cached, keyed, program, step};

const TRIAL_BOOT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug)]
pub enum Accelerator {
    Kvm,
    Emulation,
}

fn emulator(arch: Arch) -> Command {
    program(&format!("qemu-system-{}", arch.cpu()))
}

pub fn version() -> Result<String> {
    emulator(Arch::Amd64).arg("--version").read_text()
}

/// KVM, if a trial boot works: on some virtual machines `/dev/kvm` opens and guests then hang.
pub fn accelerator(payload: &Path) -> Result<Accelerator> {
    static CHOSEN: OnceLock<Accelerator> = OnceLock::new();
    if let Some(chosen) = CHOSEN.get() {
        return Ok(*chosen);
    }
    let works = File::options().read(true).write(true).open("/dev/kvm").is_ok() && kvm_boots(payload)?;
    step(if works { "Guests run under KVM" } else { "KVM does not work here, so guests are emulated" });
    Ok(*CHOSEN.get_or_init(|| if works { Accelerator::Kvm } else { Accelerator::Emulation }))
}

fn kvm_boots(payload: &Path) -> Result<bool> {
    let host = std::fs::read_to_string("/proc/sys/kernel/osrelease")?;
    let verdict = cached(&keyed("kvm-trial", (version()?, host)), |dir| {
        let qemu = command(&Machine::SMALL, Accelerator::Kvm, payload)?;
        if Guest::launch(qemu)?.wait_until_ready(TRIAL_BOOT).is_ok() {
            File::create(dir.join("works"))?;
        }
        Ok(())
    })?;
    Ok(verdict.join("works").exists())
}

pub fn command(machine: &Machine, accelerator: Accelerator, payload: &Path) -> Result<Command> {
    let (mut qemu, is_arm) = (emulator(machine.kernel.arch()), machine.kernel.arch() == Arch::Arm64);
    if is_arm {
        // The board has only the console's serial port, so the one for commands is on a card.
        qemu.args([
            "-chardev",
            "null,id=unused",
            "-device",
            "pci-serial-2x,chardev1=unused,chardev2=commands",
        ]);
    }
    qemu.args(["-machine", if is_arm { "virt" } else { "q35" }])
        .args(["-nodefaults", "-no-reboot", "-display", "none", "-nic", "none"])
        .args(match accelerator {
            _ if is_arm => ["-accel", "tcg,thread=single", "-cpu", "cortex-a72"],
            Accelerator::Kvm if !machine.is_counting() => ["-accel", "kvm", "-cpu", "host"],
            // Small guests attach programs all the time, which is what `Guest::hit_emulator_bug` needs.
            _ if (machine.node.is_none() && machine.special != Some(Special::Tickless))
                || machine.is_counting() =>
            {
                ["-accel", "tcg,thread=single", "-cpu", "Nehalem"]
            }
            _ => ["-accel", "tcg,thread=multi", "-cpu", "Nehalem"],
        })
        .args(machine.hardware())
        .arg("-kernel")
        .arg(machine.kernel.files()?.join("vmlinuz"))
        .arg("-initrd")
        .arg(initramfs::build(machine.kernel)?)
        .args(["-append", &machine.boot_arguments()]);
    add_disk(&mut qemu, payload, "readonly=on");
    Ok(qemu)
}

pub fn add_disk(qemu: &mut Command, file: &Path, options: &str) {
    qemu.args(["-drive", &format!("file={},format=raw,if=virtio,{options}", option_value(file))]);
}

/// A network card whose frames go into this socket, which must stay open until QEMU has started.
pub fn add_link(qemu: &mut Command, link: &UnixStream) {
    let number = link.as_raw_fd();
    qemu.args(["-netdev", &format!("socket,id=link,fd={number}")])
        .args(["-device", "virtio-net-pci,netdev=link,romfile="]);
    // SAFETY: the closure makes one system call on a descriptor that is open, and touches no shared state.
    unsafe { qemu.pre_exec(move || Ok(Errno::result(libc::fcntl(number, libc::F_SETFD, 0)).map(drop)?)) };
}

/// A path inside a comma-separated option.
pub fn option_value(path: &Path) -> String {
    path.display().to_string().replace(',', ",,")
}

pub struct Monitor(BufReader<UnixStream>);

impl Monitor {
    pub fn connect(socket: &Path) -> Result<Self> {
        let mut monitor = Self(BufReader::new(UnixStream::connect(socket)?));
        monitor.0.get_ref().set_read_timeout(Some(Duration::from_secs(300)))?;
        monitor.ask(r#"{"execute":"qmp_capabilities"}"#)?;
        Ok(monitor)
    }

    pub fn ask(&mut self, request: &str) -> Result<String> {
        writeln!(self.0.get_mut(), "{request}")?;
        let reply = self.find(|line| line.starts_with(r#"{"return""#) || line.starts_with(r#"{"error""#))?;
        ensure!(!reply.starts_with(r#"{"error""#) && !reply.contains("failed"), "QEMU answered {reply}");
        Ok(reply)
    }

    pub fn wait_for(&mut self, event: &str) -> Result<()> {
        self.find(|line| line.contains(event)).map(drop)
    }

    fn find(&mut self, wanted: impl FnMut(&String) -> bool) -> Result<String> {
        (&mut self.0).lines().map_while(Result::ok).find(wanted).context("QEMU hung up")
    }
}
