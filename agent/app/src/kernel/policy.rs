//! Writing the engine's policy into the kernel's maps.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use allocguard_abi::cpulist::{CPU_MASKS, LENIENT_CPU_MASKS, Masks, fingerprint};
use allocguard_abi::event::counter;
use allocguard_abi::hold;
use allocguard_abi::policy::{self, Control, FileKey, Grant, Permit, SetRule, Workload, devices};
use allocguard_core::engine::Input;
use allocguard_core::model::{
    CgroupId, CpuGuard, CpuSet, DeviceGuard, DeviceKind, DeviceNumber, GroupId, Guard, PolicyChange,
    SetGuard, Time,
};
use anyhow::{Context, Result};
use aya::Ebpf;
use aya::maps::{Array, HashMap, Map, MapData, MapError};
use bytemuck::Zeroable;

use super::mirrored::Mirrored;
use crate::host::clock;
use crate::host::watch::{TEMPORARIES, WatchedFile};

/// Lets aya copy a type that bytemuck has checked.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Plain<T>(pub T);

// SAFETY: bytemuck's `Pod` promises more than aya's asks: any bits are valid, and there is no padding.
unsafe impl<T: bytemuck::Pod> aya::Pod for Plain<T> {}

pub struct Policy {
    pub(super) control: Array<MapData, Plain<Control>>,
    pub(super) counters: Array<MapData, u64>,
    masks: Array<MapData, Plain<Masks>>,
    workloads: HashMap<MapData, u64, Plain<Workload>>,
    pools: HashMap<MapData, u64, Plain<SetRule>>,
    devices: HashMap<MapData, u64, u32>,
    grants: HashMap<MapData, Plain<Grant>, u32>,
    ledger_files: Mirrored<FileKey, u32>,
    quiet_repeats: Mirrored<u64, u32>,
    holds: HashMap<MapData, hold::Key, u64>,
    lease: Duration,
    losses_reported: u64,
    idle_writes_counted: u64,
    /// Copies of what is in the maps, so that only differences are written.
    installed_control: Control,
    installed_devices: BTreeMap<DeviceNumber, bool>,
    installed_grants: BTreeMap<CgroupId, BTreeSet<DeviceNumber>>,
    installed_holds: BTreeSet<hold::Key>,
    /// The workloads that did not fit, and have been logged.
    left_out: BTreeSet<CgroupId>,
    /// A write failed and could not be made harmless, so the maps are not armed until they have been reset.
    is_broken: bool,
    /// A value of the switch that could not be written.
    unwritten_switch: Option<bool>,
}

pub(super) fn take<T: TryFrom<Map, Error = MapError>>(ebpf: &mut Ebpf, name: &str) -> Result<T> {
    Ok(ebpf.take_map(name).with_context(|| format!("no {name} map"))?.try_into()?)
}

fn clear<K: aya::Pod, V: aya::Pod>(map: &mut HashMap<MapData, K, V>) -> Result<(), MapError> {
    map.keys().collect::<Result<Vec<_>, _>>()?.iter().try_for_each(|key| map.remove(key))
}

fn key(device: DeviceNumber) -> u64 {
    policy::device_key(device.kind == DeviceKind::Block, policy::device_number(device.major, device.minor))
}

fn nanoseconds(time: Time) -> u64 {
    time.as_nanos().try_into().unwrap_or(u64::MAX)
}

fn rule(guard: &SetGuard) -> SetRule {
    let permit =
        |set: &CpuSet, until| Permit { fingerprint: fingerprint(set.words()), until_ns: nanoseconds(until) };
    let permitted: Vec<_> = guard.permitted.iter().map(|(set, until)| permit(set, *until)).collect();
    let mut rule = SetRule::new(&permitted, guard.only_protected);
    rule.stored = guard.stored.as_ref().map_or(rule.stored, |set| permit(set, Time::MAX));
    (rule.spared_until_ns, rule.lenient_until_ns) =
        (nanoseconds(guard.spared_until), nanoseconds(guard.lenient_until));
    rule
}

impl Policy {
    pub(super) fn new(ebpf: &mut Ebpf, lease: Duration) -> Result<Self> {
        Ok(Self {
            control: take(ebpf, "CONTROL")?,
            counters: take(ebpf, "COUNTERS")?,
            masks: take(ebpf, "MASKS")?,
            workloads: take(ebpf, "WORKLOADS")?,
            pools: take(ebpf, "POOLS")?,
            devices: take(ebpf, "DEVICES")?,
            grants: take(ebpf, "GRANTS")?,
            ledger_files: Mirrored::new(ebpf, "LEDGER_FILES")?,
            quiet_repeats: Mirrored::new(ebpf, "QUIET_REPEATS")?,
            holds: take(ebpf, "HOLDS")?,
            lease,
            losses_reported: 0,
            idle_writes_counted: 0,
            installed_control: Control::zeroed(),
            installed_devices: BTreeMap::new(),
            installed_grants: BTreeMap::new(),
            installed_holds: BTreeSet::new(),
            left_out: BTreeSet::new(),
            is_broken: false,
            unwritten_switch: None,
        })
    }

