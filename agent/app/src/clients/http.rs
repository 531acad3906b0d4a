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

pub enum Place {
    Unix(PathBuf),
    Tcp { host: String, port: u16, tls: Option<(Arc<ClientConfig>, ServerName<'static>)> },
}

/// A port that is no number must not turn into the usual one.
pub fn host_and_port(url: &Uri) -> Option<(String, u16)> {
    let (host, authority) = (url.host().filter(|host| !host.is_empty())?, url.authority()?);
    let usual = if url.scheme_str() == Some("https") { 443 } else { 80 };
    let port = if authority.as_str().rsplit('@').next() == Some(host) { usual } else { url.port_u16()? };
    Some((host.trim_matches(['[', ']']).to_owned(), port))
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
