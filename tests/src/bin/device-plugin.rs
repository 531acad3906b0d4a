//! A small real device plugin. `device-plugin accel` offers the nodes in `/dev/lab` as `lab.test/accel`, and
//! `device-plugin card` offers `lab.test/card` by CDI name. A second argument puts them on that NUMA node.
//! Any other kind is a vendor's, whose resource and answers are in `/var/lib/lab/<kind>.json`.
//! A device is unhealthy while `/var/lib/lab/<id>.broken` exists. The plugin registers again whenever a starting kubelet removes its socket.

use std::path::Path;
use std::time::Duration;

use allocguard_tests::grpc::{self, Answer, Call};
use allocguard_tests::plugin_api::{
    AllocateReply, AllocateRequest, CdiDevice, ContainerReply, ContainerRequest, Device, DeviceList, Node,
    NumaNode, Registration, Topology,
};
use http::uri::PathAndQuery;
use prost::Message;
use serde_json::Value;
use tokio::net::UnixListener;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::IntervalStream;
use tonic::transport::Endpoint;
use tonic::{Request, Response};
use tonic_prost::ProstCodec;

const DIRECTORY: &str = "/var/lib/kubelet/device-plugins";

fn kind() -> String {
    std::env::args().nth(1).expect("usage: device-plugin accel|card [NUMA-NODE]")
}

/// `{"resource": name, "devices": {id: {"env": {...}, "nodes": [path]}}}`
fn vendor() -> Option<Value> {
    Some(std::fs::read_to_string(format!("/var/lib/lab/{}.json", kind())).ok()?.parse().unwrap())
}

fn vendors_reply(device: &Value) -> ContainerReply {
    let node =
        |path: String| Node { container_path: path.clone(), host_path: path, permissions: "rw".into() };
    let paths: Vec<String> = serde_json::from_value(device["nodes"].clone()).unwrap_or_default();
    let env = serde_json::from_value(device["env"].clone()).unwrap_or_default();
    ContainerReply { env, nodes: paths.into_iter().map(node).collect(), ..Default::default() }
}

fn allocate(request: AllocateRequest) -> AllocateReply {
    let node = |id: &String| Node {
        container_path: "/dev/accel".into(),
        host_path: format!("/dev/lab/{id}"),
        permissions: "rw".into(),
    };
    let by_name = |id: &String| CdiDevice { name: format!("lab.test/card={id}") };
    let reply = |ContainerRequest { ids }: &ContainerRequest| match (vendor(), &*kind()) {
        (Some(vendor), _) => vendors_reply(&vendor["devices"][&ids[0]]),
        (_, "card") => {
            ContainerReply { cdi_devices: ids.iter().map(by_name).collect(), ..Default::default() }
        }
        _ => ContainerReply { nodes: ids.iter().map(node).collect(), ..Default::default() },
    };
    AllocateReply { containers: request.containers.iter().map(reply).collect() }
}

fn list() -> DeviceList {
    let node = std::env::args().nth(2).map(|node| node.parse().expect("a NUMA node"));
    let ids = match vendor() {
        Some(vendor) => vendor["devices"].as_object().unwrap().keys().cloned().collect(),
        None => Vec::from([0, 1].map(|index| format!("{}{index}", kind()))),
    };
    let device = |id| Device {
        health: if Path::new(&format!("/var/lib/lab/{id}.broken")).exists() {
            "Unhealthy"
        } else {
            "Healthy"
        }
        .into(),
        id,
        topology: node.map(|id| Topology { nodes: vec![NumaNode { id }] }),
    };
    DeviceList { devices: ids.into_iter().map(device).collect() }
}

async fn answer(call: Call) -> Answer {
    let changes = || {
        let mut last = None;
        let lists = IntervalStream::new(tokio::time::interval(Duration::from_secs(1))).map(|_| list());
        lists.filter(move |list| last.replace(list.encode_to_vec()) != last).map(Ok)
    };
    match &*grpc::method(&call) {
        "Allocate" => grpc::unary(call, allocate).await,
        "ListAndWatch" => grpc::stream(call, changes).await,
        _ => grpc::unary(call, |()| ()).await,
    }
}

async fn register() -> Result<(), Box<dyn std::error::Error>> {
    let channel = Endpoint::from_shared(format!("unix://{DIRECTORY}/kubelet.sock"))?.connect().await?;
    let mut kubelet = tonic::client::Grpc::new(channel);
    kubelet.ready().await?;
    let registration = Registration {
        version: "v1beta1".into(),
        endpoint: format!("{}.sock", kind()),
        resource: vendor()
            .map_or(format!("lab.test/{}", kind()), |own| own["resource"].as_str().unwrap().into()),
    };
    let method = PathAndQuery::from_static("/v1beta1.Registration/Register");
    let _: Response<()> = kubelet.unary(Request::new(registration), method, ProstCodec::default()).await?;
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> std::io::Result<()> {
    let socket = Path::new(DIRECTORY).join(format!("{}.sock", kind()));
    loop {
        let _ = std::fs::remove_file(&socket);
        let server = tokio::spawn(grpc::serve_to_kubelet(UnixListener::bind(&socket)?, answer));
        let mut registered = false;
        while socket.exists() {
            registered = registered || register().await.is_ok();
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
        server.abort();
    }
}
