//! What was lost, from any thread, until it has become a `gap` record.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    Kernel,
    Stdout,
    Journal,
    Kubernetes,
    /// With its name.
    Sink(String),
}

impl Stage {
    pub const NAMES: [&str; 5] = ["kernel", "stdout", "journal", "kubernetes", "sink"];

    pub fn name(&self) -> &'static str {
        let [kernel, stdout, journal, kubernetes, sink] = Self::NAMES;
        match self {
            Self::Kernel => kernel,
            Self::Stdout => stdout,
            Self::Journal => journal,
            Self::Kubernetes => kubernetes,
            Self::Sink(_) => sink,
        }
    }
}

#[derive(Clone, Default)]
pub struct Losses(Arc<Mutex<BTreeMap<Stage, u64>>>);

impl Losses {
    pub fn add(&self, stage: Stage, count: u64) {
        if count > 0 {
            *self.0.lock().unwrap_or_else(PoisonError::into_inner).entry(stage).or_default() += count;
        }
    }

    pub fn has(&self, stage: &Stage) -> bool {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).contains_key(stage)
    }

    pub fn take(&self, is_due: impl Fn(&Stage) -> bool) -> Vec<(Stage, u64)> {
        self.0
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .extract_if(.., |stage, _| is_due(stage))
            .collect()
    }
}
