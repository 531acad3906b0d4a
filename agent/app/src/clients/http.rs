//! One HTTP request, on a connection of its own.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, bail};
use http::{Request, Response, Uri};
use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use hyper::body::{Body, Bytes, Incoming};
use hyper_util::rt::TokioIo;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};
use tokio::task::JoinSet;
use tokio_rustls::TlsConnector;

use crate::host::container;

type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// What a connection's TLS trusts, and the name that the server must have.
pub type Tls = (Arc<ClientConfig>, ServerName<'static>);

/// A connection of any kind. One type for all keeps the binary to one copy of the HTTP client.
pub type Stream = Box<dyn Duplex>;

pub trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

pub enum Place {
    Unix(PathBuf),
    Tcp { host: String, port: u16, tls: Option<Tls> },
}

pub fn host_and_port(url: &Uri) -> Option<(String, u16)> {
    host_and_port_or(url, if url.scheme_str() == Some("https") { 443 } else { 80 })
}

/// A port that is no number must not turn into the usual one.
pub fn host_and_port_or(url: &Uri, usual: u16) -> Option<(String, u16)> {
    let (host, authority) = (url.host().filter(|host| !host.is_empty())?, url.authority()?);
    let port = if authority.as_str().rsplit('@').next() == Some(host) { usual } else { url.port_u16()? };
    Some((host.trim_matches(['[', ']']).to_owned(), port))
}

pub struct Reply {
    pub response: Response<Incoming>,
    /// Closes the connection when this is dropped.
    _connection: JoinSet<hyper::Result<()>>,
}

impl Place {
    pub async fn connect(&self) -> Result<Stream> {
        match self {
            Self::Unix(path) => Ok(Box::new(UnixStream::connect(path).await?)),
            Self::Tcp { host, port, tls } => {
                let stream = TcpStream::connect(&*container::resolve(host, *port).await?).await?;
                secure(Box::new(stream), tls.clone()).await
            }
        }
    }

    pub async fn send(&self, request: Request<Full<Bytes>>) -> Result<Reply> {
        exchange(self.connect().await?, request).await
    }
}

pub(super) async fn secure(stream: Stream, tls: Option<Tls>) -> Result<Stream> {
    let Some((config, name)) = tls else { return Ok(stream) };
    Ok(Box::new(TlsConnector::from(config).connect(name, stream).await?))
}

pub(super) async fn exchange(stream: Stream, request: Request<Full<Bytes>>) -> Result<Reply> {
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    let mut running = JoinSet::new();
    running.spawn(connection.with_upgrades());
    Ok(Reply { response: sender.send_request(request).await?, _connection: running })
}

impl Reply {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.response.headers().get(name)?.to_str().ok()
    }

    /// Returns the tunnel that a proxy has opened with this reply.
    pub(super) async fn into_tunnel(self) -> Result<Stream> {
        let Self { response, _connection } = self;
        Ok(Box::new(TokioIo::new(hyper::upgrade::on(response).await?)))
    }

    pub async fn bytes(self, limit: usize) -> Result<Bytes> {
        let Self { response, _connection } = self;
        collect(response.into_body(), limit).await
    }
}

pub async fn collect(body: impl Body<Error: Into<BoxError>>, limit: usize) -> Result<Bytes> {
    match Limited::new(body, limit).collect().await {
        Ok(whole) => Ok(whole.to_bytes()),
        Err(error) if error.is::<LengthLimitError>() => {
            bail!("the answer is larger than {} MiB", limit >> 20)
        }
        Err(error) => bail!("the answer is cut off: {error}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_is_given_or_usual_and_never_guessed() {
        let port = |url: &str| host_and_port(&url.parse().ok()?).map(|(_, port)| port);
        assert_eq!(
            ["http://a/", "https://u:p@[::1]", "http://10.0.0.1:81"].map(port),
            [Some(80), Some(443), Some(81)]
        );
        assert_eq!(
            ["http://a:88080/", "http://a:x", "http://a:a", "http://1:999991", "http://:1"].map(port),
            [None; 5]
        );
    }
}
