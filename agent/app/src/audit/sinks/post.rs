//! One batch to one receiver. Secrets are read for each, and appear in no message.

use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use http::{HeaderValue, Request, StatusCode, header};
use rustls::pki_types::ServerName;

use super::otlp;
use crate::audit::journal::Entry;
use crate::clients::http::{Place, host_and_port};
use crate::clients::tls::{self, Trust};
use crate::settings::{Sink, SinkKind};
use crate::text;

const MAX_REPLY_BYTES: usize = 1 << 20;

pub enum Answer {
    Taken { rejected: u64 },
    TooLarge,
    Refused(StatusCode, Option<Duration>),
}

fn secret(prefix: &str, path: &Path) -> Result<HeaderValue> {
    let (content, _) = text::read_typed(path).with_context(|| format!("cannot read {}", path.display()))?;
    let value = Some(content.trim())
        .filter(|value| !value.is_empty())
        .and_then(|value| format!("{prefix}{value}").parse().ok());
    value.with_context(|| format!("{} must hold the secret and nothing else", path.display()))
}

/// Reads a `Retry-After` header, which is in seconds or a date.
fn retry_after(value: &str) -> Option<Duration> {
    let until =
        || Some(httpdate::parse_http_date(value).ok()?.duration_since(SystemTime::now()).unwrap_or_default());
    value.trim().parse().ok().map(Duration::from_secs).or_else(until)
}

pub async fn post(sink: &Sink, node: &str, batch: &[Entry]) -> Result<Answer> {
    let url = sink.url()?;
    let (host, port) = host_and_port(&url).context("its url has no host")?;
    let secure = || {
        let identity = sink.cert_file.as_deref().zip(sink.key_file.as_deref());
        let trust = Trust { ca_file: sink.ca_file.as_deref(), identity, ..Trust::default() };
        anyhow::Ok((tls::configure(&trust)?, ServerName::try_from(host.clone())?))
    };
    let tls = (url.scheme_str() == Some("https")).then(secure).transpose()?;
    let path = url.path_and_query().map_or("/", |path| path.as_str());
    let (path, kind, body) = match sink.kind {
        SinkKind::Otlp => {
            (if path == "/" { "/v1/logs" } else { path }, "application/x-protobuf", otlp::encode(node, batch))
        }
        SinkKind::Webhook => {
            let records: Vec<_> = batch.iter().map(|entry| entry.line.trim_ascii_end()).collect();
            (path, "application/json", [b"[", &records.join(&b',')[..], b"]"].concat())
        }
    };
    let mut request = Request::post(path)
        .header(header::HOST, url.authority().map_or("", |authority| authority.as_str()))
        .header(header::USER_AGENT, concat!("allocguard/", env!("CARGO_PKG_VERSION")))
        .header(header::CONTENT_TYPE, kind);
    if let Some(file) = &sink.token_file {
        request = request.header(header::AUTHORIZATION, secret("Bearer ", file)?);
    }
    for (name, file) in &sink.header_files {
        request = request.header(name, secret("", file)?);
    }
    let place = Place::Tcp { host: host.clone(), port, tls };
    let reply = place
        .send(request.body(body.into())?)
        .await
        .with_context(|| format!("cannot reach {host}:{port}"))?;
    Ok(match reply.response.status() {
        StatusCode::PAYLOAD_TOO_LARGE => Answer::TooLarge,
        status if !status.is_success() => {
            Answer::Refused(status, reply.header("Retry-After").and_then(retry_after))
        }
        _ if sink.kind == SinkKind::Webhook => Answer::Taken { rejected: 0 },
        _ => Answer::Taken {
            rejected: otlp::rejected(&reply.bytes(MAX_REPLY_BYTES).await.unwrap_or_default()),
        },
    })
}
