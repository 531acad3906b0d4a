//! Proving each capability by trying it, on a cgroup and files of the agent's own. Attaching proves nothing.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixDatagram;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use allocguard_core::model::{
    CgroupId, CpuSet, DeviceGuard, DeviceKind, DeviceNumber, Guard, Outcome, PolicyChange, Resource, SetGuard,
};
use anyhow::{Context, Result, anyhow, ensure};
use nix::errno::Errno;
use nix::fcntl::{OFlag, open};
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use nix::sys::socket::{self, ControlMessage, ControlMessageOwned, recvmsg, sendmsg};
use nix::sys::stat::{Mode, SFlag, makedev, mknod};

use super::{Capability, Happening, Kernel, KernelEvent, Status, programs};
use crate::host::cgroups::{self, Hierarchy};
use crate::host::clock;
use crate::host::watch::{TEMPORARIES, WatchedFile};

const CGROUP_PREFIX: &str = "allocguard-trial-";
/// `/dev/full`, which does nothing.
const CHAR_DEVICE: DeviceNumber = DeviceNumber { kind: DeviceKind::Char, major: 1, minor: 7 };
/// No driver can have major 0, so the open fails, after it has passed the hook.
const BLOCK_DEVICE: DeviceNumber = DeviceNumber { kind: DeviceKind::Block, major: 0, minor: 1 };
const POD_UID: &str = "allocguard-trial-of-holding-a-start";
/// Where the trial mounts a file system that only its own thread sees.
pub(super) const SCRATCH: &str = "/sys/fs/bpf";

/// What the trial's child process does. Returns whether the open was refused.
pub fn open_trial_device() -> bool {
    File::open("/dev/full").is_err_and(|error| error.kind() == ErrorKind::PermissionDenied)
}

struct TrialCgroup {
    id: CgroupId,
    directory: PathBuf,
}

impl TrialCgroup {
    fn create(root: &Path) -> Result<Self> {
        // An agent that was killed in the middle of its trial leaves one behind.
        for directory in cgroups::children(root) {
            let pid = directory.file_name().and_then(|name| name.to_str()?.strip_prefix(CGROUP_PREFIX));
            if pid.is_some_and(|pid| {
                !Path::new("/proc").join(pid).exists() || pid == std::process::id().to_string()
            }) {
                remove_tree(&directory);
            }
        }
        let directory = root.join(format!("{CGROUP_PREFIX}{}", std::process::id()));
        fs::create_dir(&directory)
            .with_context(|| format!("cannot create {}; mount it writable", directory.display()))?;
        Ok(Self { id: CgroupId(fs::metadata(&directory)?.ino()), directory })
    }

    /// Runs a process in the cgroup, and returns whether it was refused the trial device.
    fn run_child(&self) -> Result<bool> {
        let mut procs = File::options().write(true).open(self.directory.join("cgroup.procs"))?;
        let mut child = Command::new(format!("/proc/{}/exe", std::process::id()));
        // SAFETY: the closure makes one `write` call, and neither allocates nor takes a lock.
        unsafe { child.arg("trial-open").pre_exec(move || procs.write_all(b"0")) };
        Ok(!child.status().context("cannot start a process in the trial cgroup")?.success())
    }
}

impl Drop for TrialCgroup {
    fn drop(&mut self) {
        remove_tree(&self.directory);
    }
}

fn remove_tree(directory: &Path) {
    cgroups::children(directory).iter().for_each(|child| remove_tree(child));
    let _ = fs::remove_dir(directory);
}

/// An unprivileged container's device filter stops an open before the hook. A child in the root cgroups has none.
fn open_past_own_filter(hierarchy: &Hierarchy, device: &Path) -> Result<()> {
    let roots = hierarchy.devices.iter().chain(&hierarchy.unified);
    let path = CString::new(device.as_os_str().as_encoded_bytes())?;
    // The open fails. The events tell whether the hook saw it.
    let attempt = move || open(path.as_c_str(), OFlag::O_RDONLY, Mode::empty()).map(drop).or(Ok(()));
    // SAFETY: `open` neither allocates nor takes a lock.
    Ok(unsafe { cgroups::probe_from(roots, attempt) }?)
}

