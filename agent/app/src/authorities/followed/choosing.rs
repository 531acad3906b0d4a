//! Choosing whom to follow.

use std::collections::BTreeSet;

use anyhow::Result;

use super::Authorities;
use crate::authorities::{Authority, KINDS, Kind, Surroundings, kubelet};
use crate::clients::systemd;
use crate::host::cgroups::Hierarchy;
use crate::host::watch::Watch;
use crate::settings::Settings;
use crate::starts::Starts;

impl Authorities {
    /// With no sign of any authority, the agent waits for a kubelet.
    pub fn start(settings: &Settings) -> Result<Self> {
        let chosen = KINDS.into_iter().find(|kind| (kind.is_chosen)(settings));
        let (followed, suspected, signs, nri_plugins, failures) = Default::default();
        let (watch, surroundings, is_fixed) = (Watch::new()?, Surroundings::new(settings), chosen.is_some());
        let mut all = Self {
            watch,
            surroundings,
            followed,
            is_fixed,
            has_primary: is_fixed,
            suspected,
            signs,
            nri_plugins,
            failures,
            has_newcomer: false,
            recalled: Starts::default(),
        };
        let mut independent = KINDS.into_iter().filter(|kind| kind.base.is_none() && !kind.is_secondary);
        let is_first = |kind: &&Kind| (kind.is_hinted)(settings) || (kind.runs_here)(&all.surroundings);
        let first = chosen.or_else(|| independent.find(is_first)).unwrap_or(&kubelet::KIND);
        all.followed.insert(first.id(), (first.start)(&all.surroundings)?);
        for kind in
            KINDS.into_iter().filter(|kind| kind.base == Some(first.name) && (kind.is_hinted)(settings))
        {
            all.followed.insert(kind.id(), (kind.start)(&all.surroundings)?);
        }
        // The search for the first has passed over those before it in the list.
        all.suspected
            .extend(independent.chain(KINDS.into_iter().filter(|kind| kind.is_secondary)).map(Kind::id));
        // At boot, Docker may well be up before the kubelet is.
        let is_expected = |kind: &Kind| {
            (kind.is_hinted)(settings) || kind.units.iter().any(|unit| systemd::is_installed(unit))
        };
        all.has_primary |= KINDS.into_iter().any(is_expected);
        Ok(all)
    }

    /// Spares those that start later a search for it.
    pub fn with_hierarchy(self, hierarchy: &Hierarchy) -> Self {
        self.surroundings.hierarchy.get_or_init(|| hierarchy.clone());
        self
    }

    pub fn recall(&mut self, starts: &Starts) {
        self.iter_mut().for_each(|authority| authority.recall(starts));
        self.recalled.clone_from(starts);
    }

    /// What the next agent should know of the authorities.
    pub fn starts(&self) -> Starts {
        let mut starts = self.recalled.clone();
        self.iter().for_each(|authority| authority.pass_on(&mut starts));
        starts
    }

    /// Starts to follow the authorities that have come. An agent may well start before its orchestrator.
    pub(super) fn reconsider(&mut self) {
        let is_waiting =
            self.followed.iter_mut().all(|(id, one)| !Kind::of(*id).is_secondary && one.is_absent());
        for kind in KINDS {
            let is_worth_asking = self.suspected.remove(&kind.id())
                || (!kind.is_secondary && (is_waiting || kind.base.is_some()));
            if is_worth_asking && self.may_add(kind) {
                match (kind.runs_here)(&self.surroundings) {
                    true => self.add(kind),
                    false => drop(self.failures.remove(&kind.id())),
                }
            }
            self.note_primaries();
        }
    }

    fn note_primaries(&mut self) {
        let mut primaries = self.followed.iter_mut().filter(|(id, _)| !Kind::of(**id).is_secondary);
        self.has_primary =
            self.has_primary || primaries.any(|(_, one)| !one.is_absent() || one.describe().is_ok());
    }

    /// Whether nothing is done on this authority's account, whatever the mode.
    pub fn is_only_watched(&self, kind: &Kind) -> bool {
        kind.is_secondary && self.has_primary && (kind.setting)(&self.surroundings.settings).is_none()
    }

