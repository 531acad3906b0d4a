//! libvirt's QEMU domains: the status that its daemon saves for each. Its sockets are never touched, since that would
//! start it. Each vCPU, each I/O thread and the emulator have a cgroup, and each of those is a workload.

mod layout;
mod nova;
mod status;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use allocguard_core::model::{CpuSet, Doubt, Holder, Resource, Terms, Workload, WorkloadName};
use anyhow::Result;
use async_trait::async_trait;

use self::layout::{EMULATOR, Thread};
use self::nova::Nova;
use self::status::{Domain, HostDevice};
use super::devices::{Handout, Resolver};
use super::secondary::{Demand, Exclusive, Promises, Saved, daemon_runs};
use super::{Authority, Kind, News, Pace, Reading, Recognition};
use crate::host::cgroups::Hierarchy;
use crate::host::cpusets;
use crate::host::watch::Watch;

pub const KIND: Kind = Kind {
    name: "libvirt",
    title: "libvirt",
    covers: "QEMU domains' vCPU, emulator and I/O thread pins, and their host devices",
    start: |surroundings| Ok(Box::new(Libvirt::new(surroundings)?)),
    setting: |settings| settings.libvirt,
    may_own: |path| {
        Thread::parse(path).is_some()
            || DAEMONS.iter().any(|name| path.ends_with(&format!("/{name}.service")))
    },
    daemons: &DAEMONS,
    terms: Terms { plugs_devices: true, pins_at_creation: false, ..Kind::SECONDARY.terms },
    ..Kind::SECONDARY
};

const DAEMONS: [&str; 2] = ["libvirtd", "virtqemud"];
const STATUS_FOLDER: &str = "/run/libvirt/qemu";

struct Libvirt {
    statuses: BTreeMap<PathBuf, Saved<Domain>>,
    /// By cgroup path.
    threads: BTreeMap<String, Thread>,
    nova: Nova,
    hierarchy: Hierarchy,
    resolver: Resolver,
    demand: Demand,
    has_new_names: bool,
}

fn status_files() -> impl Iterator<Item = PathBuf> {
    let paths = fs::read_dir(STATUS_FOLDER).into_iter().flatten().flatten().map(|entry| entry.path());
    paths.filter(|path| path.extension().is_some_and(|extension| extension == "xml"))
}

fn holder_of(thread: &Thread) -> Holder {
    Holder::new(&format!("libvirt-{}", thread.domain_id), &thread.name)
}

fn status_of<'a>(
    statuses: &'a BTreeMap<PathBuf, Saved<Domain>>,
    thread: &Thread,
) -> Option<(&'a Saved<Domain>, &'a Domain)> {
    let mut all = statuses.values().filter_map(|saved| Some((saved, saved.value.as_ref()?)));
    all.find(|(_, domain)| domain.id == thread.domain_id)
}

fn name_of(thread: &Thread, domain: Option<&Domain>, cgroup_path: &str) -> WorkloadName {
    let domain = domain.map_or(&thread.short_name, |domain| &domain.name);
    WorkloadName {
        name: format!("{}/{domain}/{}", KIND.name, thread.name),
        authority: Some(KIND.name.to_owned()),
        domain: Some(domain.clone()),
        cgroup: Some(cgroup_path.to_owned()),
        ..WorkloadName::default()
    }
}

/// QEMU's process opens these on the host's own paths.
fn give_devices(domain: &Domain, holder: &Holder, resolver: &mut Resolver, promises: &mut Promises) {
    for device in &domain.devices {
        let (address, node) = match device {
            HostDevice::Pci(address) => (Some(&**address), None),
            HostDevice::Usb(node) => (None, Some(node.clone())),
            HostDevice::Mediated(uuid) => {
                let group = fs::read_link(Path::new("/sys/bus/mdev/devices").join(uuid).join("iommu_group"));
                (None, group.ok().and_then(|link| Some(format!("/dev/vfio/{}", link.file_name()?.to_str()?))))
            }
        };
        let (names, host_nodes) = (Vec::from_iter(address), Vec::from_iter(node.as_deref()));
        promises.give(
            holder,
            "hostdev",
            resolver.resolve(&Handout { names, host_nodes, ..Handout::default() }),
            true,
        );
    }
}

impl Libvirt {
    fn new(surroundings: &super::Surroundings) -> Result<Self> {
        let (statuses, threads, nova, demand, has_new_names) = Default::default();
        let (hierarchy, resolver) = (surroundings.hierarchy()?, Resolver::new(Vec::new()));
        Ok(Self { statuses, threads, nova, hierarchy, resolver, demand, has_new_names })
    }

    /// A status that has gone is kept while its domain has cgroups.
    fn refresh(&mut self) {
        let has_threads = |domain: &Domain| self.threads.values().any(|thread| thread.domain_id == domain.id);
        self.statuses.retain(|path, saved| saved.value.as_ref().is_some_and(has_threads) || path.exists());
        self.statuses.values_mut().for_each(Saved::refresh);
        for path in status_files() {
            self.statuses.entry(path).or_insert_with_key(|path| Saved::read(path.clone(), Domain::parse));
        }
    }

    /// A file that could never be read is the likely one.
    fn why_unknown(&self, thread: &Thread) -> Doubt {
        let unread = self.statuses.values().filter(|saved| saved.value.is_none()).find_map(Saved::doubt);
        let lack =
            || format!("it has no status for domain {}, {}, which runs", thread.domain_id, thread.short_name);
        unread.unwrap_or_else(|| Doubt::new(STATUS_FOLDER, lack()))
    }

