//! What the verdict on every workload rests on. While this stays the same, those at rest need no new one.

use crate::known::Known;
use crate::ledger::CurrentLedger;
use crate::model::{AuthorityId, CpuSet, Resource, Terms};
use crate::safety::{Matter, Safety};

#[derive(PartialEq)]
pub struct Circumstances {
    is_disarmed: bool,
    /// The online CPUs and memory nodes, the ignored CPUs and the contested ones.
    sets: [CpuSet; 4],
    ledgers: Vec<Trust>,
}

/// What kind of ledger an authority has, and how far it can be acted on.
#[derive(PartialEq)]
struct Trust {
    authority: AuthorityId,
    terms: Terms,
    has_roster: bool,
    is_only_watched: bool,
    is_under_an_api: bool,
    is_left_behind: bool,
    is_contradictory: bool,
    in_doubt: [bool; 3],
    braked: [bool; 3],
}

impl Circumstances {
    pub fn of(known: &Known, safety: &Safety) -> Self {
        let Known { online, memory_nodes, ledgers, .. } = known;
        let trust = |ledger: &CurrentLedger| Trust {
            authority: ledger.authority,
            terms: ledger.terms,
            is_only_watched: ledger.is_only_watched,
            has_roster: ledger.roster.is_some(),
            is_under_an_api: ledgers.is_under_an_api(ledger),
            is_left_behind: ledgers.is_left_behind(ledger),
            is_contradictory: ledger.is_contradictory,
            in_doubt: [
                ledger.is_wholly_in_doubt(Resource::Cpus),
                ledger.is_wholly_in_doubt(Resource::Mems),
                ledger.devices.doubt.is_some(),
            ],
            braked: Matter::ALL.map(|matter| safety.brake.holds((ledger.authority, matter))),
        };
        Self {
            is_disarmed: safety.is_disarmed,
            sets: [online, memory_nodes, &ledgers.ignored, &ledgers.contested].map(CpuSet::clone),
            ledgers: ledgers.iter().map(trust).collect(),
        }
    }
}
