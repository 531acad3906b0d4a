//! Isolation: who really ran on the exclusive CPUs.
//!
//! Time is cut into windows. At the end of each, the CPUs' counters are read, and then the owners'. Only if those show
//! that enough was taken are the threads' counters read too, which is dear, and names whoever took it.

mod attribution;
mod fence;
mod holdings;
mod meter;
mod review;
mod rules;
mod steering;
mod tallies;
mod watch;

use std::collections::BTreeMap;
use std::time::Duration;

use self::holdings::Holding;
pub use self::review::review;
use self::watch::{MEDIUM_WINDOW, Watch};
use super::Subject;
use crate::decisions::Decisions;
use crate::findings::Scope;
use crate::known::Known;
use crate::ledger::Change;
use crate::messages::Effect;
use crate::model::{CgroupState, CpuSet, CpuTimes, FenceReport, FunctionOwners, Solitude, ThreadRun, Time};
use crate::workloads::Tracked;

/// While someone is looking on.
const WATCHED_WINDOW: Duration = Duration::from_secs(1);
/// Others' use of CPUs that their owners leave idle harms nobody, so it is looked into only this often.
const IDLE_LOOK_PAUSE: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Isolation {
    pub fence: fence::Fence,
    pub steering: steering::Masks,
    watches: Vec<Watch>,
    functions: FunctionOwners,
    are_holdings_current: bool,
    /// The readings at which the last window began and ended.
    began: CpuTimes,
    ended: CpuTimes,
    next_idle_look: Time,
}

impl Isolation {
    pub fn follow_machine(&mut self) {
        self.are_holdings_current = false;
    }

    fn index(&mut self, known: &Known, out: &mut Decisions) {
        if std::mem::replace(&mut self.are_holdings_current, true) {
            return;
        }
        let holdings = holdings::find(known);
        self.functions = holdings::function_owners(known, holdings.iter());
        if holdings.iter().eq(self.watches.iter().map(|watch| &watch.holding)) {
            return;
        }
        let mut earlier: BTreeMap<_, _> =
            self.watches.drain(..).map(|one| (one.holding.first(), one)).collect();
        let watch = |holding: Holding| match earlier.remove(&holding.first()) {
            Some(watch) => watch.over(holding, known.now),
            None => Watch::new(holding, known.now),
        };
        self.watches = holdings.into_iter().map(watch).collect();
        earlier
            .into_keys()
            .for_each(|owner| out.findings.set(Scope::Intruders(owner), Vec::new(), known.now));
        let owners = self.watches.iter().map(|watch| (watch.holding.first(), watch.holding.cpus.clone()));
        out.effects.push(Effect::Trace(owners.collect()));
    }

    pub fn next_reading(&self, known: &Known) -> Option<Time> {
        let CpuTimes { at, is_watched, .. } = self.ended;
        let may_have_newcomers = !self.are_holdings_current && !known.ledgers.exclusive.is_empty();
        let lengths = self.watches.iter().map(|watch| watch.window_length(at));
        let length = lengths.chain(may_have_newcomers.then_some(MEDIUM_WINDOW)).min()?;
        Some(at + if is_watched { WATCHED_WINDOW } else { length })
    }

    pub fn on_times(&mut self, known: &Known, out: &mut Decisions, times: CpuTimes) {
        self.index(known, out);
        self.began = std::mem::replace(&mut self.ended, times);
        let members = self.watches.iter().flat_map(|watch| watch.holding.members.iter().copied());
        out.effects.push(Effect::ReadUsage(members.collect()));
    }

    pub fn on_usage(&mut self, known: &Known, out: &mut Decisions, mut usage: &[Option<Duration>]) {
        let (began, ended) = (&self.began, &self.ended);
        let may_look_at_idle = self.next_idle_look <= ended.at;
        for watch in &mut self.watches {
            let own = usage.split_off(..watch.holding.members.len()).unwrap_or(&[None]);
            let is_idle_look_due = watch.measure(known, [began, ended], own) && may_look_at_idle;
            if is_idle_look_due {
                self.next_idle_look = ended.at + IDLE_LOOK_PAUSE;
            }
            if is_idle_look_due || ended.is_watched {
                watch.look_once(ended.at);
            }
        }
        let chosen = || self.watches.iter().filter(|watch| watch.wants_threads()).map(|watch| &watch.holding);
        let cpus = CpuSet::union_of(chosen().map(|holding| &holding.cpus));
        if cpus.is_empty() {
            return self.on_threads(known, out, &[]);
        }
        let owners =
            ended.stays.as_ref().map(|_| chosen().flat_map(|one| one.members.iter().copied()).collect());
        out.effects.push(Effect::ReadThreads(cpus, owners));
    }

    pub fn on_threads(&mut self, known: &Known, out: &mut Decisions, threads: &[ThreadRun]) {
        let (mut stolen, mut has_got_through) = (Vec::new(), false);
        let set_apart = &self.ended.set_apart | &self.fence.cpus();
        for watch in &mut self.watches {
            if let Some(taken) = watch.close(known, &self.functions, [&self.began, &self.ended], threads) {
                stolen.extend(taken);
                has_got_through |= watch.judge(known, out, &set_apart);
            }
        }
        if has_got_through {
            self.fence.renew(out);
        }
        out.effects.extend((!stolen.is_empty()).then_some(Effect::Stolen(stolen)));
    }

    pub fn on_fenced(&mut self, out: &mut Decisions, report: FenceReport) {
        report.changes.iter().for_each(|change| self.steering.forget(&change.what));
        self.fence.on_report(out, report);
    }

    pub fn solitudes(&self, known: &Known) -> Vec<Solitude> {
        let solitude = |holding: Holding| {
            let watch = self.watches.iter().find(|watch| watch.holding.first() == holding.first());
            Solitude {
                owners: holding.names(known),
                measured_ms: watch
                    .map_or(0, |one| one.tallies.remembered().as_millis().try_into().unwrap_or(u64::MAX)),
                is_partial: watch.is_some_and(|watch| watch.is_partial),
                intrusions: watch.map(Watch::intrusions).unwrap_or_default(),
                cpus: holding.cpus,
            }
        };
        holdings::find(known).into_iter().map(solitude).collect()
    }
}

impl Subject for Isolation {
    fn follow_ledgers(&mut self, _: &Known, _: &mut Decisions, _: &[Change]) {
        self.are_holdings_current = false;
    }

    fn observe(&mut self, known: &Known, out: &mut Decisions, tracked: &Tracked, state: &CgroupState) {
        let old = &tracked.state;
        let has_changed = (old.running, old.is_at_work, &old.cpus.effective)
            != (state.running, state.is_at_work, &state.cpus.effective);
        if has_changed && (state.is_at_work || may_hold(known, tracked)) {
            self.are_holdings_current = false;
            out.worklist.add_node_if(known.settings.fence);
        }
    }

    fn forget(&mut self, known: &Known, out: &mut Decisions, tracked: &Tracked) {
        if may_hold(known, tracked) {
            self.are_holdings_current = false;
            out.worklist.add_node_if(known.settings.fence);
        }
    }

    fn judge_node(&mut self, known: &Known, out: &mut Decisions) {
        if known.settings.fence {
            self.index(known, out);
        }
        let wanted = self.watches.iter().filter(|_| known.settings.fence);
        self.fence.judge(known, out, &Vec::from_iter(wanted.map(|watch| &watch.holding)));
    }
}

fn may_hold(known: &Known, tracked: &Tracked) -> bool {
    tracked.state.is_at_work || known.ledger_of(tracked).own_cpus(tracked.holder()).is_some()
}