    fn promise_cpus(
        &self,
        path: &str,
        thread: &Thread,
        domain: &Domain,
        online: &CpuSet,
        promises: &mut Promises,
    ) {
        let holder = holder_of(thread);
        let mut leave_unchecked =
            |why| promises.leave_unchecked(&holder, &name_of(thread, Some(domain), path).into(), why);
        let declared = Exclusive::parse(domain.exclusive.as_deref());
        let dedicated = if domain.is_novas { self.nova.dedicated_cpus() } else { Ok(None) };
        if let Some(error) =
            declared.as_ref().err().or(dedicated.as_ref().err()).filter(|_| thread.name == EMULATOR)
        {
            leave_unchecked(format!("as an owner, since {error}"));
        }
        // A pin to all CPUs is how one is taken back.
        let pin = domain.pins.get(&thread.name).or(domain.cpus.as_ref());
        let Some(cpus) = pin.filter(|cpus| !online.is_subset(cpus)) else { return };
        if !self.hierarchy.configured_file(&self.hierarchy.directory(path), Resource::Cpus).exists() {
            if self.hierarchy.is_populated(path) {
                leave_unchecked(
                    "which libvirt pins without a cpuset; see cgroup_controllers in qemu.conf".to_owned(),
                );
            }
            return;
        }
        let is_declared = declared.is_ok_and(|declared| declared.cpus) && thread.name.starts_with("vcpu");
        let is_dedicated = dedicated.ok().flatten().is_some_and(|dedicated| cpus.is_subset(dedicated));
        promises.pin(&holder, cpus, is_declared || is_dedicated);
    }

    /// Without `cpu`, `cpuacct` and `cpuset` among its `cgroup_controllers`, libvirt makes no cgroups for threads.
    fn note_domains_without_threads(&self, promises: &mut Promises) {
        for domain in self.statuses.values().filter_map(|saved| saved.value.as_ref()) {
            let has_promises = !domain.pins.is_empty() || domain.cpus.is_some() || !domain.devices.is_empty();
            let has_threads = self.threads.values().any(|thread| thread.domain_id == domain.id);
            if has_promises && !has_threads && Path::new("/proc").join(domain.pid.to_string()).exists() {
                let thread =
                    Thread { domain_id: domain.id, short_name: String::new(), name: EMULATOR.to_owned() };
                let name = WorkloadName { cgroup: None, ..name_of(&thread, Some(domain), "") };
                promises.leave_unchecked(
                    &holder_of(&thread),
                    &name.into(),
                    "whose threads have no cgroups".to_owned(),
                );
            }
        }
    }
}

#[async_trait(?Send)]
impl Authority for Libvirt {
    fn describe(&self) -> Result<String> {
        Ok(KIND.title.to_owned())
    }

    fn read(&mut self, _watch: &mut Watch, _pace: Pace) -> Reading {
        let (mut promises, online) = (Promises::begin(), cpusets::online_cpus().unwrap_or_default());
        let known = |own: &Self| own.threads.values().filter_map(|one| status_of(&own.statuses, one)).count();
        let known_before = known(self);
        self.refresh();
        self.has_new_names |= known(self) != known_before;
        self.resolver.begin_pass();
        if self.statuses.values().any(|saved| saved.value.as_ref().is_some_and(|domain| domain.is_novas)) {
            self.nova.refresh();
        }
        for (path, thread) in &self.threads {
            let (holder, status) = (holder_of(thread), status_of(&self.statuses, thread));
            promises.list(&holder.group);
            let doubt = status.map_or_else(|| Some(self.why_unknown(thread)), |(saved, _)| saved.doubt());
            if let Some(doubt) = doubt.filter(|_| self.hierarchy.is_populated(path)) {
                promises.doubt(&holder.group, doubt);
            }
            let Some((saved, domain)) = status else { continue };
            promises.note_save(saved.changed_at);
            self.promise_cpus(path, thread, domain, &online, &mut promises);
            if thread.name == EMULATOR {
                give_devices(domain, &holder, &mut self.resolver, &mut promises);
            }
        }
        self.note_domains_without_threads(&mut promises);
        promises.applied_by(&DAEMONS)
    }

    fn recognise(&mut self, cgroup_path: &str, _may_ask: bool) -> Recognition {
        let Some(thread) = Thread::parse(cgroup_path) else { return Recognition::NotAWorkload };
        if !self.threads.contains_key(cgroup_path) {
            if status_of(&self.statuses, &thread).is_none_or(|(saved, _)| !saved.is_current()) {
                self.refresh();
            }
            // Anywhere else, one without a status is that of a libvirt in a container.
            if !cgroup_path.starts_with("/machine") && status_of(&self.statuses, &thread).is_none() {
                return Recognition::NotAWorkload;
            }
            self.demand.make();
        }
        let name =
            name_of(&thread, status_of(&self.statuses, &thread).map(|(_, domain)| domain), cgroup_path);
        let workload = Workload::new(holder_of(&thread), name);
        self.threads.insert(cgroup_path.to_owned(), thread);
        Some(workload).into()
    }

    fn is_as_last_read(&mut self) -> bool {
        self.statuses.values().all(Saved::is_current)
            && self.threads.values().all(|thread| status_of(&self.statuses, thread).is_some())
            && self.nova.is_current()
            && self.resolver.is_host_unchanged()
    }

    async fn news(&mut self) -> News {
        self.demand.news().await
    }

    fn read_afresh(&self) {
        self.demand.make();
    }

    fn is_absent(&mut self) -> bool {
        self.threads.is_empty()
            && status_files().next().is_none()
            && !DAEMONS.iter().any(|name| daemon_runs(&format!("/run/{name}.pid"), name))
    }

    fn has_new_names(&mut self) -> bool {
        std::mem::take(&mut self.has_new_names)
    }

    fn forget(&mut self, cgroup_path: &str) {
        self.threads.remove(cgroup_path);
    }
}
