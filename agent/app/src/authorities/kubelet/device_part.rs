//! The part of the ledger that is about devices.

use std::collections::BTreeMap;
use std::sync::Arc;

use allocguard_core::model::{DeviceLedger, Part, Time};

use super::checkpoint::{DeviceState, DraState};
use super::questions::Heard;
use super::readiness::{Healthy, Moment};
use super::{Kubelet, agreement, allocations};
use crate::authorities::Pace;
use crate::clients::pod_resources::Allocatable;
use crate::host::clock;

fn healthy(allocatable: Allocatable) -> Healthy {
    let mut healthy = Healthy::new();
    allocatable
        .devices
        .into_iter()
        .for_each(|devices| healthy.entry(devices.resource).or_default().extend(devices.ids));
    healthy
}

impl Kubelet {
    /// `None` while it is down. With no trace of one, the files are all there is, as if it had always run.
    fn started(&self, answered: bool) -> Option<Time> {
        let made = |socket| std::fs::metadata(socket).ok().map(|socket| clock::modified(&socket));
        let listening = made(self.plugin_dir.join("kubelet.sock"));
        match &self.process {
            Some(process) => Some(process.started()),
            None if answered => Some(listening.unwrap_or_default()),
            None => listening.or_else(|| made(self.socket())).is_none().then_some(Time::ZERO),
        }
    }

    fn resolve(&mut self, file: &DeviceState, at: Time) -> DeviceLedger {
        let (mut allocations, mut registered) =
            (allocations::from_plugins(file, &mut self.resolver), BTreeMap::new());
        for allocation in &mut allocations {
            let ids = registered.entry(allocation.resource.clone()).or_insert_with(|| {
                file.registered.get(&*allocation.resource).into_iter().flatten().cloned().collect()
            });
            self.sharing.mark(allocation, ids);
        }
        allocations::add_health(&mut allocations, (file, self.device_file.modified), &self.plugin_dir);
        allocations::add_nodes_from_bundles(&mut allocations, self.containers.values(), &mut self.resolver);
        let stock = self.stock.nodes(file, self.device_file.modified, at, &mut self.resolver);
        DeviceLedger { allocations, stock, ..Default::default() }
    }

    pub(super) fn device_part(
        &mut self,
        (plugins, claims): (Part<Arc<DeviceState>>, Part<Arc<DraState>>),
        Heard { pods, is_up, allocatable, .. }: Heard,
        pace: Pace,
    ) -> Part<DeviceLedger> {
        let (at, healthy) = allocatable.map_or((clock::now(), None), |(at, all)| (at, Some(healthy(all))));
        let mut doubt = plugins.doubt.or(claims.doubt);
        if doubt.is_some()
            || (plugins.value.is_none() && claims.value.is_none() && !self.claims.is_followed())
        {
            return Part { value: None, doubt };
        }
        let is_new = |file| self.resolved.as_ref().is_none_or(|(known, _)| !Arc::ptr_eq(known, file));
        let has_dra =
            self.claims.is_followed() || claims.value.as_ref().is_some_and(|file| !file.claims.is_empty());
        let is_urgent = pace == Pace::Urgent && !has_dra && !plugins.value.as_ref().is_some_and(is_new);
        if !is_urgent {
            self.resolver.begin_pass();
        }
        let mut ledger = DeviceLedger {
            changed_at: self.device_file.modified.max(self.dra_file.modified),
            ..Default::default()
        };
        if let Some(file) = &plugins.value {
            self.device_file.expected = !file.entries.is_empty();
            let is_same_file = self.resolved.as_ref().is_some_and(|(known, _)| Arc::ptr_eq(known, file));
            self.device_disagreement = match &pods {
                Some(pods) => agreement::device_disagreement(pods, self.uids(), file),
                None => self.device_disagreement.take().filter(|_| is_up && is_same_file),
            };
            let cause = file.problem().map(str::to_owned).or_else(|| self.device_disagreement.clone());
            doubt = cause.map(|cause| self.disagreement(&self.device_path(), cause));
            let (kubelet_started, file_written) = (self.started(is_up), self.device_file.modified);
            let (root, plugin_dir, healthy) = (&*self.root, &*self.plugin_dir, healthy.as_ref());
            let outages = self.readiness.follow(&Moment {
                at,
                kubelet_started,
                healthy,
                file,
                file_written,
                root,
                plugin_dir,
            });
            let known = self.resolved.take().filter(|_| is_urgent);
            let resolved = known.map_or_else(|| self.resolve(file, at), |(_, resolved)| resolved);
            (ledger.allocations, ledger.stock) = (resolved.allocations.clone(), resolved.stock.clone());
            allocations::add_outages(&mut ledger.allocations, outages);
            self.resolved = Some((file.clone(), resolved));
        }
        if let Some(file) = &claims.value {
            self.dra_file.expected = !file.claims.is_empty();
            let mut claimed = self.claims.allocations(file, self.api.as_ref(), &mut self.resolver);
            allocations::add_nodes_from_bundles(&mut claimed, self.containers.values(), &mut self.resolver);
            ledger.allocations.extend(claimed);
        }
        ledger.stock.extend(self.claims.stock(&mut self.resolver, pace));
        Part { value: Some(ledger), doubt }
    }
}
