//! Judging allocations from the host's side: are the devices there, the right ones, and given out once?

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::rules::health::{self, Examination};
use super::suspicions::Suspicions;
use super::{Devices, is_live, owner_of};
use crate::decisions::Decisions;
use crate::findings::Scope;
use crate::known::Known;
use crate::messages::Effect;
use crate::model::{Actor, DeviceAllocation, Event, EventKind, Fault, Holder, Listing, Time};

/// For how long an unbind explains a fault that has yet to show.
const UNBIND_MEMORY: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Health {
    /// By PCI address. `None` for the kernel's own doing.
    unbinds: BTreeMap<String, (Time, Option<Actor>)>,
    first_drivers: BTreeMap<Holder, BTreeMap<String, String>>,
    /// Holders that have unbound a device of their own, as some DPDK programs do. Its driver is their business.
    self_managed: BTreeSet<Holder>,
    pub suspicions: Suspicions,
    /// Holders with a fault on the host's side, which makes a look inside them pointless.
    pub troubled: BTreeSet<Holder>,
    pub unchecked: BTreeSet<String>,
}

impl Devices {
    pub fn on_unbound(&mut self, known: &Known, address: String, actor: Option<Actor>) {
        let is_inside = |holder: &Holder| {
            let mut members = known.workloads.members(&holder.group);
            members.any(|member| actor.as_ref().is_some_and(|actor| member.name().encloses(&actor.cgroup)))
        };
        let owners =
            known.ledger.allocations().iter().filter(|one| one.hardware.iter().any(|own| own.id == address));
        let owners: Vec<_> = owners.map(|allocation| allocation.holder.clone()).filter(is_inside).collect();
        self.health.self_managed.extend(owners);
        self.health.unbinds.insert(address, (known.now, actor));
    }

    pub(super) fn judge_health(&mut self, known: &Known, out: &mut Decisions) {
        if known.ledger.devices.doubt.is_some() {
            return;
        }
        let has_departed = |allocation: &DeviceAllocation| {
            known
                .workloads
                .members(&allocation.holder.group)
                .any(|member| member.listing == Listing::Departed)
        };
        let live: Vec<_> = known
            .ledger
            .allocations()
            .iter()
            .filter(|one| is_live(known, one) && !has_departed(one))
            .collect();
        self.health.keep_to(&live, known.now);
        let mut faults = self.health.examine(known, &live);
        faults.extend(self.lost_entries(known));

        let notes = live.iter().flat_map(|one| one.unchecked.iter().map(move |why| (one, why)));
        let before = std::mem::take(&mut self.health.unchecked);
        for (allocation, why) in notes {
            let owner = owner_of(known, allocation);
            let note = format!("{} of {owner}: {why}", allocation.resource);
            if !before.contains(&note) {
                out.record(Event::new(
                    EventKind::DeviceUnchecked,
                    format!("Not checked: {note}."),
                    Some(&owner),
                ));
            }
            self.health.unchecked.insert(note);
        }

        // By the second look, the event that names an unbinder has been read too.
        let faults = self.health.suspicions.lasting(faults, known.ledger.read_at.unwrap_or_default());
        if self.health.suspicions.is_waiting() {
            out.effects.push(Effect::ConfirmLedger);
        }
        out.findings.set(Scope::DeviceNodes, faults, known.now);
    }

    /// Running containers that the kubelet still lists, without an entry that they had or that their spec asks for.
    fn lost_entries<'a>(&'a self, known: &'a Known) -> impl Iterator<Item = Fault> {
        let listed = known.workloads.iter().filter(|tracked| {
            known.ledger.is_confirmed
                && tracked.state.running
                && matches!(tracked.listing, Listing::Listed { .. })
        });
        listed.flat_map(|tracked| {
            let is_lost = |resource: &&String| {
                self.allocations_of(known, &tracked.holder().group)
                    .all(|allocation| allocation.resource != **resource)
            };
            static NONE: BTreeSet<String> = BTreeSet::new();
            let (name, had) =
                (tracked.name(), self.workloads.get(&tracked.cgroup).map_or(&NONE, |own| &own.resources));
            let asked = known
                .setup
                .requests
                .get(tracked.holder())
                .into_iter()
                .flat_map(|spec| spec.devices.difference(had));
            let lost = had.iter().filter(is_lost).map(|resource| health::entitlement_lost(name, resource));
            lost.chain(asked.filter(is_lost).map(|resource| health::never_given(name, resource)))
        })
    }
}

impl Health {
    fn examine(&mut self, known: &Known, live: &[&DeviceAllocation]) -> Vec<Fault> {
        let unbinders: BTreeMap<_, _> = self
            .unbinds
            .iter()
            .filter_map(|(address, (_, actor))| Some((address.clone(), actor.clone()?)))
            .collect();
        let mut faults = Vec::new();
        self.troubled.clear();
        for allocation in live {
            let first_drivers = self.first_drivers.entry(allocation.holder.clone()).or_default();
            // Before the holder runs, a network plugin may still be binding its devices.
            let runs = known.workloads.find(&allocation.holder).is_some_and(|tracked| tracked.state.running);
            for hardware in allocation.hardware.iter().filter(|_| runs) {
                if let Some(driver) = &hardware.driver {
                    first_drivers.entry(hardware.id.clone()).or_insert_with(|| driver.clone());
                }
            }
            let owner = owner_of(known, allocation);
            let found =
                Examination { owner: &owner, allocation, first_drivers, unbinders: &unbinders }.faults();
            if !found.is_empty() {
                self.troubled.insert(allocation.holder.clone());
            }
            if !self.self_managed.contains(&allocation.holder)
                || allocation.hardware.iter().any(|one| !one.present)
            {
                faults.extend(found);
            }
        }
        for (id, first, second) in health::double_allocations(live) {
            let Some((first, second)) = live.get(first).zip(live.get(second)) else { continue };
            self.troubled.extend([first.holder.clone(), second.holder.clone()]);
            faults.push(health::given_twice(id, &owner_of(known, first), &owner_of(known, second)));
        }
        for (path, one, other) in health::rival_grants(live) {
            faults.push(health::given_twice(path, &owner_of(known, one), &owner_of(known, other)));
        }
        for (id, first, last) in health::overbookings(live) {
            faults.push(health::overbooked(id, &owner_of(known, first), &owner_of(known, last)));
        }
        faults
    }

    fn keep_to(&mut self, live: &[&DeviceAllocation], now: Time) {
        let holders: BTreeSet<_> = live.iter().map(|allocation| &allocation.holder).collect();
        self.first_drivers.retain(|holder, _| holders.contains(holder));
        self.self_managed.retain(|holder| holders.contains(holder));
        self.unbinds.retain(|_, (at, _)| now < *at + UNBIND_MEMORY);
    }
}
