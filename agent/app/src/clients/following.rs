//! What is known of an API, kept up to date by a task beside the main loop, which never waits for a server.

use std::sync::Arc;

use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;

pub trait ApiState: Default + Send + Sync + 'static {
    /// Whether the first attempt is over, whatever came of it.
    fn has_been_tried(&self) -> bool;
}

pub struct Following<T> {
    pub(super) snapshot: watch::Receiver<T>,
    wanted: Arc<Notify>,
    /// Ends the follower when the last copy of this is dropped.
    follower: Arc<JoinSet<()>>,
}

impl<T> Clone for Following<T> {
    fn clone(&self) -> Self {
        Self { snapshot: self.snapshot.clone(), wanted: self.wanted.clone(), follower: self.follower.clone() }
    }
}

impl<T: ApiState> Following<T> {
    /// The `follower` is told where to publish, and what asks it for a fresh read.
    pub(super) fn start<Task>(follower: impl FnOnce(watch::Sender<T>, Arc<Notify>) -> Task) -> Self
    where
        Task: Future<Output = ()> + Send + 'static,
    {
        let ((sender, snapshot), wanted) = (watch::channel(T::default()), Arc::new(Notify::new()));
        Self { snapshot, follower: JoinSet::from_iter([follower(sender, wanted.clone())]).into(), wanted }
    }

    pub async fn first_answer(&mut self) {
        let _ = self.snapshot.wait_for(T::has_been_tried).await;
    }

    pub fn has_been_tried(&self) -> bool {
        self.snapshot().has_been_tried()
    }

    /// What is known now will not count as a change.
    pub fn mark_seen(&mut self) {
        self.snapshot.mark_unchanged();
    }

    /// The same, and returns whether there was one.
    pub fn take_change(&mut self) -> bool {
        self.snapshot.borrow_and_update().has_changed()
    }

    pub fn snapshot(&self) -> watch::Ref<'_, T> {
        self.snapshot.borrow()
    }

    pub fn subscribe(&self) -> watch::Receiver<T> {
        self.snapshot.clone()
    }

    pub async fn changed(&mut self) {
        if self.snapshot.changed().await.is_err() {
            std::future::pending().await
        }
    }

    pub fn read_afresh(&self) {
        self.wanted.notify_one();
    }
}