    pub fn generation(&self) -> Option<u64> {
        self.counters.get(&counter::GENERATION, 0).ok()
    }

    /// How many events found no room since the last call.
    pub(super) fn take_losses(&mut self) -> u64 {
        let total = self.counters.get(&counter::LOST_EVENTS, 0).unwrap_or(0);
        let new = total.saturating_sub(std::mem::replace(&mut self.losses_reported, total));
        if new > 0 {
            let _ = self.counters.set(counter::LOSSES_REPORTED, total, 0);
        }
        new
    }

    /// Has the kernel only count the cpuset writes with this digest, as long as each repeats the one before.
    pub fn only_count(&mut self, repeat: u64) {
        self.quiet_repeats.add(repeat, 0);
    }

    pub fn tell_all_repeats(&mut self) {
        self.quiet_repeats.set(BTreeMap::new(), false);
    }

    /// How many cpuset writes since the last call changed nothing, and made no event.
    pub fn take_idle_writes(&mut self) -> u64 {
        let total = self.counters.get(&counter::IDLE_WRITES, 0).unwrap_or(self.idle_writes_counted);
        total.saturating_sub(std::mem::replace(&mut self.idle_writes_counted, total))
    }

    pub fn is_armed(&self) -> bool {
        let now = clock::now().as_nanos() as u64;
        self.generation().is_some_and(|generation| self.installed_control.is_armed(generation, now))
            && !self.is_disarmed()
    }

    pub(super) fn is_disarmed(&self) -> bool {
        !self.counters.get(&counter::DISARMED, 0).is_ok_and(|flag| flag == 0)
    }

    pub fn set_disarmed(&mut self, disarmed: bool) {
        let result = self.counters.set(counter::DISARMED, u64::from(disarmed), 0);
        self.unwritten_switch = result.is_err().then_some(disarmed);
        self.check(result);
    }

    /// Returns what the engine has to hear, if the change could not be made.
    pub fn apply(&mut self, change: PolicyChange) -> Option<Input> {
        let mut left_out = None;
        let result = match change {
            PolicyChange::Reset => self.reset(),
            PolicyChange::Disarm => self.set_control(|control| control.lease_end_ns = 0),
            PolicyChange::Arm(_) if self.is_broken => Ok(()),
            PolicyChange::Arm(generation) => {
                let lease_end_ns = (clock::now() + self.lease).as_nanos() as u64;
                self.set_control(|control| {
                    (control.generation, control.lease_end_ns) = (generation, lease_end_ns)
                })
            }
            PolicyChange::Masks(masks) => self
                .set_masks(CPU_MASKS, &masks.protected, &masks.ignored)
                .and_then(|()| self.set_masks(LENIENT_CPU_MASKS, &masks.lenient, &masks.ignored)),
            PolicyChange::Pool(id, Some(guard)) => self.pools.insert(id.0, Plain(rule(&guard)), 0),
            PolicyChange::Pool(id, None) => self.pools.remove(&id.0),
            PolicyChange::Workload(cgroup, guard) => self.set_workload(cgroup, guard).map(|()| {
                left_out = self.left_out.contains(&cgroup).then_some(Input::GuardLeftOut(cgroup));
            }),
            PolicyChange::Devices(devices) => self.set_devices(devices),
            PolicyChange::Holds(holds) => self.set_holds(&holds),
        };
        self.check(result);
        self.is_broken.then_some(Input::PolicyFailed).or(left_out)
    }

    fn check(&mut self, result: Result<(), MapError>) {
        if let Err(error) = result {
            tracing::error!(
                "cannot update the kernel's policy ({error}); nothing is refused until it has been written anew"
            );
            self.is_broken = true;
            let _ = self.set_control(|control| control.lease_end_ns = 0);
        }
    }

    /// After a failure the copies may differ from the maps. Holds stay, since they count while nothing is armed.
    fn reset(&mut self) -> Result<(), MapError> {
        self.set_control(|control| control.lease_end_ns = 0)?;
        clear(&mut self.workloads)?;
        clear(&mut self.pools)?;
        clear(&mut self.grants)?;
        clear(&mut self.devices)?;
        (self.installed_devices, self.installed_grants) = Default::default();
        self.installed_holds = self.holds.keys().collect::<Result<_, _>>()?;
        self.is_broken = false;
        self.unwritten_switch.into_iter().for_each(|disarmed| self.set_disarmed(disarmed));
        Ok(())
    }

    fn set_control(&mut self, change: impl FnOnce(&mut Control)) -> Result<(), MapError> {
        change(&mut self.installed_control);
        self.control.set(0, Plain(self.installed_control), 0)
    }

