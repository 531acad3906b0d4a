//! One gRPC call on a Unix socket.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use http::uri::PathAndQuery;
use prost::Message;
use tonic::client::Grpc;
use tonic::transport::Endpoint;
use tonic_prost::ProstCodec;

/// A peer that takes longer counts as down.
const TIMEOUT: Duration = Duration::from_secs(2);
const MAX_REPLY_BYTES: usize = 16 << 20;

/// Connects anew each time: the peer makes a new socket whenever it restarts.
pub async fn call<Request, Reply>(socket: &Path, method: &'static str, request: Request) -> Result<Reply>
where
    Request: Message + 'static,
    Reply: Message + Default + 'static,
{
    let exchange = async {
        let channel = Endpoint::from_shared(format!("unix://{}", socket.display()))?.connect().await?;
        let mut client = Grpc::new(channel).max_decoding_message_size(MAX_REPLY_BYTES);
        client.ready().await?;
        let reply = client.unary(
            tonic::Request::new(request),
            PathAndQuery::from_static(method),
            ProstCodec::default(),
        );
        anyhow::Ok(reply.await?.into_inner())
    };
    let result = super::in_time(TIMEOUT, exchange).await;
    result.with_context(|| format!("cannot call {method} on {}", socket.display()))
}

/// `None` if the call failed before the peer could answer.
pub fn code_of(error: &anyhow::Error) -> Option<tonic::Code> {
    error.downcast_ref::<tonic::Status>().map(tonic::Status::code)
}
