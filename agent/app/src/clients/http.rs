//! One HTTP request, on a connection of its own.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use http::{Request, Response};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::{Bytes, Incoming};
use hyper_util::rt::TokioIo;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};
use tokio::task::JoinSet;
use tokio_rustls::TlsConnector;

use crate::host::container;

pub enum Place {
    Unix(PathBuf),
    Tcp { host: String, port: u16, tls: Option<(Arc<ClientConfig>, ServerName<'static>)> },
}

pub struct Reply {
    pub response: Response<Incoming>,
    /// Closes the connection when this is dropped.
    _connection: JoinSet<hyper::Result<()>>,
}

impl Place {
    pub async fn send(&self, request: Request<Full<Bytes>>) -> Result<Reply> {
        match self {
            Self::Unix(path) => exchange(UnixStream::connect(path).await?, request).await,
            Self::Tcp { host, port, tls } => {
                let stream = TcpStream::connect(&*container::resolve(host, *port).await?).await?;
                let Some((config, name)) = tls.clone() else { return exchange(stream, request).await };
                exchange(TlsConnector::from(config).connect(name, stream).await?, request).await
            }
        }
    }
}

async fn exchange(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    request: Request<Full<Bytes>>,
) -> Result<Reply> {
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    let mut running = JoinSet::new();
    running.spawn(connection);
    Ok(Reply { response: sender.send_request(request).await?, _connection: running })
}

impl Reply {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.response.headers().get(name)?.to_str().ok()
    }

    pub async fn bytes(self, limit: usize) -> Result<Bytes> {
        let Self { response, _connection } = self;
        let body = Limited::new(response.into_body(), limit).collect().await;
        let cut_off = |error| anyhow!("the answer is cut off, or larger than {} MiB: {error}", limit >> 20);
        Ok(body.map_err(cut_off)?.to_bytes())
    }
}
