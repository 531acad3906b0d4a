//! gRPC without generated code: answering for the lab's plugins, and one call to the runtime.

use std::convert::Infallible;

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

use crate::grpc_authority::with_valid_authority;

pub type Call = http::Request<Body>;
pub type Answer = http::Response<Body>;

pub fn method(call: &Call) -> String {
    call.uri().path().rsplit('/').next().unwrap_or_default().to_owned()
}

pub async fn unary<In, Out>(call: Call, reply: fn(In) -> Out) -> Answer
where
    In: Message + Default + 'static,
    Out: Message + 'static,
{
    let service =
        service_fn(|request: Request<In>| async move { Ok(Response::new(reply(request.into_inner()))) });
    Grpc::new(ProstCodec::default()).unary(service, call).await
}

/// Sends what `replies` yields.
pub async fn stream<Out, Replies>(call: Call, replies: fn() -> Replies) -> Answer
where
    Out: Message + 'static,
    Replies: tokio_stream::Stream<Item = Result<Out, Status>> + Send + 'static,
{
    let service = service_fn(|_: Request<()>| async move { Ok(Response::new(replies())) });
    Grpc::new(ProstCodec::default()).server_streaming(service, call).await
}

pub async fn serve<Pending>(listener: UnixListener, answer: fn(Call) -> Pending)
where
    Pending: Future<Output = Answer> + Send + 'static,
{
    let service = service_fn(move |call| async move { Ok::<_, Infallible>(answer(call).await) });
    Server::builder().serve_with_incoming(service, UnixListenerStream::new(listener)).await.unwrap();
}

pub async fn serve_to_kubelet<Pending>(listener: UnixListener, answer: fn(Call) -> Pending)
where
    Pending: Future<Output = Answer> + Send + 'static,
{
    let clients = UnixListenerStream::new(listener).map(|client| client.map(with_valid_authority));
    let service = service_fn(move |call| async move { Ok::<_, Infallible>(answer(call).await) });
    Server::builder().serve_with_incoming(service, clients).await.unwrap();
}

#[derive(Message)]
struct Update {
    #[prost(string, tag = "1")]
    container_id: String,
    #[prost(message, optional, tag = "2")]
    linux: Option<Resources>,
}

#[derive(Message)]
struct Resources {
    #[prost(string, tag = "6")]
    cpuset_cpus: String,
}

pub fn update_container(socket: &str, id: &str, cpus: &str) -> Result<(), Status> {
    let update = Update { container_id: id.into(), linux: Some(Resources { cpuset_cpus: cpus.into() }) };
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        let channel = Endpoint::from_shared(format!("unix://{socket}")).unwrap().connect().await.unwrap();
        let mut runtime = tonic::client::Grpc::new(channel);
        runtime.ready().await.unwrap();
        let method = "/runtime.v1.RuntimeService/UpdateContainerResources".parse().unwrap();
        runtime.unary(Request::new(update), method, ProstCodec::default()).await.map(Response::into_inner)
    })
}