pub(super) fn seen(events: &[KernelEvent], what: &str, test: impl Fn(&KernelEvent) -> bool) -> Result<()> {
    ensure!(events.iter().any(test), "the hook attached, but did not see {what}");
    Ok(())
}

/// Runs `trial` in a thread that has an empty file system on [`SCRATCH`].
pub(super) fn on_scratch<T: Send>(trial: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let enter = || {
        unshare(CloneFlags::CLONE_NEWNS)?;
        mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_PRIVATE, None::<&str>)?;
        mount(Some("tmpfs"), SCRATCH, Some("tmpfs"), MsFlags::empty(), None::<&str>)
    };
    let thread = || enter().context("cannot mount a scratch file system").and_then(|()| trial());
    std::thread::scope(|scope| {
        scope.spawn(thread).join().unwrap_or_else(|_| Err(anyhow!("the trial failed")))
    })
}

impl Kernel {
    /// Runs while the maps are still empty, so arming them affects the trial's cgroup alone.
    pub(super) fn prove(&mut self) {
        let broken = self.coverage.iter().filter_map(|(capability, status)| match status {
            Status::Missing(why) => Some((*capability, why.clone())),
            _ => None,
        });
        for (capability, why) in broken.collect::<Vec<_>>() {
            self.give_up(capability, why);
        }
        let devices = BTreeMap::from([(CHAR_DEVICE, true), (BLOCK_DEVICE, false)]);
        self.policy.apply(PolicyChange::Devices(devices));
        self.try_on_scratch_files();
        self.policy.apply(PolicyChange::Arm(self.policy.generation().unwrap_or(0)));
        if let Err(error) = self.try_cgroups().and_then(|()| self.try_holds()) {
            self.note_untried(&format!("{error:#}"));
        }
        self.try_passing_a_device();
        self.policy.apply(PolicyChange::Devices(BTreeMap::new()));
        self.prove_cpusets();
        self.policy.apply(PolicyChange::Disarm);
        self.events.forget_opens();
        for (capability, change, proof) in Capability::UNTRIABLE {
            if self.is_waiting(capability) {
                let why = format!("it cannot be tried without {change}; the first {proof} proves it");
                self.coverage.insert(capability, Status::Waiting(why));
            }
        }
    }

    /// Returns whether the coverage changed.
    pub fn prove_by_use(&mut self) -> bool {
        let mut has_changed = false;
        for (capability, _, proof) in Capability::UNTRIABLE {
            if self.events.seen_at_work.contains(&capability) && self.is_waiting(capability) {
                self.conclude(capability, &format!("an {proof} was seen"), Ok(()));
                has_changed = true;
            }
        }
        has_changed
    }

    pub(super) fn is_waiting(&self, capability: Capability) -> bool {
        matches!(self.coverage.get(&capability), Some(Status::Waiting(_)))
    }

    fn note_untried(&mut self, why: &str) {
        let triable = self
            .coverage
            .iter_mut()
            .filter(|(capability, _)| Capability::UNTRIABLE.iter().all(|(own, ..)| own != *capability));
        for (_, status) in triable.filter(|(_, status)| matches!(status, Status::Waiting(_))) {
            *status = Status::Waiting(why.to_owned());
        }
    }

    pub(super) fn conclude(&mut self, capability: Capability, how: &str, result: Result<()>) {
        match result {
            _ if !self.is_waiting(capability) => {}
            Ok(()) => drop(self.coverage.insert(capability, Status::Proven(how.to_owned()))),
            Err(error) => self.give_up(capability, format!("{error:#}")),
        }
    }

