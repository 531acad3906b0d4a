//! A small real device plugin. `device-plugin accel` offers the nodes in `/dev/lab` as `lab.test/accel`, and
//! `device-plugin card` offers `lab.test/card` by CDI name. A second argument puts them on that NUMA node.
//! It registers again whenever a starting kubelet removes its socket.

use std::convert::Infallible;
use std::path::Path;
use std::time::Duration;

use allocguard_tests::grpc::{self, Answer, Call};
use allocguard_tests::plugin_api::{
    AllocateReply, AllocateRequest, CdiDevice, ContainerReply, ContainerRequest, Device, DeviceList, Node,
    NumaNode, Registration, Topology,
};
use http::uri::PathAndQuery;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::net::{UnixListener, UnixStream};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::transport::{Endpoint, Server};
use tonic::{Request, Response};
use tonic_prost::ProstCodec;
use tower::service_fn;

const DIRECTORY: &str = "/var/lib/kubelet/device-plugins";

fn kind() -> String {
    std::env::args().nth(1).expect("usage: device-plugin accel|card [NUMA-NODE]")
}

fn allocate(request: AllocateRequest) -> AllocateReply {
    let node = |id: &String| Node {
        container_path: "/dev/accel".into(),
        host_path: format!("/dev/lab/{id}"),
        permissions: "rw".into(),
    };
    let by_name = |id: &String| CdiDevice { name: format!("lab.test/card={id}") };
    let reply = |ContainerRequest { ids }: &ContainerRequest| match &*kind() {
        "card" => ContainerReply { cdi_devices: ids.iter().map(by_name).collect(), ..Default::default() },
        _ => ContainerReply { nodes: ids.iter().map(node).collect(), ..Default::default() },
    };
    AllocateReply { containers: request.containers.iter().map(reply).collect() }
}

async fn answer(call: Call) -> Result<Answer, Infallible> {
    let list = || {
        let node = std::env::args().nth(2).map(|node| node.parse().expect("a NUMA node"));
        let device = |index| Device {
            id: format!("{}{index}", kind()),
            health: "Healthy".into(),
            topology: node.map(|id| Topology { nodes: vec![NumaNode { id }] }),
        };
        let devices = [0, 1].map(device).into();
        tokio_stream::once(Ok(DeviceList { devices })).chain(tokio_stream::pending())
    };
    Ok(match &*grpc::method(&call) {
        "Allocate" => grpc::unary(call, allocate).await,
        "ListAndWatch" => grpc::stream(call, list).await,
        _ => grpc::unary(call, |()| ()).await,
    })
}

async fn register() -> Result<(), Box<dyn std::error::Error>> {
    let channel = Endpoint::from_shared(format!("unix://{DIRECTORY}/kubelet.sock"))?.connect().await?;
    let mut kubelet = tonic::client::Grpc::new(channel);
    kubelet.ready().await?;
    let registration = Registration {
        version: "v1beta1".into(),
        endpoint: format!("{}.sock", kind()),
        resource: format!("lab.test/{}", kind()),
    };
    let method = PathAndQuery::from_static("/v1beta1.Registration/Register");
    let _: Response<()> = kubelet.unary(Request::new(registration), method, ProstCodec::default()).await?;
    Ok(())
}

/// An old kubelet sends the socket's path as the HTTP authority, which the server would reject.
fn with_valid_authority(client: UnixStream) -> DuplexStream {
    const HEADERS: u8 = 1;
    let (near, far) = tokio::io::duplex(1 << 16);
    let ((mut requests, mut replies), (mut from_server, mut to_server)) =
        (client.into_split(), tokio::io::split(near));
    tokio::spawn(async move { tokio::io::copy(&mut from_server, &mut replies).await });
    tokio::spawn(async move {
        let (mut preface, mut head) = ([0; 24], [0; 9]);
        requests.read_exact(&mut preface).await?;
        to_server.write_all(&preface).await?;
        while requests.read_exact(&mut head).await.is_ok() {
            let mut frame = vec![0; u32::from_be_bytes([0, head[0], head[1], head[2]]) as usize];
            requests.read_exact(&mut frame).await?;
            if head[3] == HEADERS {
                blank_authority(&mut frame);
            }
            to_server.write_all(&[&head, &frame[..]].concat()).await?;
        }
        to_server.shutdown().await
    });
    far
}

/// Go sends the method and the scheme by index, and then the path and the authority, each new only once.
fn blank_authority(mut fields: &mut [u8]) {
    loop {
        fields = match fields {
            [0x80..=0xff, rest @ ..] => rest,
            [0x44 | 0x45, length, rest @ ..] => &mut rest[usize::from(*length & 0x7f)..],
            [0x41, length, rest @ ..] => {
                *length &= 0x7f;
                return rest[..usize::from(*length)].fill(b'a');
            }
            _ => return,
        };
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> std::io::Result<()> {
    let socket = Path::new(DIRECTORY).join(format!("{}.sock", kind()));
    loop {
        let _ = std::fs::remove_file(&socket);
        let incoming = UnixListenerStream::new(UnixListener::bind(&socket)?)
            .map(|client| client.map(with_valid_authority));
        let server = tokio::spawn(Server::builder().serve_with_incoming(service_fn(answer), incoming));
        let mut registered = false;
        while socket.exists() {
            registered = registered || register().await.is_ok();
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
        server.abort();
    }
}
