//! Judging allocations from the host's side: are the devices there, the right ones, and given out once?

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::rules::health::{self, Examination};
use super::suspicions::Suspicions;
use super::{Devices, is_in_doubt, is_live, owner_of};
use crate::decisions::Decisions;
use crate::findings::Scope;
use crate::known::Known;
use crate::ledger::CurrentLedger;
use crate::messages::Effect;
use crate::model::{
    Actor, AuthorityId, DeviceAllocation, Event, EventKind, Fault, Holder, Listing, ResourceName, Rule, Time,
};

/// For how long an unbind explains a fault that has yet to show.
const UNBIND_MEMORY: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Health {
    /// When and by whom each PCI address was last unbound. An actor of `None` is the kernel itself.
    unbinds: BTreeMap<String, (Time, Option<Actor>)>,
    first_drivers: BTreeMap<Holder, BTreeMap<String, String>>,
    /// Holders that have unbound a device of their own, as some DPDK programs do. Its driver is their business.
    self_managed: BTreeSet<Holder>,
    pub examined: BTreeMap<AuthorityId, Examined>,
}

/// What was found of one authority's allocations. While its ledger is in doubt, this stays as it was.
#[derive(Default)]
pub struct Examined {
    pub suspicions: Suspicions,
    faults: Vec<Fault>,
    /// Holders with a fault on the host's side, which makes a look inside them pointless.
    troubled: BTreeSet<Holder>,
    pub unchecked: BTreeSet<String>,
}

impl Devices {
    pub fn on_unbound(&mut self, known: &Known, address: String, actor: Option<Actor>) {
        let is_inside = |holder: &Holder| {
            let mut members = known.workloads.members(&holder.group);
            members.any(|member| actor.as_ref().is_some_and(|actor| member.name().encloses(&actor.cgroup)))
        };
        let owners = known
            .ledgers
            .iter()
            .flat_map(|ledger| ledger.allocations())
            .filter(|one| one.hardware.iter().any(|own| own.id == address));
        let owners: Vec<_> = owners.map(|allocation| allocation.holder.clone()).filter(is_inside).collect();
        self.health.self_managed.extend(owners);
        self.health.unbinds.insert(address, (known.now, actor));
    }

    pub(super) fn judge_health(&mut self, known: &Known, out: &mut Decisions) {
        let has_departed = |allocation: &DeviceAllocation| {
            known
                .workloads
                .members(&allocation.holder.group)
                .any(|member| member.listing == Listing::Departed)
        };
        let is_sound = |ledger: &&CurrentLedger| ledger.devices.doubt.is_none();
        let are_all_sound = known.ledgers.iter().all(|ledger| is_sound(&ledger));
        self.health
            .examined
            .retain(|authority, _| known.ledgers.iter().any(|one| one.authority == *authority));
        // An allocation is compared with those of its own ledger and of the ledgers before that.
        let mut live = Vec::new();
        for ledger in known.ledgers.iter().filter(is_sound) {
            let earlier = live.len();
            live.extend(ledger.allocations().iter().filter(|one| is_live(known, one) && !has_departed(one)));
            let mut examined = self.health.examined.remove(&ledger.authority).unwrap_or_default();
            let mut faults = self.health.examine(known, &mut examined.troubled, &live[earlier..]);
            faults.extend(conflicts(known, &mut examined.troubled, &live, earlier));
            faults.extend(self.lost_entries(known, ledger));
            // By the second look, the event that names an unbinder has been read too.
            let mut faults =
                examined.suspicions.lasting(faults, ledger.confirmation.read_at.unwrap_or_default());
            // The other side of a conflict may be in the ledger that cannot be read.
            let may_last = |fault: &Fault| !are_all_sound && fault.rule == Rule::LedgerConflict;
            let lasting = examined
                .faults
                .into_iter()
                .filter(may_last)
                .filter(|old| faults.iter().all(|new| new.about != old.about));
            faults.extend(lasting.collect::<Vec<_>>());
            examined.faults = faults;
            examined.note_unchecked(known, out, &live[earlier..]);
            if examined.suspicions.is_waiting() {
                out.effects.push(Effect::ConfirmLedger);
            }
            self.health.examined.insert(ledger.authority, examined);
        }
        if are_all_sound {
            self.health.keep_to(&live, known.now);
        }
        let faults = self.health.examined.values().flat_map(|one| one.faults.iter().cloned());
        out.findings.set(Scope::DeviceNodes, faults.collect(), known.now);
    }