    fn try_on_scratch_files(&mut self) {
        let (policy, hierarchy, witnesses) = (&mut self.policy, &self.hierarchy, self.witnesses.as_ref());
        let trial = move || {
            let path = |name: &str| Path::new(SCRATCH).join(name);
            mknod(
                &path("block"),
                SFlag::S_IFBLK,
                Mode::S_IRUSR,
                makedev(BLOCK_DEVICE.major.into(), BLOCK_DEVICE.minor.into()),
            )?;
            if File::open(path("block")).is_err_and(|error| error.raw_os_error() == Some(Errno::EPERM as i32))
            {
                open_past_own_filter(hierarchy, &path("block"))?;
            }

            let directory_inode = fs::metadata(SCRATCH)?.ino();
            policy.watch_files(
                &["ledger", TEMPORARIES].map(|name| WatchedFile { directory_inode, name: name.into() }),
            );
            let before = policy.generation();
            File::create(path(".new"))?;
            fs::rename(path(".new"), path("ledger"))?;
            fs::remove_file(path("ledger"))?;
            policy.watch_files(&[]);
            let raised = policy.generation().zip(before).map(|(after, before)| after - before);
            witnesses.map(|witnesses| witnesses.try_on(&path("ledger"), policy)).transpose()?;
            anyhow::Ok(raised)
        };
        // Two each for the creation and the rename, and one for the deletion.
        let signal = on_scratch(trial).and_then(|raised| {
            ensure!(raised == Some(5), "the hooks attached, but did not see a file being saved");
            Ok(())
        });
        self.conclude(Capability::LedgerSignal, "a saved file made the policy stale", signal);
        let events = self.events.pick(|event| {
            matches!(
                event.what,
                Happening::Opened(BLOCK_DEVICE)
                    | Happening::Denied(BLOCK_DEVICE, _)
                    | Happening::LedgerTouched
            )
        });
        let opened = seen(&events, "an open", |event| event.what == Happening::Opened(BLOCK_DEVICE));
        self.conclude(Capability::BlockDeviceOpens, "an open was seen", opened);
        let checked = seen(&events, "a verdict", |event| matches!(event.what, Happening::Denied(..)));
        self.conclude(Capability::DeviceDenials, "a filter's verdict was seen", checked);
    }

    fn try_passing_a_device(&mut self) {
        let pass = || {
            let ((sender, receiver), device) = (UnixDatagram::pair()?, File::open("/dev/full")?);
            let rights = [ControlMessage::ScmRights(&[device.as_raw_fd()])];
            sendmsg::<()>(sender.as_raw_fd(), &[], &rights, socket::MsgFlags::empty(), None)?;
            let mut space = nix::cmsg_space!(RawFd);
            let flags = socket::MsgFlags::MSG_CMSG_CLOEXEC;
            for message in recvmsg::<()>(receiver.as_raw_fd(), &mut [], Some(&mut space), flags)?.cmsgs()? {
                if let ControlMessageOwned::ScmRights(copies) = message {
                    copies.into_iter().try_for_each(nix::unistd::close)?;
                }
            }
            anyhow::Ok(())
        };
        let is_it = |event: &KernelEvent| event.what == Happening::Received(CHAR_DEVICE);
        let result = pass().and_then(|()| seen(&self.events.pick(is_it), "a descriptor being passed", is_it));
        self.conclude(Capability::PassedDevices, "a passed descriptor was seen", result);
    }

    fn try_holds(&mut self) -> Result<()> {
        if !self.is_waiting(Capability::StartHolds) {
            return Ok(());
        }
        let cgroup = TrialCgroup::create(&self.hierarchy.root)?;
        let pod = cgroup.directory.join(format!("pod{POD_UID}"));
        fs::create_dir(&pod)?;
        let mut starts = |until, name| {
            self.policy.apply(PolicyChange::Holds([(POD_UID.into(), until)].into()));
            fs::create_dir(pod.join(name)).is_ok()
        };
        let later = clock::now() + Duration::from_secs(3600);
        let outcomes = [starts(later, "held"), starts(clock::now(), "expired"), starts(later, "second")];
        self.policy.apply(PolicyChange::Holds(BTreeMap::new()));
        let result = match outcomes {
            [false, true, true] => Ok(()),
            _ => Err(anyhow!("the hook attached, but did not refuse exactly the held start")),
        };
        self.conclude(Capability::StartHolds, "a start was held, and the hold expired", result);
        Ok(())
    }

