//! One batch to one receiver over HTTP. Secrets are read for each, and appear in no message.

use std::io::Write;
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use flate2::Compression;
use flate2::write::GzEncoder;
use http::{HeaderMap, HeaderName, HeaderValue, Request, StatusCode, Uri, header};

use super::{Answer, otlp};
use crate::audit::journal::Entry;
use crate::clients::http::{Place, host_and_port};
use crate::clients::proxy::Proxy;
use crate::clients::tls;
use crate::settings::{self, Sink, SinkKind};
use crate::text;

const MAX_REPLY_BYTES: usize = 1 << 20;
const USER_AGENT: &str = concat!("allocguard/", env!("CARGO_PKG_VERSION"));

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

fn headers(sink: &Sink, url: &Uri) -> Result<HeaderMap> {
    let mut headers = sink.otel.headers.clone();
    let kind = if sink.kind == SinkKind::Otlp { "application/x-protobuf" } else { "application/json" };
    headers.insert(header::CONTENT_TYPE, HeaderValue::from_static(kind));
    headers.entry(header::USER_AGENT).or_insert(HeaderValue::from_static(USER_AGENT));
    if let Some(authority) = url.authority() {
        headers.entry(header::HOST).or_insert(authority.as_str().parse()?);
    }
    if sink.otel.uses_gzip {
        headers.insert(header::CONTENT_ENCODING, HeaderValue::from_static("gzip"));
    }
    if let Some(file) = &sink.token_file {
        headers.insert(header::AUTHORIZATION, secret("Bearer ", file)?);
    }
    for (name, file) in &sink.header_files {
        headers.insert(name.parse::<HeaderName>()?, secret("", file)?);
    }
    Ok(headers)
}

fn body(sink: &Sink, node: &str, batch: &[Entry]) -> Result<Vec<u8>> {
    if sink.kind == SinkKind::Webhook {
        let records: Vec<_> = batch.iter().map(|entry| entry.line.trim_ascii_end()).collect();
        return Ok([b"[", &records.join(&b',')[..], b"]"].concat());
    }
    let logs = otlp::encode(node, batch);
    if !sink.otel.uses_gzip {
        return Ok(logs);
    }
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(&logs)?;
    Ok(encoder.finish()?)
}

pub async fn send(sink: &Sink, node: &str, batch: &[Entry]) -> Result<Answer> {
    let url = sink.http_url()?;
    let (host, port) = host_and_port(&url).context("its url has no host")?;
    let tls = (url.scheme_str() == Some("https")).then(|| tls::for_host(&host, &sink.trust())).transpose()?;
    let path = url.path_and_query().map_or("/", |path| path.as_str());
    let mut request = Request::post(path).body(body(sink, node, batch)?.into())?;
    *request.headers_mut() = headers(sink, &url)?;
    let reply = match Proxy::for_url(&url, &settings::variable)? {
        Some(proxy) => proxy.send(&url, tls, request).await,
        None => Place::Tcp { host: host.clone(), port, tls }.send(request).await,
    };
    let reply = reply.with_context(|| format!("cannot reach {host}:{port}"))?;
    Ok(match reply.response.status() {
        StatusCode::PAYLOAD_TOO_LARGE => Answer::TooLarge,
        status @ (StatusCode::BAD_REQUEST | StatusCode::UNPROCESSABLE_ENTITY) => Answer::Bad(status),
        status if !status.is_success() => {
            Answer::Refused(status, reply.header("Retry-After").and_then(retry_after))
        }
        _ if sink.kind == SinkKind::Webhook => Answer::Taken { rejected: 0 },
        _ => Answer::Taken {
            rejected: otlp::rejected(&reply.bytes(MAX_REPLY_BYTES).await.unwrap_or_default()),
        },
    })
}
