//! What differs between a ledger and the one that it replaces.

use std::collections::{BTreeMap, BTreeSet};

use crate::model::{AuthorityId, CpuLedger, DeviceAllocation, GroupId, Ledger, Part, PodName};

/// A ledger that is no longer what it was.
pub struct Change {
    pub authority: AuthorityId,
    /// The CPU ledger that has been replaced, if any.
    pub earlier: Option<CpuLedger>,
    /// The groups with an entry that has come, gone or changed. The pool is no group's entry.
    /// `None` stands for all, as when a whole part has become readable.
    pub groups: Option<BTreeSet<GroupId>>,
    /// The same for the roster's entries.
    pub pods: Option<Vec<PodName>>,
}

/// The keys that one map lacks, or has with another value.
pub fn differences<'a, K: Ord, V: PartialEq>(
    old: &'a BTreeMap<K, V>,
    new: &'a BTreeMap<K, V>,
) -> impl Iterator<Item = &'a K> {
    use itertools::EitherOrBoth::{Both, Left, Right};
    itertools::merge_join_by(old, new, |(old, _), (new, _)| old.cmp(new)).filter_map(|pair| match pair {
        Both((key, old), (_, new)) => (old != new).then_some(key),
        Left((key, _)) | Right((key, _)) => Some(key),
    })
}

pub(super) fn changed_groups(old: &Ledger, new: &Ledger) -> Option<BTreeSet<GroupId>> {
    let mut groups = BTreeSet::new();
    if let Some((old, new)) = comparable(&old.cpus, &new.cpus)? {
        groups.extend(differences(&old.exclusive, &new.exclusive).map(|holder| holder.group.clone()));
        groups.extend(differences(&old.pins, &new.pins).map(|holder| holder.group.clone()));
        groups.extend(differences(&old.limits, &new.limits).cloned());
    }
    if let Some((old, new)) = comparable(&old.mems, &new.mems)? {
        groups.extend(differences(old, new).map(|holder| holder.group.clone()));
    }
    if let Some((old, new)) = comparable(&old.devices, &new.devices)?
        && old.allocations != new.allocations
    {
        let (old, new) = (by_group(&old.allocations), by_group(&new.allocations));
        groups.extend(differences(&old, &new).map(|group| (*group).clone()));
    }
    Some(groups)
}

pub(super) fn changed_pods(old: &Ledger, new: &Ledger) -> Option<Vec<PodName>> {
    match (&old.roster, &new.roster) {
        (None, None) => Some(Vec::new()),
        (Some(old), Some(new)) => Some(differences(&old.pods, &new.pods).cloned().collect()),
        _ => None,
    }
}

/// Both values or neither. `None` if the part has come or gone, or its doubt has.
fn comparable<'a, T>(old: &'a Part<T>, new: &'a Part<T>) -> Option<Option<(&'a T, &'a T)>> {
    let shape = |part: &Part<T>| (part.value.is_some(), part.doubt.is_some());
    (shape(old) == shape(new)).then(|| old.value.as_ref().zip(new.value.as_ref()))
}

fn by_group(allocations: &[DeviceAllocation]) -> BTreeMap<&GroupId, Vec<&DeviceAllocation>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    allocations.iter().for_each(|one| groups.entry(&one.holder.group).or_default().push(one));
    groups
}
