//! A small real device plugin for Nomad. It offers the nodes in `/dev/lab` as `lab/accel/a`, under ids that name
//! no hardware, and the made-up GPUs by UUID as `lab/gpu/a`. The GPUs are unhealthy while `/tmp/unhealthy` exists.

use std::path::Path;
use std::time::Duration;

use allocguard_tests::grpc::{self, Answer, Call};
use allocguard_tests::harness::Gpus;
use allocguard_tests::plugin_api::{ContainerReply, ContainerRequest, Node};
use prost::Message;
use tokio::net::UnixListener;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::IntervalStream;
use tonic::Status;

const DEVICE_PLUGIN: i32 = 3;

#[derive(Message)]
struct Info {
    #[prost(int32, tag = "1")]
    kind: i32,
    #[prost(string, tag = "2")]
    api_version: String,
    #[prost(string, tag = "3")]
    version: String,
    #[prost(string, tag = "4")]
    name: String,
}

#[derive(Message)]
struct Fingerprint {
    #[prost(message, repeated, tag = "1")]
    groups: Vec<Group>,
}

#[derive(Message)]
struct Group {
    #[prost(string, tag = "1")]
    vendor: String,
    #[prost(string, tag = "2")]
    kind: String,
    #[prost(string, tag = "3")]
    name: String,
    #[prost(message, repeated, tag = "4")]
    devices: Vec<Device>,
}

#[derive(Message)]
struct Device {
    #[prost(string, tag = "1")]
    id: String,
    #[prost(bool, tag = "2")]
    healthy: bool,
}

/// Its parts have the same fields as the kubelet's.
#[derive(Message)]
struct Reservation {
    #[prost(message, optional, tag = "1")]
    container: Option<ContainerReply>,
}

fn fingerprint() -> Fingerprint {
    let group = |kind: &str, ids: [&str; 2], healthy| Group {
        vendor: "lab".into(),
        kind: kind.into(),
        name: "a".into(),
        devices: ids.map(|id| Device { id: id.into(), healthy }).into(),
    };
    let gpus = group("gpu", Gpus::UUIDS, !Path::new("/tmp/unhealthy").exists());
    Fingerprint { groups: vec![group("accel", ["accel0", "accel1"], true), gpus] }
}

fn reserve(ContainerRequest { ids }: ContainerRequest) -> Reservation {
    let node = |id: &String| Node {
        container_path: "/dev/accel".into(),
        host_path: format!("/dev/lab/{id}"),
        permissions: "rw".into(),
    };
    let nodes = ids.iter().filter(|id| id.starts_with("accel")).map(node).collect();
    Reservation { container: Some(ContainerReply { nodes, ..Default::default() }) }
}

async fn answer(call: Call) -> Answer {
    let info = |()| Info {
        kind: DEVICE_PLUGIN,
        api_version: "v0.1.0".into(),
        version: "0.1.0".into(),
        name: "lab-devices".into(),
    };
    let fingerprints =
        || IntervalStream::new(tokio::time::interval(Duration::from_secs(2))).map(|_| Ok(fingerprint()));
    match &*grpc::method(&call) {
        "PluginInfo" => grpc::unary(call, info).await,
        "ConfigSchema" | "SetConfig" | "Check" => grpc::unary(call, |()| ()).await,
        "Fingerprint" => grpc::stream(call, fingerprints).await,
        "Reserve" => grpc::unary(call, reserve).await,
        "Stats" => grpc::stream(call, tokio_stream::pending::<Result<(), Status>>).await,
        "Shutdown" => std::process::exit(0),
        other => Status::unimplemented(other).into_http(),
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> std::io::Result<()> {
    let path = format!("/tmp/nomad-device-plugin-{}", std::process::id());
    let listener = UnixListener::bind(&path)?;
    // The handshake of HashiCorp's plugin system: its version, Nomad's, and where to connect.
    println!("1|2|unix|{path}|grpc");
    grpc::serve(listener, answer).await;
    Ok(())
}
