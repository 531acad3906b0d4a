//! The one gate between a verdict and an action: the mode with its overrides, disarming, and the brake.

mod brake;
mod fight;

pub use self::brake::{Brake, LedgerPart, Matter};
pub use self::fight::Fight;
use crate::ledger::{CurrentLedger, Ledgers};
use crate::model::{Finding, Holder, Mode, Modes, Resource, Rule, Subject, WorkloadName};

pub struct Safety {
    modes: Modes,
    /// The authorities whose own workloads get the configured modes.
    in_force: Vec<String>,
    /// What places the pods is only watched.
    is_placer_watched: bool,
    pub is_disarmed: bool,
    pub brake: Brake,
}

impl Safety {
    pub fn new(modes: Modes) -> Self {
        Self {
            modes,
            in_force: Vec::new(),
            is_placer_watched: false,
            is_disarmed: false,
            brake: Brake::default(),
        }
    }

    pub fn follow_ledgers(&mut self, ledgers: &Ledgers) {
        self.in_force =
            ledgers.iter().filter(|one| !one.is_only_watched).map(|one| one.name.clone()).collect();
        self.is_placer_watched = ledgers.iter().any(|one| one.is_only_watched && one.base.is_some());
    }

    /// The default mode, as it is really in effect.
    pub fn mode(&self) -> Mode {
        self.unless_disarmed(self.modes.default)
    }

    pub fn mode_of(&self, rule: Rule, workload: &WorkloadName) -> Mode {
        let is_only_watched = match &workload.authority {
            Some(authority) => !self.in_force.contains(authority),
            None => {
                self.is_placer_watched
                    && workload.pod_uid.is_some()
                    && matches!(rule.subject(), Subject::Cpu | Subject::Memory | Subject::Isolation)
            }
        };
        if is_only_watched { Mode::Audit } else { self.unless_disarmed(self.modes.of(rule, Some(workload))) }
    }

    /// The mode for a workload whose name is not known.
    pub fn mildest_mode_of(&self, rule: Rule) -> Mode {
        self.unless_disarmed(self.modes.mildest_of(rule))
    }

    fn unless_disarmed(&self, mode: Mode) -> Mode {
        if self.is_disarmed { Mode::Audit } else { mode }
    }

    /// Whether refusals and repairs may rest on what this part of the ledger says of this holder.
    pub fn may_act_on(&self, ledger: &CurrentLedger, holder: &Holder, resource: Resource) -> bool {
        ledger.is_sound(holder, resource) && !self.brake.holds((ledger.authority, resource.into()))
    }

    /// A brake that an earlier run left holding goes on, until this run sees agreement.
    pub fn carry(&mut self, open: &[Finding]) {
        let faults = open.iter().map(|finding| &finding.fault);
        let brakes = faults.filter(|fault| fault.rule == Rule::ActionLimitReached);
        for held in brakes.filter_map(|fault| fault.observed.as_deref()) {
            if self.modes.default >= Mode::Repair {
                self.brake.carry(held);
            }
        }
    }
}
