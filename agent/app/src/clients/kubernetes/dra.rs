//! Dynamic resource allocation: the node's ResourceSlices, and the claims that its kubelet has prepared.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Result, bail};
use serde::Deserialize;
use tokio::sync::watch;
use tokio::time::sleep;

use super::listing::{Change, Listing};
use super::pod::Metadata;
use super::{LONGEST_PAUSE, LONGEST_WATCH, Refusal, Server, is_name};
use crate::clients::backoff::{Backoff, jittered};
use crate::clients::following::{ApiState, Following};

const GROUP: &str = "/apis/resource.k8s.io";
const VERSIONS: [&str; 3] = ["v1", "v1beta2", "v1beta1"];
const LONGEST_CLAIM_PAUSE: Duration = Duration::from_secs(60);

/// A claim's namespace, name and UID.
pub type ClaimKey = (String, String, String);

#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Slice {
    metadata: SliceName,
    pub spec: SliceSpec,
}

#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
struct SliceName {
    name: String,
}

#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct SliceSpec {
    pub driver: String,
    pub devices: Vec<SliceDevice>,
}

#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SliceDevice {
    pub name: String,
    pub allow_multiple_allocations: bool,
    attributes: BTreeMap<String, Attribute>,
    /// `v1beta1` has the attributes in here.
    basic: Option<Box<SliceDevice>>,
}

#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
struct Attribute {
    string: Option<String>,
}

impl SliceDevice {
    /// The attributes that are text, by their names.
    pub fn texts(&self) -> impl Iterator<Item = (&str, &str)> {
        let attributes = self.attributes.iter().chain(self.basic.iter().flat_map(|basic| &basic.attributes));
        attributes.filter_map(|(name, value)| Some((&**name, value.string.as_deref()?)))
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Claim {
    metadata: Metadata,
    status: ClaimStatus,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ClaimStatus {
    allocation: Allocation,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Allocation {
    devices: Results,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Results {
    results: Vec<Allocated>,
}

/// One device of a claim.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Allocated {
    pub driver: String,
    pub pool: String,
    pub device: String,
    pub admin_access: bool,
    #[serde(rename = "shareID")]
    pub share_id: Option<String>,
}

/// What is known. A failure leaves all of it in place.
#[derive(Default)]
pub struct Resources {
    /// By their names. `None` until they have been listed.
    pub slices: Option<BTreeMap<String, Slice>>,
    /// A claim's devices do not change while it is prepared, so each is read once. One that is gone has none.
    pub claims: BTreeMap<ClaimKey, Vec<Allocated>>,
    pub slice_problem: Option<String>,
    pub claim_problem: Option<String>,
    has_tried_claims: bool,
}

impl ApiState for Resources {
    fn has_been_tried(&self) -> bool {
        self.has_tried_claims && (self.slices.is_some() || self.slice_problem.is_some())
    }
}

pub struct Dra {
    pub resources: Following<Resources>,
    prepared: watch::Sender<BTreeSet<ClaimKey>>,
}

impl Dra {
    pub fn follow(server: Server) -> Self {
        let (prepared, wanted) = watch::channel(BTreeSet::new());
        let resources = Following::start(|known, _| async move {
            tokio::join!(
                keep_following_slices(&server, &known),
                keep_reading_claims(&server, &known, wanted)
            );
        });
        Self { resources, prepared }
    }

    /// These claims are to be read, and any others forgotten.
    pub fn want(&self, claims: BTreeSet<ClaimKey>) {
        self.prepared.send_if_modified(|before| std::mem::replace(before, claims) != *before);
    }
}

async fn keep_following_slices(server: &Server, known: &watch::Sender<Resources>) {
    let mut backoff = Backoff::default();
    loop {
        let Err(error) = follow_slices(server, known).await;
        known.send_modify(|known| {
            if known.slice_problem.replace(format!("{error:#}")).is_none() {
                backoff.reset();
            }
        });
        sleep(backoff.next(LONGEST_PAUSE)).await;
    }
}

async fn follow_slices(server: &Server, known: &watch::Sender<Resources>) -> Result<Infallible> {
    let connection = server.connect().await?;
    let apply = |change: Change<Slice>| {
        known.send_if_modified(|known| {
            let slices = known.slices.get_or_insert_default();
            match change {
                Change::Watching => known.slice_problem.take().is_some(),
                Change::Deleted(slice) => slices.remove(&slice.metadata.name).is_some(),
                Change::Put(slice) => {
                    slices.insert(slice.metadata.name.clone(), slice.clone()) != Some(slice)
                }
            }
        });
    };
    for version in VERSIONS {
        let path = format!("{GROUP}/{version}/resourceslices?fieldSelector=spec.nodeName%3D{}", server.node);
        let (mut listing, slices) = match Listing::read::<Slice>(&connection, path, false).await {
            Err(error) if Refusal::code_of(&error) == Some(404) => continue,
            other => other?,
        };
        let named = slices.into_iter().map(|slice| (slice.metadata.name.clone(), slice)).collect();
        known.send_modify(|known| known.slices = Some(named));
        loop {
            listing.watch(jittered(LONGEST_WATCH), apply).await?;
        }
    }
    bail!("the cluster has no ResourceSlice kind")
}

async fn keep_reading_claims(
    server: &Server,
    known: &watch::Sender<Resources>,
    mut wanted: watch::Receiver<BTreeSet<ClaimKey>>,
) {
    let mut backoff = Backoff::default();
    loop {
        let prepared = wanted.borrow_and_update().clone();
        let problem = read_claims(server, known, &prepared).await.err().map(|error| format!("{error:#}"));
        let has_failed = problem.is_some();
        known.send_if_modified(|known| {
            known.claims.retain(|claim, _| prepared.contains(claim));
            let is_first = !std::mem::replace(&mut known.has_tried_claims, true);
            std::mem::replace(&mut known.claim_problem, problem) != known.claim_problem || is_first
        });
        if has_failed {
            sleep(backoff.next(LONGEST_CLAIM_PAUSE)).await;
        } else if wanted.changed().await.is_ok() {
            backoff.reset();
        } else {
            return;
        }
    }
}

async fn read_claims(
    server: &Server,
    known: &watch::Sender<Resources>,
    prepared: &BTreeSet<ClaimKey>,
) -> Result<()> {
    let unread: Vec<_> = prepared.iter().filter(|claim| !known.borrow().claims.contains_key(claim)).collect();
    if unread.is_empty() {
        return Ok(());
    }
    let connection = server.connect().await?;
    for key @ (namespace, name, uid) in unread {
        let mut results = Vec::new();
        for version in VERSIONS.into_iter().filter(|_| is_name(namespace) && is_name(name)) {
            let path = format!("{GROUP}/{version}/namespaces/{namespace}/resourceclaims/{name}");
            let claim: Claim = match connection.get(&path).await {
                Err(error) if Refusal::code_of(&error) == Some(404) => continue,
                other => other?,
            };
            if claim.metadata.uid == *uid {
                results = claim.status.allocation.devices.results;
            }
            break;
        }
        known.send_modify(|known| drop(known.claims.insert(key.clone(), results)));
    }
    Ok(())
}
