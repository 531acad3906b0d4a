//! The host guest: Debian's Docker, Podman, Slurm and libvirt.

use std::fs;

use super::{Agent, Cgroup, Ran, Record, check, sh, try_sh, wait_for, wait_until};

pub struct Host;

impl Host {
    /// Starts the daemons of `docker`, `slurm` or `libvirt`, now and at each boot.
    pub fn start(authority: &str) {
        let units = match authority {
            "docker" => "containerd docker",
            "slurm" => "munge slurmctld slurmd",
            _ => "libvirtd",
        };
        sh(&format!("touch /etc/lab/{authority} && systemctl start {units}"));
    }

    /// Asserts that nothing so far was a finding, also once an authority's own writes are past waiting for their record.
    /// A wrong write in its name is the clock for that. It must not be refused, and is then repaired.
    #[track_caller]
    pub fn expect_silence_until_a_repair(agent: &Agent, cgroup: &Cgroup, writer: &str) {
        assert_eq!(check("").0, 0, "{}", try_sh("allocguard check").stdout);
        agent.wait_until_armed();
        let right = cgroup.cpus();
        cgroup.set_cpus_as(writer, if right == "0" { "1" } else { "0" }).unwrap();
        let clock = agent.record(&[("actor.name", writer), ("action", "repaired")]);
        assert_eq!(cgroup.effective_cpus(), right);
        let is_other = |one: &Record| one.text("id") != clock.text("id");
        let others: Vec<_> = agent.all(&[("type", "finding")]).into_iter().filter(is_other).collect();
        assert!(others.is_empty(), "expected silence, got {others:#?}");
        assert_eq!(agent.all(&[("event", "task-unchecked")]).len(), 0);
    }

    /// What a command of allocguard's prints, on one line.
    pub fn says(arguments: &str) -> String {
        Vec::from_iter(try_sh(&format!("allocguard {arguments}")).stdout.split_whitespace()).join(" ")
    }
}

fn cgroup_of(pid: &str) -> Cgroup {
    Cgroup::existing(
        fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap().trim().trim_start_matches("0::"),
    )
}

/// `docker` or `podman`.
#[derive(Clone, Copy, PartialEq)]
pub struct Engine(pub &'static str);

impl Engine {
    pub const DOCKER: Self = Self("docker");
    pub const PODMAN: Self = Self("podman");

    pub fn sh(self, arguments: &str) -> String {
        sh(&format!("{} {arguments}", self.0))
    }

    /// The option that declares a container's CPUs and devices exclusive.
    pub fn exclusive(self) -> &'static str {
        if self == Self::DOCKER {
            "--label allocguard.exclusive=true"
        } else {
            "--annotation allocguard.exclusive=true"
        }
    }

    /// Returns the cgroup that has its process.
    pub fn run(self, name: &str, options: &str) -> Cgroup {
        self.sh(&format!("run --detach --network none --stop-timeout 0 --name {name} {options} lab.test/busybox:1 sleep inf"));
        self.cgroup(name)
    }

    pub fn cgroup(self, name: &str) -> Cgroup {
        cgroup_of(&self.sh(&format!("inspect --format '{{{{.State.Pid}}}}' {name}")))
    }

    /// As records name it.
    pub fn name(self, container: &str) -> String {
        format!("{}/{container}", self.0)
    }

    pub fn open_device(self, container: &str, path: &str) -> Ran {
        try_sh(&format!("{} exec {container} dd if={path} count=0", self.0))
    }

    /// The file that has the container's CPUs.
    pub fn record(self, container: &str) -> String {
        let id = self.sh(&format!("inspect --format '{{{{.Id}}}}' {container}"));
        match self {
            Self::DOCKER => format!("/var/lib/docker/containers/{id}/hostconfig.json"),
            _ => format!("/var/lib/containers/storage/overlay-containers/{id}/userdata/config.json"),
        }
    }
}

