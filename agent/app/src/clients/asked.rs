//! A question to another program, asked in a task of its own so that the main loop never waits for the answer.

use tokio::task::JoinSet;

pub struct Asked<T> {
    /// Dropping this ends the question.
    task: JoinSet<T>,
    answer: Option<T>,
}

impl<T> Default for Asked<T> {
    fn default() -> Self {
        Self { task: JoinSet::new(), answer: None }
    }
}

impl<T: Send + 'static> Asked<T> {
    /// The question needs a time limit of its own, such as [`super::in_time`], or a start would wait for ever.
    pub fn new(question: impl Future<Output = T> + Send + 'static) -> Self {
        Self { task: JoinSet::from_iter([question]), answer: None }
    }

    pub fn is_pending(&mut self) -> bool {
        if let Some(ended) = self.task.try_join_next() {
            self.answer = ended.ok();
        }
        !self.task.is_empty()
    }

    /// The answer, if it has come and has not been taken.
    pub fn take(&mut self) -> Option<T> {
        self.is_pending();
        self.answer.take()
    }

    /// Returns when a pending question is answered, and never if there is none. It can be cancelled without loss.
    pub async fn arrival(&mut self) {
        match self.task.join_next().await {
            Some(ended) => self.answer = ended.ok(),
            None => std::future::pending().await,
        }
    }
}
