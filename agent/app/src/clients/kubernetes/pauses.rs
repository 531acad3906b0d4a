//! The pauses that a busy API server has asked for.
//!
//! Each holds for one kind of request, so that a limit on Events does not keep the pods from being read.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, SystemTime};

use http::Method;
use tokio::time::{Instant, sleep_until};

use crate::clients::backoff::jittered;

/// The server itself asks for 32 seconds at most. A proxy's nonsense must not end the requests for good.
const LONGEST: Duration = Duration::from_secs(600);

/// Whether it reads, and the resource.
type Kind = (bool, String);

/// Clones share their pauses, so these outlast a connection.
#[derive(Clone, Default)]
pub struct Pauses(Arc<Mutex<BTreeMap<Kind, Instant>>>);

fn kind(method: &Method, path: &str) -> Kind {
    let parts: Vec<_> = path.split('?').next().unwrap_or_default().split('/').collect();
    let resource = match parts[..] {
        ["", "api", _, "namespaces", _, resource, ..]
        | ["", "apis", _, _, "namespaces", _, resource, ..]
        | ["", "api", _, resource, ..]
        | ["", "apis", _, _, resource, ..] => resource,
        _ => "",
    };
    (method == Method::GET, resource.to_owned())
}

/// The value of a `Retry-After` header, which is seconds or a date.
pub fn parse(value: &str) -> Option<Duration> {
    let until_date = || httpdate::parse_http_date(value).ok()?.duration_since(SystemTime::now()).ok();
    value.parse().ok().map(Duration::from_secs).or_else(until_date)
}

impl Pauses {
    /// It is made a little longer, so that the nodes that were turned away together do not come back together.
    pub fn begin(&self, method: &Method, path: &str, least: Duration) {
        let least = least.min(LONGEST);
        let end = Instant::now() + least + jittered(least / 4);
        let mut ends = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        ends.entry(kind(method, path)).and_modify(|known| *known = end.max(*known)).or_insert(end);
    }

    pub async fn wait(&self, method: &Method, path: &str) {
        let end = || {
            let ends = self.0.lock().unwrap_or_else(PoisonError::into_inner);
            ends.get(&kind(method, path)).copied().filter(|end| Instant::now() < *end)
        };
        while let Some(end) = end() {
            sleep_until(end).await;
        }
    }
}