    pub(super) fn may_add(&self, kind: &Kind) -> bool {
        let has_base = kind.base.is_none_or(|base| self.followed.contains_key(&Kind::id_of(base)));
        let is_wanted = match kind.is_secondary {
            // Only one can place the base's containers.
            true if kind.base.is_some() && self.kinds().any(|other| other.base == kind.base) => false,
            // Its records are root's, which must not fail a check of the others.
            true if self.is_only_watched(kind) && !nix::unistd::geteuid().is_root() => false,
            true => (kind.setting)(&self.surroundings.settings) != Some(false),
            false => !self.is_fixed,
        };
        is_wanted && has_base && !self.followed.contains_key(&kind.id())
    }

    /// Has the plugins looked for that can place another authority's containers.
    pub fn suspect_placers(&mut self) {
        let placers =
            KINDS.into_iter().filter(|kind| kind.is_secondary && kind.base.is_some() && self.may_add(kind));
        self.suspected.extend(Vec::from_iter(placers.map(Kind::id)));
    }

    /// Those that are connected to the runtime, by their names and their programs.
    pub fn note_nri_plugins(&mut self, names: Vec<String>) {
        if names != self.nri_plugins {
            self.nri_plugins = names;
            self.suspect_placers();
        }
    }

    fn show_base(&self, kind: &Kind, authority: &mut dyn Authority) {
        kind.base
            .and_then(|base| self.get(Kind::id_of(base)))
            .inspect(|base| authority.look_at_base(*base, &self.nri_plugins));
    }

    pub(super) fn show_bases(&mut self) {
        for kind in KINDS.into_iter().filter(|kind| kind.base.is_some()) {
            if let Some(mut authority) = self.followed.remove(&kind.id()) {
                self.show_base(kind, &mut *authority);
                self.followed.insert(kind.id(), authority);
            }
        }
    }

    pub(super) fn add(&mut self, kind: &Kind) {
        match (kind.start)(&self.surroundings) {
            Ok(mut authority) => {
                self.show_base(kind, &mut *authority);
                if kind.is_secondary && authority.is_absent() {
                    return;
                }
                // Koordinator takes the place of a plugin.
                self.followed.retain(|id, _| kind.base.is_none() || Kind::of(*id).base != kind.base);
                authority.recall(&self.recalled);
                tracing::info!("found {}", kind.title);
                self.failures.remove(&kind.id());
                self.followed.insert(kind.id(), authority);
                self.has_newcomer = true;
            }
            Err(error) => {
                let why = format!("the promises of {}, which cannot be followed: {error:#}", kind.title);
                if self.failures.insert(kind.id(), why.clone()).is_none() {
                    tracing::warn!("not checked: {why}");
                }
            }
        }
    }

    /// One that was only waited for gives way to one that is really here, and is waited for again when that has gone.
    pub(super) fn drop_the_absent(&mut self) {
        self.show_bases();
        self.followed.retain(|id, authority| !(Kind::of(*id).is_secondary && authority.is_absent()));
        let mut real = self.followed.iter_mut().filter(|(id, _)| Kind::of(**id).base.is_none());
        let first_real = real
            .find_map(|(id, one)| (Kind::of(*id).is_secondary || !one.is_absent()).then(|| Kind::of(*id)));
        if let Some(real) = first_real {
            let settings = &self.surroundings.settings;
            self.followed.retain(|id, one| {
                let has_left_files = |one: &dyn Authority| real.is_secondary && one.describe().is_ok();
                Kind::of(*id).is_secondary
                    || !one.is_absent()
                    || (Kind::of(*id).is_hinted)(settings)
                    || has_left_files(&**one)
            });
            let ids = BTreeSet::from_iter(self.ids());
            self.followed
                .retain(|id, _| Kind::of(*id).base.is_none_or(|base| ids.contains(&Kind::id_of(base))));
        }
        if self.followed.is_empty() {
            self.followed.extend(
                (kubelet::KIND.start)(&self.surroundings).map(|waited_for| (kubelet::KIND.id(), waited_for)),
            );
        }
    }
}
