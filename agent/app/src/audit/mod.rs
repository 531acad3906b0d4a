//! What the agent tells the world: records, metrics, and the Kubernetes API.

mod cluster;
mod metrics;
mod record;
mod stream;

pub use self::cluster::Cluster;
pub use self::metrics::Metrics;
pub use self::record::{Body, Status, summary};
pub use self::stream::Stream;
