//! What is judged. Each subject owns its state and its rules, reads what is [`Known`], and never sees another subject.

pub mod config;
pub mod cpu;
pub mod device;
pub mod isolation;
pub mod plugin;

use crate::decisions::Decisions;
use crate::known::Known;
use crate::ledger::Change;
use crate::model::CgroupState;
use crate::workloads::Tracked;

/// What the engine tells every subject. An input that concerns only one goes to a method of that one.
pub trait Subject {
    /// These ledgers have changed. The workloads whose own entries have are on the worklist.
    fn follow_ledgers(&mut self, _known: &Known, _out: &mut Decisions, _changes: &[Change]) {}

    /// This workload is about to be added to those that are known.
    fn track(&mut self, _known: &Known, _out: &mut Decisions, _tracked: &Tracked) {}

    /// This workload is about to get a new state.
    fn observe(&mut self, _known: &Known, _out: &mut Decisions, _tracked: &Tracked, _state: &CgroupState) {}

    /// This workload is about to be removed.
    fn forget(&mut self, _known: &Known, _out: &mut Decisions, _tracked: &Tracked) {}

    /// Whether this workload's coming or going changes the verdict on others.
    fn concerns_others(&self, _tracked: &Tracked) -> bool {
        false
    }

    /// Says what is wrong with the node as a whole. Each workload that is not at rest is judged after this.
    fn judge_node(&mut self, known: &Known, out: &mut Decisions);

    fn judge_workload(&mut self, _known: &Known, _out: &mut Decisions, _tracked: &Tracked) {}

    /// Whether the verdict just given holds until something changes of the workload's own: its state, its group's members
    /// or entries, its listing or its requests. A change of the mode, the machine or a ledger's trust ends every rest.
    fn is_at_rest(&self, _known: &Known, _tracked: &Tracked) -> bool {
        true
    }

    /// What looks wrong but may yet turn out to be in order, described for people.
    fn undecided(&self, _known: &Known) -> Vec<String> {
        Vec::new()
    }
}

/// Declares the subjects, in the order in which they judge.
macro_rules! subjects {
    ($($name:ident: $kind:ty),* $(,)?) => {
        #[derive(Default)]
        pub struct Subjects {
            $(pub $name: $kind),*
        }

        impl Subjects {
            pub fn iter(&self) -> impl Iterator<Item = &dyn Subject> {
                [$(&self.$name as &dyn Subject),*].into_iter()
            }

            pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut dyn Subject> {
                [$(&mut self.$name as &mut dyn Subject),*].into_iter()
            }
        }
    };
}

subjects! {
    cpus: cpu::Cpus,
    devices: device::Devices,
    plugins: plugin::Plugins,
    config: config::Configuration,
    isolation: isolation::Isolation,
}
