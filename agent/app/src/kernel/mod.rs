//! The agent's side of the kernel programs: loading and proving them, writing their policy, reading their events.

mod btf;
mod capability;
mod config_watch;
mod decoder;
mod events;
mod handover;
mod layout;
mod mirrored;
mod modify_return;
pub mod pins;
mod policy;
mod programs;
mod skips;
mod socket_policy;
mod socket_trial;
mod tracer;
mod trial;
mod witnesses;

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;

use allocguard_abi::layout::Layout;
use anyhow::{Context, Result, bail, ensure};
use aya::{Btf, EbpfLoader};
use aya_log::EbpfLogger;
use nix::sched::{CloneFlags, unshare};

pub use self::capability::{Capability, Coverage, Status};
use self::config_watch::ConfigWatch;
pub use self::events::{Call, Events, FailedBind, Happening, KernelEvent, Service, SocketHappening, Steered};
pub use self::policy::Policy;
pub use self::programs::capability_of;
use self::programs::{Dormant, Loaded};
use self::skips::Skips;
pub use self::socket_policy::{GuardedSocket, SocketPolicy};
pub use self::tracer::{Tracer, Visited};
pub use self::trial::open_trial_device;
use self::witnesses::Witnesses;
use crate::host::cgroups::Hierarchy;
use crate::host::sockets;
use crate::host::watch::WatchedPaths;
use crate::memory;
use crate::settings::Settings;

static OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/programs.o"));
const BTF_PATH: &str = "/sys/kernel/btf/vmlinux";

pub struct Kernel {
    pub events: Events,
    pub policy: Policy,
    pub sockets: SocketPolicy,
    pub config: ConfigWatch,
    pub skips: Skips,
    pub coverage: Coverage,
    /// There is one while context switches are traced.
    pub tracer: Option<Tracer>,
    /// Witnesses are loaded only where something is refused by the ledger.
    witnesses: Option<Witnesses>,
    hierarchy: Hierarchy,
    links: BTreeMap<&'static str, Link>,
    dormant: Dormant,
    /// Where the links are pinned.
    folder: Option<PathBuf>,
    log: Option<EbpfLogger<&'static dyn log::Log>>,
}

/// What keeps a program attached.
enum Link {
    Held(std::os::fd::OwnedFd),
    /// The pin alone, so that `unload` can detach the program whatever state this process is in.
    Pinned(PathBuf),
}

/// Where the programs find struct members, and the functions that they hook.
fn read_types(hierarchy: &Hierarchy) -> Result<(Layout, Btf)> {
    const UNSUPPORTED: &str = "this kernel is not supported; Linux 5.10 or later is needed";
    let btf = std::fs::read(BTF_PATH).with_context(|| {
        format!("cannot read {BTF_PATH}; use a kernel built with CONFIG_DEBUG_INFO_BTF=y, with /sys mounted")
    })?;
    let types = btf::Types::parse(&btf).context("its BTF is of an unknown form").context(UNSUPPORTED)?;
    let (layout, hooked) =
        (layout::read(&types, hierarchy).context(UNSUPPORTED)?, types.with_only(programs::is_hooked()));
    // Each of these steps takes as much memory as the running agent.
    drop(btf);
    memory::return_free();
    Ok((layout, Btf::parse(&hooked, Default::default()).context(UNSUPPORTED)?))
}

/// A new loader parses all the kernel's types, for relocations of which the programs have none. That takes more memory than
/// all the rest of the agent, and has no switch. So it is made by a thread for which there is no `/sys`.
fn bare_loader<'a>() -> Result<EbpfLoader<'a>> {
    let make = || {
        let _ = unshare(CloneFlags::CLONE_FS).and_then(|()| nix::unistd::chroot("/proc/self/fdinfo"));
        let mut loader = EbpfLoader::new();
        loader.btf(None);
        loader
    };
    std::thread::scope(|scope| {
        std::thread::Builder::new().spawn_scoped(scope, make)?.join().ok().context("cannot make a loader")
    })
}

