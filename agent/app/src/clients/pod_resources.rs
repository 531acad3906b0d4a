//! The kubelet's PodResources API, v1: its allocations as it has them in memory.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use prost::Message;

use super::backoff::jittered;
use super::grpc;

/// All clients share one rate limit, which admits another call every 10 ms. The agent waits through these pauses.
const LIMITED_PAUSE: Duration = Duration::from_millis(30);
const LIMITED_RETRIES: u32 = 2;

#[derive(Message)]
struct ListReply {
    #[prost(message, repeated, tag = "1")]
    pods: Vec<Pod>,
}

#[derive(Clone, Message)]
pub struct Pod {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub namespace: String,
    #[prost(message, repeated, tag = "3")]
    pub containers: Vec<Container>,
    /// Of a pod that has CPUs as a whole. Its containers that share some of them list none.
    #[prost(uint64, repeated, tag = "4")]
    pub cpu_ids: Vec<u64>,
}

#[derive(Clone, Message)]
pub struct Container {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(message, repeated, tag = "2")]
    pub devices: Vec<Devices>,
    #[prost(uint64, repeated, tag = "3")]
    pub cpu_ids: Vec<u64>,
}

#[derive(Clone, Message)]
pub struct Devices {
    #[prost(string, tag = "1")]
    pub resource: String,
    #[prost(string, repeated, tag = "2")]
    pub ids: Vec<String>,
    #[prost(message, optional, tag = "3")]
    pub near: Option<Near>,
}

#[derive(Clone, Message)]
pub struct Near {
    #[prost(message, repeated, tag = "1")]
    pub nodes: Vec<NumaNode>,
}

#[derive(Clone, Message)]
pub struct NumaNode {
    #[prost(int64, tag = "1")]
    pub id: i64,
}

#[derive(Clone, Message)]
pub struct MemoryAmount {
    #[prost(string, tag = "1")]
    pub kind: String,
    #[prost(uint64, tag = "2")]
    pub bytes: u64,
    #[prost(message, optional, tag = "3")]
    pub near: Option<Near>,
}

#[derive(Clone, Message)]
pub struct Allocatable {
    /// The devices that their plugins report healthy to this kubelet.
    #[prost(message, repeated, tag = "1")]
    pub devices: Vec<Devices>,
    #[prost(uint64, repeated, tag = "2")]
    pub cpu_ids: Vec<u64>,
    /// The kubelet lists memory only under the static memory policy.
    #[prost(message, repeated, tag = "3")]
    pub memory: Vec<MemoryAmount>,
}

/// Whether the kubelet is there, and has turned the call down for its rate limit.
pub fn is_rate_limit(error: &anyhow::Error) -> bool {
    grpc::code_of(error) == Some(tonic::Code::ResourceExhausted)
}

async fn call<Reply: Message + Default + 'static>(socket: &Path, method: &'static str) -> Result<Reply> {
    for _ in 0..LIMITED_RETRIES {
        match grpc::call(socket, method, ()).await {
            Err(error) if is_rate_limit(&error) => tokio::time::sleep(jittered(LIMITED_PAUSE)).await,
            answer => return answer,
        }
    }
    grpc::call(socket, method, ()).await
}

/// This also makes the kubelet's device manager forget the pods that have ended.
pub async fn list(socket: &Path) -> Result<Vec<Pod>> {
    Ok(call::<ListReply>(socket, "/v1.PodResourcesLister/List").await?.pods)
}

/// What the kubelet may hand out, whether or not it has.
pub async fn allocatable(socket: &Path) -> Result<Allocatable> {
    call(socket, "/v1.PodResourcesLister/GetAllocatableResources").await
}
