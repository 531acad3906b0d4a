//! Joining an overlay's claims with the ledger of the authority that runs the workloads.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use super::{Change, Ledgers, differences};
use crate::model::{
    ApiLedger, Claim, ClaimedCpus, CpuLedger, CpuSet, DeviceLedger, Dispute, GroupId, Holder, Ledger, Limit,
    Overlay, Part, Precedence, Rank,
};

impl Ledgers {
    /// Call this whenever an overlay, a base or the `online` CPUs have changed.
    pub fn join_overlays(&mut self, online: &CpuSet) -> Vec<Change> {
        let (overlays, mut changes) = (std::mem::take(&mut self.overlays), Vec::new());
        for (authority, own) in &overlays {
            let Some(overlay) = &own.overlay else { continue };
            let base = self.get(overlay.base);
            let joining = Joining { own, overlay, base, earlier: self.get(*authority).last_cpus() };
            let (ledger, left_to_base, confirmation) =
                (joining.ledger(online), joining.left_to_base(base.last_cpus()), base.confirmation);
            let current = self.get_mut(*authority);
            (current.base, current.left_to_base) = (Some(overlay.base), left_to_base);
            current.confirmation = confirmation;
            changes.push(current.replace(ledger));
        }
        self.overlays = overlays;
        changes
    }
}

impl Overlay {
    /// The ledger that comes of these claims alone. This is for an authority's tests of its claims.
    pub fn laid_over(&self, base: &Ledger, online: &CpuSet) -> Ledger {
        Joining { own: &Ledger::default(), overlay: self, base, earlier: None }.ledger(online)
    }
}

struct Joining<'a> {
    own: &'a Ledger,
    overlay: &'a Overlay,
    base: &'a Ledger,
    /// The last CPU ledger that came of joining the two.
    earlier: Option<&'a CpuLedger>,
}

fn exclusive_cpus(claim: &Claim) -> Option<&CpuSet> {
    if let ClaimedCpus::Exclusive { cpus, .. } = &claim.cpus { Some(cpus) } else { None }
}

fn has_entry(entries: &BTreeMap<Holder, CpuSet>, group: &str) -> bool {
    entries.range(Holder::new(group, "")..).next().is_some_and(|(holder, _)| *holder.group == *group)
}

