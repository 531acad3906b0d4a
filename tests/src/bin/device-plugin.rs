//! A small real device plugin. It offers the nodes in `/dev/lab` as `lab.test/accel`, and registers again
//! whenever a starting kubelet removes its socket.

use std::convert::Infallible;
use std::path::Path;
use std::time::Duration;

use http::uri::PathAndQuery;
use prost::Message;
use tokio::net::UnixListener;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::body::Body;
use tonic::server::Grpc;
use tonic::transport::{Endpoint, Server};
use tonic::{Request, Response, Status};
use tonic_prost::ProstCodec;
use tower::service_fn;

const DIRECTORY: &str = "/var/lib/kubelet/device-plugins";
const SOCKET: &str = "accel.sock";
const DEVICES: [&str; 2] = ["accel0", "accel1"];

#[derive(Message)]
struct Registration {
    #[prost(string, tag = "1")]
    version: String,
    #[prost(string, tag = "2")]
    endpoint: String,
    #[prost(string, tag = "3")]
    resource: String,
}

#[derive(Message)]
struct DeviceList {
    #[prost(message, repeated, tag = "1")]
    devices: Vec<Device>,
}

#[derive(Message)]
struct Device {
    #[prost(string, tag = "1")]
    id: String,
    #[prost(string, tag = "2")]
    health: String,
}

#[derive(Message)]
struct AllocateRequest {
    #[prost(message, repeated, tag = "1")]
    containers: Vec<ContainerRequest>,
}

#[derive(Message)]
struct ContainerRequest {
    #[prost(string, repeated, tag = "1")]
    ids: Vec<String>,
}

#[derive(Message)]
struct AllocateReply {
    #[prost(message, repeated, tag = "1")]
    containers: Vec<ContainerReply>,
}

#[derive(Message)]
struct ContainerReply {
    #[prost(message, repeated, tag = "3")]
    nodes: Vec<Node>,
}

#[derive(Message)]
struct Node {
    #[prost(string, tag = "1")]
    container_path: String,
    #[prost(string, tag = "2")]
    host_path: String,
    #[prost(string, tag = "3")]
    permissions: String,
}

async fn allocate(request: Request<AllocateRequest>) -> Result<Response<AllocateReply>, Status> {
    let node = |id: &String| Node {
        container_path: "/dev/accel".into(),
        host_path: format!("/dev/lab/{id}"),
        permissions: "rw".into(),
    };
    let reply =
        |container: &ContainerRequest| ContainerReply { nodes: container.ids.iter().map(node).collect() };
    Ok(Response::new(AllocateReply { containers: request.get_ref().containers.iter().map(reply).collect() }))
}

async fn answer(request: http::Request<Body>) -> Result<http::Response<Body>, Infallible> {
    Ok(match request.uri().path().rsplit('/').next() {
        Some("Allocate") => Grpc::new(ProstCodec::default()).unary(service_fn(allocate), request).await,
        Some("ListAndWatch") => {
            let watch = service_fn(|_: Request<()>| async {
                let devices = DEVICES.map(|id| Device { id: id.into(), health: "Healthy".into() }).into();
                Ok(Response::new(
                    tokio_stream::once(Ok(DeviceList { devices })).chain(tokio_stream::pending()),
                ))
            });
            Grpc::new(ProstCodec::default()).server_streaming(watch, request).await
        }
        _ => {
            Grpc::new(ProstCodec::default())
                .unary(service_fn(|_: Request<()>| async { Ok(Response::new(())) }), request)
                .await
        }
    })
}

async fn register() -> Result<(), Box<dyn std::error::Error>> {
    let channel = Endpoint::from_shared(format!("unix://{DIRECTORY}/kubelet.sock"))?.connect().await?;
    let mut kubelet = tonic::client::Grpc::new(channel);
    kubelet.ready().await?;
    let registration = Registration {
        version: "v1beta1".into(),
        endpoint: SOCKET.into(),
        resource: "lab.test/accel".into(),
    };
    let method = PathAndQuery::from_static("/v1beta1.Registration/Register");
    let _: Response<()> = kubelet.unary(Request::new(registration), method, ProstCodec::default()).await?;
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> std::io::Result<()> {
    let socket = Path::new(DIRECTORY).join(SOCKET);
    loop {
        let _ = std::fs::remove_file(&socket);
        let incoming = UnixListenerStream::new(UnixListener::bind(&socket)?);
        let server = tokio::spawn(Server::builder().serve_with_incoming(service_fn(answer), incoming));
        let mut registered = false;
        while socket.exists() {
            registered = registered || register().await.is_ok();
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
        server.abort();
    }
}