    /// Running containers that the kubelet still lists, without an entry that they had or that their spec asks for.
    fn lost_entries<'a>(
        &'a self,
        known: &'a Known,
        ledger: &'a CurrentLedger,
    ) -> impl Iterator<Item = Fault> {
        let asking = known.setup.requests.iter().filter(|(_, spec)| !spec.devices.is_empty());
        let asking =
            asking.flat_map(|(holder, _)| known.workloads.members(&holder.group)).map(|one| one.cgroup);
        let concerned: BTreeSet<_> = asking.chain(self.workloads.keys().copied()).collect();
        let listed =
            concerned.into_iter().filter_map(|cgroup| known.workloads.get(cgroup)).filter(|tracked| {
                ledger.confirmation.is_current
                    && tracked.judge == ledger.authority
                    && tracked.state.running
                    && matches!(tracked.listing, Listing::Listed { .. })
                    && !is_in_doubt(known, tracked)
            });
        listed.flat_map(|tracked| {
            let is_lost = |resource: &&ResourceName| {
                self.allocations_of(known, &tracked.holder().group)
                    .all(|allocation| allocation.resource != **resource)
            };
            static NONE: BTreeSet<ResourceName> = BTreeSet::new();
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

/// What is given out twice, apart from what the allocations before `first_own` give out twice among themselves.
fn conflicts(
    known: &Known,
    troubled: &mut BTreeSet<Holder>,
    live: &[&DeviceAllocation],
    first_own: usize,
) -> Vec<Fault> {
    let is_own =
        |allocation: &DeviceAllocation| live.iter().skip(first_own).any(|own| std::ptr::eq(*own, allocation));
    let mut faults = Vec::new();
    for (id, first, second) in health::double_allocations(live) {
        let pair = live.get(first).zip(live.get(second)).filter(|_| first_own <= first.max(second));
        let Some((first, second)) = pair else { continue };
        troubled.extend([first.holder.clone(), second.holder.clone()]);
        faults.push(health::given_twice(id, &owner_of(known, first), &owner_of(known, second)));
    }
    for (path, one, other) in
        health::rival_grants(live).into_iter().filter(|(_, one, other)| is_own(one) || is_own(other))
    {
        faults.push(health::given_twice(path, &owner_of(known, one), &owner_of(known, other)));
    }
    for (id, first, last) in health::overbookings(live).into_iter().filter(|(_, _, last)| is_own(last)) {
        faults.push(health::overbooked(id, &owner_of(known, first), &owner_of(known, last)));
    }
    faults
}

impl Examined {
    /// Records each note that is new.
    fn note_unchecked(&mut self, known: &Known, out: &mut Decisions, live: &[&DeviceAllocation]) {
        let before = std::mem::take(&mut self.unchecked);
        for (allocation, why) in live.iter().flat_map(|one| one.unchecked.iter().map(move |why| (one, why))) {
            let owner = owner_of(known, allocation);
            let note = format!("{} of {owner}: {why}", allocation.resource);
            if !before.contains(&note) {
                out.record(Event::new(
                    EventKind::DeviceUnchecked,
                    format!("Not checked: {note}."),
                    Some(&owner),
                ));
            }
            self.unchecked.insert(note);
        }
    }
}

impl Health {
    pub fn is_troubled(&self, holder: &Holder) -> bool {
        self.examined.values().any(|one| one.troubled.contains(holder))
    }

    fn examine(
        &mut self,
        known: &Known,
        troubled: &mut BTreeSet<Holder>,
        live: &[&DeviceAllocation],
    ) -> Vec<Fault> {
        let unbinders: BTreeMap<_, _> = self
            .unbinds
            .iter()
            .filter_map(|(address, (_, actor))| Some((address.clone(), actor.clone()?)))
            .collect();
        let mut faults = Vec::new();
        troubled.clear();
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
                troubled.insert(allocation.holder.clone());
            }
            if !self.self_managed.contains(&allocation.holder)
                || allocation.hardware.iter().any(|one| !one.present)
            {
                faults.extend(found);
            }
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
