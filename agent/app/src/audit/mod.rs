//! What the agent tells the world: records and metrics.

mod metrics;
mod record;
mod stream;

pub use self::metrics::Metrics;
pub use self::record::{Body, Status, summary};
pub use self::stream::Stream;
