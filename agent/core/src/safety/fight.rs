//! Knowing when to stop against one stubborn writer.

use std::collections::VecDeque;
use std::time::Duration;

use crate::model::{Actor, Time};

const FIGHT_ROUNDS: usize = 5;
/// The rounds of a fight fall within this, and it is over after as long without one.
const FIGHT_WINDOW: Duration = Duration::from_secs(60);
const MAX_ROUNDS_KEPT: usize = 64;

/// The times that one file went from right to wrong.
#[derive(Default)]
pub struct Fight {
    rounds: VecDeque<(Time, Actor)>,
    opponent: Option<(Time, Box<Actor>)>,
}

impl Fight {
    pub fn undone_by(&mut self, writer: &Actor, now: Time) {
        self.rounds.retain(|(at, _)| now < *at + FIGHT_WINDOW);
        if self.rounds.len() == MAX_ROUNDS_KEPT {
            self.rounds.pop_front();
        }
        self.rounds.push_back((now, writer.clone()));
        if self.rounds.iter().filter(|(_, actor)| same_writer(actor, writer)).count() >= FIGHT_ROUNDS {
            self.opponent = Some((now, writer.clone().into()));
        }
    }

    /// A wrong write keeps a fight going even when there is no repair left to undo.
    pub fn wrong_write_by(&mut self, writer: &Actor, now: Time) {
        if self.opponent(now).is_some_and(|(opponent, _)| same_writer(opponent, writer)) {
            self.opponent = Some((now, writer.clone().into()));
        }
    }

    /// Who is fighting, and until when that counts.
    pub fn opponent(&self, now: Time) -> Option<(&Actor, Time)> {
        self.opponent
            .as_ref()
            .map(|(last, actor)| (&**actor, *last + FIGHT_WINDOW))
            .filter(|(_, until)| now < *until)
    }
}

/// Writers are often short-lived, so the pid does not identify them.
fn same_writer(left: &Actor, right: &Actor) -> bool {
    left.executable == right.executable && left.cgroup == right.cgroup
}
