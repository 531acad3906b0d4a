//! A gRPC server on a Unix socket that answers as a test says.

use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;

use http::{HeaderMap, HeaderName, Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::body::{Bytes, Incoming};
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::UnixListener;
use tonic::Code;

/// `answer` is given the method's name, and returns an encoded message. The server ends with the test's runtime.
pub fn serve(socket: &Path, answer: impl Fn(&str) -> Result<Vec<u8>, Code> + Send + Sync + 'static) {
    let (listener, answer) = (UnixListener::bind(socket).unwrap(), Arc::new(answer));
    let service = service_fn(move |call: Request<Incoming>| {
        let (frame, code) = match answer(call.uri().path().rsplit('/').next().unwrap()) {
            Ok(message) => ([&[0][..], &(message.len() as u32).to_be_bytes(), &message].concat(), Code::Ok),
            Err(code) => (Vec::new(), code),
        };
        let status = HeaderMap::from_iter([(HeaderName::from_static("grpc-status"), (code as i32).into())]);
        let body =
            Full::<Bytes>::from(frame).with_trailers(std::future::ready(Some(Ok::<_, Infallible>(status))));
        async move {
            let _ = call.into_body().collect().await;
            Response::builder().header("content-type", "application/grpc").body(body)
        }
    });
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let builder = http2::Builder::new(TokioExecutor::new());
            tokio::spawn(builder.serve_connection(TokioIo::new(stream), service.clone()));
        }
    });
}
