//! Judging allocations from the host's side: are the devices there, the right ones, and given out once?

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::suspicions::Suspicions;
use crate::engine::findings::Scope;
use crate::engine::{Effect, Engine};
use crate::model::{Actor, DeviceAllocation, Event, EventKind, Fault, Holder, Listing, Time};
use crate::rules::device::health::{self, Examination};

/// For how long an unbind explains a fault that has yet to show.
const UNBIND_MEMORY: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Memory {
    /// By PCI address. `None` for the kernel's own doing.
    unbinds: BTreeMap<String, (Time, Option<Actor>)>,
    first_drivers: BTreeMap<Holder, BTreeMap<String, String>>,
    /// Holders that have unbound a device of their own, as some DPDK programs do. Its driver is their business.
    self_managed: BTreeSet<Holder>,
    suspicions: Suspicions,
    /// Holders with a fault on the host's side, which makes a look inside them pointless.
    pub troubled: BTreeSet<Holder>,
    unchecked: BTreeSet<String>,
}

impl Engine {
    pub(in crate::engine) fn on_unbound(&mut self, address: String, actor: Option<Actor>, now: Time) {
        let is_inside = |holder: &Holder| {
            let mut members = self.node.members(&holder.group);
            members
                .any(|(_, member)| actor.as_ref().is_some_and(|actor| member.name().encloses(&actor.cgroup)))
        };
        let owners =
            self.ledger.allocations().iter().filter(|one| one.hardware.iter().any(|own| own.id == address));
        let owners: Vec<_> = owners.map(|allocation| allocation.holder.clone()).filter(is_inside).collect();
        self.devices.health.self_managed.extend(owners);
        self.devices.health.unbinds.insert(address, (now, actor));
    }

    pub(super) fn judge_device_health(&mut self, now: Time) {
        if self.ledger.devices.doubt.is_some() {
            return;
        }
        let mut memory = std::mem::take(&mut self.devices.health);
        let has_departed = |allocation: &DeviceAllocation| {
            self.node.members(&allocation.holder.group).any(|(_, member)| member.listing == Listing::Departed)
        };
        let live: Vec<_> =
            self.ledger.allocations().iter().filter(|one| self.is_live(one) && !has_departed(one)).collect();
        memory.keep_to(&live, now);
        let mut faults = self.examine(&live, &mut memory);
        faults.extend(self.lost_entries());

        let notes = live.iter().flat_map(|one| one.unchecked.iter().map(move |why| (one, why)));
        let (before, mut events) = (std::mem::take(&mut memory.unchecked), Vec::new());
        for (allocation, why) in notes {
            let owner = self.owner_of(allocation);
            let note = format!("{} of {owner}: {why}", allocation.resource);
            if !before.contains(&note) {
                events.push(Event::new(
                    EventKind::DeviceUnchecked,
                    format!("Not checked: {note}."),
                    Some(&owner),
                ));
            }
            memory.unchecked.insert(note);
        }
        self.effects.extend(events.into_iter().map(Effect::from));

        // By the second look, the event that names an unbinder has been read too.
        let faults = memory.suspicions.lasting(faults, self.read_at.unwrap_or_default());
        if memory.suspicions.is_waiting() {
            self.effects.push(Effect::ConfirmLedger);
        }
        self.findings.set(Scope::DeviceNodes, faults, now);
        self.devices.health = memory;
    }

    fn examine(&self, live: &[&DeviceAllocation], memory: &mut Memory) -> Vec<Fault> {
        let unbinders: BTreeMap<_, _> = memory
            .unbinds
            .iter()
            .filter_map(|(address, (_, actor))| Some((address.clone(), actor.clone()?)))
            .collect();
        let mut faults = Vec::new();
        memory.troubled.clear();
        for allocation in live {
            let first_drivers = memory.first_drivers.entry(allocation.holder.clone()).or_default();
            // Before the holder runs, a network plugin may still be binding its devices.
            let runs = self.node.find(&allocation.holder).is_some_and(|tracked| tracked.state.running);
            for hardware in allocation.hardware.iter().filter(|_| runs) {
                if let Some(driver) = &hardware.driver {
                    first_drivers.entry(hardware.id.clone()).or_insert_with(|| driver.clone());
                }
            }
            let owner = self.owner_of(allocation);
            let found =
                Examination { owner: &owner, allocation, first_drivers, unbinders: &unbinders }.faults();
            if !found.is_empty() {
                memory.troubled.insert(allocation.holder.clone());
            }
            if !memory.self_managed.contains(&allocation.holder)
                || allocation.hardware.iter().any(|one| !one.present)
            {
                faults.extend(found);
            }
        }
        for (id, first, second) in health::double_allocations(live) {
            let Some((first, second)) = live.get(first).zip(live.get(second)) else { continue };
            memory.troubled.extend([first.holder.clone(), second.holder.clone()]);
            faults.push(health::given_twice(id, &self.owner_of(first), &self.owner_of(second)));
        }
        for (path, one, other) in health::rival_grants(live) {
            faults.push(health::given_twice(path, &self.owner_of(one), &self.owner_of(other)));
        }
        for (id, first, last) in health::overbookings(live) {
            faults.push(health::overbooked(id, &self.owner_of(first), &self.owner_of(last)));
        }
        faults
    }

    /// Running containers that the kubelet still lists, without an entry that they had or that their spec asks for.
    fn lost_entries(&self) -> impl Iterator<Item = Fault> {
        let listed = self.node.workloads.values().filter(|tracked| {
            self.ledger_confirmed
                && tracked.state.running
                && matches!(tracked.listing, Listing::Listed { .. })
        });
        listed.flat_map(|tracked| {
            let is_lost = |resource: &&String| {
                self.allocations_of(&tracked.workload.holder.group)
                    .all(|allocation| allocation.resource != **resource)
            };
            let (name, had) = (tracked.name(), &tracked.devices.resources);
            let asked = self
                .request_of(&tracked.workload.holder)
                .into_iter()
                .flat_map(|spec| spec.devices.difference(had));
            let lost = had.iter().filter(is_lost).map(|resource| health::entitlement_lost(name, resource));
            lost.chain(asked.filter(is_lost).map(|resource| health::never_given(name, resource)))
        })
    }

    /// Whether something awaits a second look.
    pub fn suspects_a_device(&self) -> bool {
        self.devices.health.suspicions.is_waiting()
            || self.node.workloads.values().any(|tracked| tracked.devices.reach.suspicions.is_waiting())
    }

    /// The parts of live allocations that cannot be checked, described for people.
    pub fn unchecked_devices(&self) -> impl Iterator<Item = &String> {
        let inside = self.node.workloads.values().flat_map(|tracked| &tracked.devices.reach.unchecked);
        self.devices.health.unchecked.iter().chain(inside)
    }
}

impl Memory {
    fn keep_to(&mut self, live: &[&DeviceAllocation], now: Time) {
        let holders: BTreeSet<_> = live.iter().map(|allocation| &allocation.holder).collect();
        self.first_drivers.retain(|holder, _| holders.contains(holder));
        self.self_managed.retain(|holder| holders.contains(holder));
        self.unbinds.retain(|_, (at, _)| now < *at + UNBIND_MEMORY);
    }
}
