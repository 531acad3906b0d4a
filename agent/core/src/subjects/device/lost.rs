//! Running containers that the kubelet still lists, without an entry that they had or that their spec asks for.

use std::collections::BTreeSet;

use super::Devices;
use super::rules::health;
use crate::known::Known;
use crate::ledger::CurrentLedger;
use crate::model::{Fault, Holder, Listing, ResourceName};
use crate::workloads::Tracked;

impl Devices {
    /// By the ledger's entries.
    pub(super) fn lost_entries(&self, known: &Known, ledger: &CurrentLedger) -> Vec<Fault> {
        self.lacking(known, ledger, |tracked, resource| {
            super::is_in_doubt(known, tracked)
                || self.allocations_of(known, &tracked.holder().group).any(|one| one.resource == *resource)
        })
    }

    /// By the kubelet's own word, while its file is gone. `None` if it has not given that.
    pub(super) fn lost_with_the_file(&self, known: &Known, ledger: &CurrentLedger) -> Option<Vec<Fault>> {
        let listed = ledger.roster.as_ref()?.devices.as_ref().filter(|_| ledger.confirmation.is_current)?;
        Some(self.lacking(known, ledger, |tracked, resource| {
            let entry = |pod| (pod, tracked.holder().member.to_string(), resource.clone());
            tracked.name().pod_name().is_none_or(|pod| listed.contains(&entry(pod)))
        }))
    }

    fn lacking(
        &self,
        known: &Known,
        ledger: &CurrentLedger,
        may_have: impl Fn(&Tracked, &ResourceName) -> bool,
    ) -> Vec<Fault> {
        let asking = known.setup.requests.iter().filter(|(_, spec)| !spec.devices.is_empty());
        let holders: BTreeSet<&Holder> =
            asking.map(|(holder, _)| holder).chain(self.resources.keys()).collect();
        let listed =
            holders.into_iter().filter_map(|holder| known.workloads.find(holder)).filter(|tracked| {
                ledger.confirmation.is_current
                    && tracked.judge == ledger.authority
                    && tracked.state.running
                    && matches!(tracked.listing, Listing::Listed { .. })
            });
        let mut faults = Vec::new();
        for tracked in listed {
            let (name, had) = (tracked.name(), self.resources.get(tracked.holder()));
            let asked = known.setup.requests.get(tracked.holder()).map(|spec| &spec.devices);
            let wanted: BTreeSet<_> = had.into_iter().chain(asked).flatten().collect();
            faults.extend(wanted.into_iter().filter(|resource| !may_have(tracked, resource)).map(
                |resource| match had.is_some_and(|had| had.contains(resource)) {
                    true => health::entitlement_lost(name, resource),
                    false => health::never_given(name, resource),
                },
            ));
        }
        faults
    }
}