impl Kernel {
    /// Attaches what the settings need, and tries each capability. Fails only if nothing at all can be loaded.
    pub fn start(hierarchy: &Hierarchy, settings: &Settings) -> Result<Self> {
        ensure!(
            nix::unistd::geteuid().is_root(),
            "this process is not root; run it as root, or in a privileged container"
        );
        let mut loader = bare_loader()?;
        memory::return_code();
        let (layout, btf) = read_types(hierarchy)?;
        memory::return_free();
        // Before Linux 5.11, maps count as locked memory.
        let _ =
            nix::sys::resource::setrlimit(nix::sys::resource::Resource::RLIMIT_MEMLOCK, u64::MAX, u64::MAX);
        let tells_all_writes = u32::from(settings.engine().log_all_writes);
        Tracer::size_maps(&mut loader, settings.traces_intruders().then_some(layout.cpu_count));
        let mut ebpf = loader
            .override_global("TELLS_ALL_WRITES", &tells_all_writes, true)
            .override_global("LAYOUT", bytemuck::bytes_of(&layout), true)
            .load(OBJECT)
            .context("cannot create eBPF maps; this needs CAP_BPF, CAP_PERFMON and CAP_SYS_ADMIN, and no kernel lockdown")?;
        let Loaded { links, mut coverage, dormant, skips } =
            programs::attach_all(&mut ebpf, &btf, hierarchy, settings);
        drop(btf);
        memory::return_free();
        let witnesses = coverage.contains_key(&Capability::LedgerSignal).then(|| Witnesses::load(&mut ebpf));
        if let Some(Err(error)) = &witnesses {
            coverage.insert(
                Capability::LedgerSignal,
                Status::Missing(format!("cannot look at files: {error:#}")),
            );
        }
        let log = EbpfLogger::init(&mut ebpf).ok();
        let mut kernel = Self {
            events: Events::new(&mut ebpf, layout.cpu_count)?,
            policy: Policy::new(&mut ebpf, settings.lease())?,
            sockets: SocketPolicy::new(&mut ebpf)?,
            config: ConfigWatch::new(&mut ebpf)?,
            tracer: settings.traces_intruders().then(|| Tracer::new(&mut ebpf)).transpose()?,
            dormant,
            skips,
            witnesses: witnesses.and_then(Result::ok),
            folder: None,
            links: links.into_iter().map(|(name, link)| (name, Link::Held(link))).collect(),
            hierarchy: hierarchy.clone(),
            coverage,
            log,
        };
        kernel.prove();
        kernel.prove_sockets();
        kernel.prove_runtime_callers();
        kernel.prove_failed_binds();
        kernel.prove_config_writes();
        kernel.prove_isolation();
        if !sockets::can_look() {
            let why = "other processes' sockets cannot be seen, so no socket or NRI rule applies; that needs CAP_SYS_PTRACE and the host's PID namespace";
            kernel.dormant.clear();
            kernel.give_up(Capability::SocketEvents, why.to_owned());
            if kernel.coverage.contains_key(&Capability::SocketRefusal) {
                kernel.give_up(Capability::SocketRefusal, why.to_owned());
            }
        }
        Ok(kernel)
    }

    /// Attaches the hooks for NRI, the first time that it is called. Returns whether the coverage changed.
    pub fn attach_nri(&mut self) -> bool {
        let dormant = std::mem::take(&mut self.dormant);
        if dormant.is_empty() {
            return false;
        }
        let mut failures = Vec::new();
        for (name, capability, program) in dormant {
            self.coverage.insert(capability, Status::Waiting("it is not tried while disarmed".to_owned()));
            match program
                .and_then(|program| programs::attach(program, &self.hierarchy, name, &mut self.skips))
            {
                Ok(link) => drop(self.links.insert(name, Link::Held(link))),
                Err(error) => failures.push((capability, format!("cannot attach {name}: {error:#}"))),
            }
        }
        failures.into_iter().for_each(|(capability, why)| self.give_up(capability, why));
        self.prove_nri();
        if let Err(error) = self.pin_links() {
            tracing::warn!("{error:#}");
        }
        true
    }

    /// Call this before the files are read. Returns the generation for which that reading may be armed, or why
    /// the kernel could not tell when it is out of date.
    pub fn follow_ledger(&mut self, followed: &WatchedPaths) -> Result<Option<u64>> {
        self.policy.watch_files(&followed.names);
        if let Some(witnesses) = &self.witnesses {
            // Witnesses of an earlier reading would call for a new one again and again.
            witnesses.show(&followed.steps).inspect_err(|_| drop(witnesses.show(&[])))?;
            // The kubelet carries on from memory there, and its attempts to save reach no hook.
            let read_only =
                followed.steps.iter().find(|step| step.holds_content && step.is_a_read_only_folder());
            if let Some(folder) = read_only {
                bail!(
                    "{} is read-only, so a change of the ledger would leave no trace",
                    folder.path.display()
                );
            }
        }
        Ok(self.policy.generation())
    }

    /// Whether the kernel finds the ledger's files changed since [`Self::follow_ledger`].
    pub fn finds_ledger_changed(&self) -> bool {
        self.witnesses.as_ref().is_some_and(|witnesses| !witnesses.hold(&self.policy))
    }

    pub fn has_proven(&self, capability: Capability) -> bool {
        matches!(self.coverage.get(&capability), Some(Status::Proven(_)))
    }

    /// How many events were lost since the last call, for want of room or because their hook did not run.
    pub fn take_losses(&mut self) -> u64 {
        self.policy.take_losses() + self.skips.take_writes()
    }

    /// Passes the programs' own log lines on.
    pub fn flush_log(&mut self) {
        if let Some(log) = &mut self.log {
            log.flush();
        }
    }

    /// Records that a capability does not work, and detaches the programs that only it needs.
    fn give_up(&mut self, capability: Capability, why: String) {
        for name in programs::names_of(capability) {
            if let Some(Link::Pinned(path)) = self.links.remove(name) {
                let _ = std::fs::remove_file(path);
            }
        }
        self.coverage.insert(capability, Status::Missing(why));
        if capability == Capability::LedgerSignal {
            self.witnesses = None;
            for dependent in [Capability::CpusetRefusal, Capability::DeviceRefusal] {
                if self.coverage.contains_key(&dependent) {
                    self.give_up(dependent, format!("it is safe only with {capability}"));
                }
            }
        }
    }
}

impl AsFd for Kernel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }
}