pub struct SlurmJob {
    pub id: String,
    pub cgroup: Cgroup,
}

impl SlurmJob {
    /// Returns when its script runs. That then runs each line that [`Self::run`] gives it.
    pub fn start(options: &str) -> Self {
        let script = "cd /tmp; mkfifo job-$SLURM_JOB_ID; while :; do sh job-$SLURM_JOB_ID; done";
        let id = sh(&format!("sbatch --parsable --chdir /tmp {options} --wrap '{script}'"));
        wait_until("the job to run", || fs::exists(format!("/tmp/job-{id}")).unwrap());
        Self { cgroup: Cgroup::existing(&format!("/system.slice/lab_slurmstepd.scope/job_{id}")), id }
    }

    /// As records name it.
    pub fn name(&self) -> String {
        format!("slurm/{}", self.id)
    }

    /// Returns whether the command has succeeded.
    pub fn run(&self, command: &str) -> bool {
        let result = format!("/tmp/result-{}", self.id);
        let _ = fs::remove_file(&result);
        fs::write(format!("/tmp/job-{}", self.id), format!("{command}\necho $? >{result}\n")).unwrap();
        wait_for("the job's command", || fs::read_to_string(&result).ok().filter(|code| code.ends_with('\n')))
            == "0\n"
    }

    pub fn cancel(self) {
        sh(&format!("scancel {}", self.id));
        wait_until("the job to end", || !self.cgroup.directory().exists());
        fs::remove_file(format!("/tmp/job-{}", self.id)).unwrap();
    }
}

/// An emulated machine with no disk and two vCPUs, of which one is plugged in.
pub struct Domain(pub &'static str);

impl Domain {
    pub const EXCLUSIVE: &str = r#"<metadata><a:exclusive xmlns:a="urn:allocguard"/></metadata>"#;

    /// The element for one of the guest's spare PCI functions.
    pub fn host_device(slot: &str) -> String {
        format!(
            "<hostdev mode='subsystem' type='pci' managed='yes'><source><address bus='0' slot='{slot}' function='0'/></source></hostdev>"
        )
    }

    /// It stays paused. The emulator and the I/O thread are pinned to CPU 0.
    pub fn start(name: &'static str, cpus: &str, elements: &str, devices: &str) -> Self {
        let definition = format!(
            "<domain type='qemu'><name>{name}</name>{elements}<memory unit='MiB'>32</memory><vcpu current='1'>2</vcpu>
            <iothreads>1</iothreads><cputune><vcpupin vcpu='0' cpuset='{cpus}'/><emulatorpin cpuset='0'/>
            <iothreadpin iothread='1' cpuset='0'/></cputune><os><type arch='x86_64' machine='pc'>hvm</type></os>
            <features><acpi/></features><devices><controller type='usb' model='none'/><memballoon model='none'/>{devices}</devices></domain>"
        );
        fs::write("/tmp/domain.xml", definition).unwrap();
        sh(&format!("virsh define /tmp/domain.xml && virsh start --paused {name}"));
        Self(name)
    }

    pub fn virsh(&self, command: &str, arguments: &str) {
        sh(&format!("virsh {command} {} {arguments}", self.0));
    }

    /// `thread` is `vcpu0`, `emulator` or the like.
    pub fn cgroup(&self, thread: &str) -> Cgroup {
        let emulator = cgroup_of(&fs::read_to_string(format!("/run/libvirt/qemu/{}.pid", self.0)).unwrap());
        Cgroup::existing(&emulator.path.replace("emulator", thread))
    }

    /// Where that thread can run, by the scheduler's word.
    pub fn affinity(&self, thread: &str) -> String {
        super::affinity(self.cgroup(thread).read("cgroup.threads").lines().next().unwrap().parse().unwrap())
    }

    /// As records name it.
    pub fn name(&self, thread: &str) -> String {
        format!("libvirt/{}/{thread}", self.0)
    }
}