    fn set_masks(&mut self, index: u32, protected: &CpuSet, ignored: &CpuSet) -> Result<(), MapError> {
        let mut masks = Masks::zeroed();
        masks.protected.iter_mut().zip(protected.words()).for_each(|(slot, word)| *slot = *word);
        masks.ignored.iter_mut().zip(ignored.words()).for_each(|(slot, word)| *slot = *word);
        self.masks.set(index, Plain(masks), 0)
    }

    /// A workload that does not fit is left out, and so allowed everything until the engine tries again.
    fn set_workload(&mut self, cgroup: CgroupId, guard: Option<Guard>) -> Result<(), MapError> {
        let grant = |device: &DeviceNumber| Plain(Grant { cgroup: cgroup.0, device: key(*device) });
        let before = self.installed_grants.remove(&cgroup).unwrap_or_default();
        let mut granted = guard.as_ref().map(|guard| guard.granted.clone()).unwrap_or_default();
        let wanted = granted.len();
        granted.retain(|device| before.contains(device) || self.grants.insert(grant(device), 0, 0).is_ok());
        let entry = guard.as_ref().filter(|_| granted.len() == wanted).map(|guard| Workload {
            cpus: if let CpuGuard::Own(own) = &guard.cpus { rule(own) } else { SetRule::zeroed() },
            pool: if let CpuGuard::Pool(id) = guard.cpus { id.0 } else { 0 },
            mems: rule(&guard.mems),
            devices: match guard.devices {
                DeviceGuard::Off => devices::NEVER,
                DeviceGuard::OnceStarted => devices::ONCE_STARTED,
                DeviceGuard::On => devices::ALWAYS,
            },
            leaf: guard.leaf.map_or(0, |leaf| leaf.0),
            is_orchestrator: guard.is_orchestrator.into(),
        });
        let is_in = entry.is_some_and(|entry| self.workloads.insert(cgroup.0, Plain(entry), 0).is_ok());
        if is_in || guard.is_none() {
            self.left_out.remove(&cgroup);
        }
        if !is_in {
            if guard.is_some() && self.left_out.insert(cgroup) {
                tracing::warn!("the kernel's maps are full, so nothing is refused for cgroup {}", cgroup.0);
            }
            if self.workloads.get(&cgroup.0, 0).is_ok() {
                self.workloads.remove(&cgroup.0)?;
            }
        }
        before.difference(&granted).try_for_each(|device| self.grants.remove(&grant(device)))?;
        if !granted.is_empty() {
            self.installed_grants.insert(cgroup, granted);
        }
        Ok(())
    }

    fn set_devices(&mut self, mut devices: BTreeMap<DeviceNumber, bool>) -> Result<(), MapError> {
        let before = std::mem::take(&mut self.installed_devices);
        before
            .keys()
            .filter(|device| !devices.contains_key(device))
            .try_for_each(|device| self.devices.remove(&key(*device)))?;
        while devices.len() > policy::MAX_DEVICES as usize
            && let Some(extra) = devices.keys().rfind(|device| !before.contains_key(device)).copied()
        {
            tracing::warn!("the kernel's map is full, so opens of {extra} are not watched");
            devices.remove(&extra);
        }
        for (device, guarded) in
            devices.iter().filter(|(device, guarded)| before.get(device) != Some(guarded))
        {
            self.devices.insert(
                key(*device),
                if *guarded { policy::DEVICE_GUARDED } else { policy::DEVICE_WATCHED },
                0,
            )?;
        }
        self.installed_devices = devices;
        Ok(())
    }

    /// A hold that does not fit is left out, and its pod starts.
    fn set_holds(&mut self, holds: &BTreeMap<GroupId, Time>) -> Result<(), MapError> {
        let keyed = holds
            .iter()
            .flat_map(|(uid, until)| hold::keys(uid).into_iter().flatten().map(move |key| (key, until)));
        let wanted: BTreeMap<_, _> = keyed.collect();
        let mut lifted = self.installed_holds.extract_if(.., |key| !wanted.contains_key(key));
        lifted.try_for_each(|key| self.holds.remove(&key))?;
        for (key, until) in wanted {
            if self.holds.insert(key, until.as_nanos() as u64, 0).is_ok() {
                self.installed_holds.insert(key);
            }
        }
        Ok(())
    }

    /// Changes to these files make the policy stale.
    pub fn watch_files(&mut self, files: &[WatchedFile]) {
        let entry = |file: &WatchedFile| {
            FileKey::new(
                file.directory_inode,
                if file.name == TEMPORARIES { FileKey::TEMPORARY } else { file.name.as_bytes() },
            )
        };
        // A name that does not fit is left to the witnesses.
        self.ledger_files.set(files.iter().map(|file| (entry(file), 0)).collect(), false);
    }
}