    fn try_cgroups(&mut self) -> Result<()> {
        let cgroup = TrialCgroup::create(&self.hierarchy.root)?;
        let id = cgroup.id;
        if self.hierarchy.is_v1() {
            for resource in Resource::BOTH {
                let all = fs::read(self.hierarchy.configured_file(&self.hierarchy.root, resource))?;
                fs::write(self.hierarchy.configured_file(&cgroup.directory, resource), all)?;
            }
        }
        let refused_unguarded = cgroup.run_child()?;
        self.policy
            .apply(PolicyChange::Workload(id, Some(Guard { devices: DeviceGuard::On, ..Guard::default() })));
        let refused = cgroup.run_child();
        self.policy.apply(PolicyChange::Workload(id, None));
        drop(cgroup);

        let events = self.events.pick(|event| event.cgroup == id);
        if let Some(created) = events.iter().find(|event| matches!(event.what, Happening::Created { .. })) {
            self.events.own_pid = created.actor.pid;
        }
        let life = seen(&events, "a new cgroup", |event| matches!(event.what, Happening::Created { .. }))
            .and_then(|()| seen(&events, "a program start", |event| event.what == Happening::Started))
            .and_then(|()| seen(&events, "a cgroup go", |event| event.what == Happening::Removed));
        self.conclude(Capability::CgroupEvents, "a cgroup was seen to come, start and go", life);
        let moved = seen(
            &events,
            "a task move",
            |event| matches!(event.what, Happening::Moved { origin, .. } if origin.0 != 0),
        );
        self.conclude(Capability::TaskMoves, "a move was seen", moved);
        let opened = seen(&events, "an open", |event| {
            event.what == Happening::Opened(CHAR_DEVICE) && event.outcome == Outcome::Done
        });
        self.conclude(Capability::CharDeviceOpens, "an open was seen", opened);
        let refusal = refused.and_then(|refused| {
            ensure!(
                refused && !refused_unguarded,
                "the program attached, but did not refuse exactly the foreign open"
            );
            Ok(())
        });
        self.conclude(Capability::DeviceRefusal, "a foreign open was refused", refusal);
        Ok(())
    }

    /// Returns whether the coverage changed. On a node with no orchestrator yet, no cgroup may have a
    /// cpuset. Switching the controller on would reset the affinity of running tasks, so the trial waits.
    pub fn prove_cpusets(&mut self) -> bool {
        let can_try_refusal = self.is_waiting(Capability::CpusetRefusal) && self.policy.is_armed();
        if !self.is_waiting(Capability::CpusetWrites) && !can_try_refusal {
            return false;
        }
        let before = self.coverage.clone();
        if !self.hierarchy.has_cpusets() {
            self.note_untried("no cgroup has a cpuset yet; it is tried when one has");
        } else if let Err(error) = self.try_cpusets(can_try_refusal) {
            self.note_untried(&format!("{error:#}"));
        }
        self.coverage != before
    }

    fn try_cpusets(&mut self, try_refusal: bool) -> Result<()> {
        let cgroup = TrialCgroup::create(&self.hierarchy.root)?;
        let id = cgroup.id;
        // Memory nodes, because no mask applies to them. Their hooks are the same as for CPUs.
        let file = self.hierarchy.configured_file(&cgroup.directory, Resource::Mems);
        let nodes = self.hierarchy.effective(&self.hierarchy.root, Resource::Mems);
        let permitted =
            SetGuard { permitted: [(nodes.clone(), Duration::MAX)].into(), ..SetGuard::default() };
        self.policy.apply(PolicyChange::Workload(id, Some(Guard { mems: permitted, ..Guard::default() })));
        let good = fs::write(&file, format!("{nodes}\n"));
        let bad = fs::write(&file, "1023");
        let was_armed = self.policy.is_armed();
        self.policy.apply(PolicyChange::Workload(id, None));
        drop(cgroup);

        let events = self.events.pick(|event| event.cgroup == id);
        let has_value = |event: &KernelEvent, wanted: &CpuSet| matches!(&event.what, Happening::Write { value, .. } if value.as_ref() == Some(wanted));
        let written =
            seen(&events, "a write", |event| has_value(event, &nodes) && event.outcome == Outcome::Done);
        self.conclude(Capability::CpusetWrites, "a write was seen", written);
        if try_refusal && was_armed {
            let refused =
                good.is_ok() && bad.is_err() && events.iter().any(|event| event.outcome == Outcome::Refused);
            let how = if programs::has_bpf_lsm() {
                "a bad write was refused, by BPF LSM"
            } else {
                "a bad write was refused, by fmod_ret"
            };
            let result = if refused {
                Ok(())
            } else {
                Err(anyhow!("the hook attached, but did not refuse exactly the bad write"))
            };
            self.conclude(Capability::CpusetRefusal, how, result);
        }
        Ok(())
    }
}