impl Joining<'_> {
    /// The base's ledger, with the overlay's CPUs, devices and terms.
    fn ledger(&self, online: &CpuSet) -> Ledger {
        let Self { own, overlay, base, .. } = *self;
        let doubt = base.cpus.doubt.clone().or_else(|| own.cpus.doubt.clone());
        let value = match &base.cpus.value {
            _ if doubt.is_some() => None,
            _ if self.replaces_base() => own.cpus.value.clone(),
            Some(cpus) if overlay.precedence == Some(Precedence::Base) => Some(cpus.clone()),
            cpus => Some(self.cpus(cpus.as_ref(), online)),
        };
        let changed_at = base.devices.value.as_ref().map(|devices| devices.changed_at).unwrap_or_default();
        let winner =
            overlay.precedence.map(|first| if first == Precedence::Base { &base.title } else { &own.title });
        Ledger {
            name: own.name.clone(),
            title: own.title.clone(),
            terms: own.terms,
            cpus: Part { value, doubt },
            mems: if own.mems == Part::default() { &base.mems } else { &own.mems }.clone(),
            devices: Part {
                value: own.devices.value.clone().map(|devices| DeviceLedger { changed_at, ..devices }),
                doubt: base.devices.doubt.clone().or_else(|| own.devices.doubt.clone()),
            },
            roster: base.roster.clone(),
            reconciler: base.reconciler,
            grace: base.grace.max(own.grace),
            api: Some(ApiLedger {
                disputes: base.cpus.value.iter().flat_map(|cpus| self.disputes(cpus)).collect(),
                winner: winner.cloned(),
                ..own.api.clone().unwrap_or_default()
            }),
            other_placer: base.other_placer.clone(),
            overlay: None,
            is_only_watched: own.is_only_watched,
        }
    }

    fn replaces_base(&self) -> bool {
        !self.overlay.placer.is_empty()
    }

    /// The base's entries stand for the groups that the overlay does not override.
    fn cpus(&self, base: Option<&CpuLedger>, online: &CpuSet) -> CpuLedger {
        let claims = &self.overlay.claims;
        let is_overridden =
            |holder: &Holder| claims.get(&holder.group).is_some_and(|claim| claim.rank == Rank::Overrides);
        let mut exclusive = base.map(|base| base.exclusive.clone()).unwrap_or_default();
        exclusive.retain(|holder, _| !is_overridden(holder));
        // A group whose record has become unreadable has not lost its CPUs.
        let earlier = self.earlier.iter().flat_map(|earlier| earlier.exclusive.clone());
        exclusive.extend(earlier.filter(|(holder, _)| self.is_unreadable(&holder.group)));
        let mut lent = CpuSet::default();
        for (group, claim) in claims {
            let ClaimedCpus::Exclusive { cpus, is_lent } = &claim.cpus else { continue };
            let members = claim.members.iter().chain(&claim.passing_members);
            exclusive.extend(members.map(|member| (Holder::new(group, member), cpus.clone())));
            if *is_lent {
                lent = &lent | cpus;
            }
        }
        // Nor have those who borrowed them lost the right to.
        let unreadable = exclusive.iter().filter(|(holder, _)| self.is_unreadable(&holder.group));
        let lent = CpuSet::union_of(unreadable.map(|(_, cpus)| cpus).chain([&lent]));
        let pool = online - &CpuSet::union_of(exclusive.values());
        let free = base.map_or(pool.clone(), |base| &pool | &base.returning);
        let limit = |(group, claim): (&GroupId, &Claim)| {
            let ClaimedCpus::Shared { barred, may_borrow, usual, avoided } = &claim.cpus else { return None };
            let (most, usual) = match base {
                Some(base) if claim.rank == Rank::YieldsToLedger => (free.clone(), &base.pool),
                _ if *may_borrow => (&(&free | &lent) - barred, usual),
                _ => (&free - barred, usual),
            };
            let choices = [usual & &most, &most - avoided];
            let usual = choices.into_iter().find(|cpus| !cpus.is_empty()).unwrap_or_else(|| most.clone());
            (!has_entry(&exclusive, group))
                .then(|| (group.clone(), Limit { most, usual, ..Limit::default() }))
        };
        let (limits, base) = (claims.iter().filter_map(limit).collect(), base.cloned().unwrap_or_default());
        let (gaps, gap_ended) = (base.gaps + 1, base.gap_ended.max(self.overlay.known_since));
        CpuLedger { pool, pool_is_a_limit: true, exclusive, limits, gaps, gap_ended, ..base }
    }

    fn is_unreadable(&self, group: &str) -> bool {
        self.own.api.as_ref().is_some_and(|api| api.unreadable_cpus.contains_key(group))
    }

    /// Returns at most one dispute for each group.
    fn disputes(&self, base: &CpuLedger) -> Vec<Dispute> {
        match &self.own.cpus.value {
            Some(own) if self.replaces_base() => self.disputed_entries(own, base),
            _ => self.disputed_claims(base),
        }
    }

    fn disputed_entries(&self, own: &CpuLedger, base: &CpuLedger) -> Vec<Dispute> {
        let dispute = |holder: &Holder| {
            let claims = [(self.own, own.exclusive.get(holder)), (self.base, base.exclusive.get(holder))];
            Dispute {
                holder: holder.clone(),
                cpus: CpuSet::union_of(claims.iter().filter_map(|(_, cpus)| *cpus)),
                claims: claims.map(|(by, cpus)| (by.title.clone(), cpus.cloned())),
            }
        };
        let holders = differences(&own.exclusive, &base.exclusive);
        holders.dedup_by(|one, other| one.group == other.group).map(dispute).collect()
    }

    fn disputed_claims(&self, base: &CpuLedger) -> Vec<Dispute> {
        let dispute = |(group, claim): (&GroupId, &Claim)| {
            let (holders, own) =
                (|| claim.members.iter().map(|member| Holder::new(group, member)), exclusive_cpus(claim));
            let holder = holders().find(|holder| base.exclusive.get(holder) != own)?;
            let cpus =
                CpuSet::union_of(holders().filter_map(|holder| base.exclusive.get(&holder)).chain(own));
            let claims = [(self.own, own), (self.base, base.exclusive.get(&holder))];
            Some(Dispute { claims: claims.map(|(by, cpus)| (by.title.clone(), cpus.cloned())), holder, cpus })
        };
        let overriding = self
            .overlay
            .claims
            .iter()
            .filter(|(group, claim)| claim.rank == Rank::Overrides && !self.is_unreadable(group));
        overriding.filter_map(dispute).collect()
    }

    /// The groups to which the overlay promises nothing. They keep the base's terms, and stay guarded while the overlay is in doubt.
    fn left_to_base(&self, base: Option<&CpuLedger>) -> BTreeSet<GroupId> {
        let Self { own, overlay, .. } = *self;
        let cuts_the_pool = |base: &&CpuLedger| {
            overlay.precedence == Some(Precedence::Overlay)
                && overlay.claims.values().filter_map(exclusive_cpus).any(|cpus| cpus.intersects(&base.pool))
        };
        let Some(base) = base.filter(|base| !cuts_the_pool(base)) else { return BTreeSet::new() };
        let unreadable =
            own.api.iter().flat_map(|api| api.unreadable_cpus.keys().chain(api.unreadable_devices.keys()));
        let kept: BTreeSet<_> =
            own.allocations().iter().map(|one| &one.holder.group).chain(unreadable).collect();
        let yields = |(group, claim): &(&GroupId, &Claim)| match claim.rank {
            Rank::Overrides => false,
            Rank::YieldsToEntry => has_entry(&base.exclusive, group),
            Rank::YieldsToLedger => true,
        };
        overlay
            .claims
            .iter()
            .filter(yields)
            .map(|(group, _)| group)
            .filter(|group| !kept.contains(group))
            .cloned()
            .collect()
    }
}
