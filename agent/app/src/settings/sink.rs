//! Where records are sent, besides stdout. No error repeats a URL, since its path or query can be a secret.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use http::{HeaderName, Uri};
use serde::Deserialize;

use super::otel_variables::Otel;
use crate::clients::http::{host_and_port, host_and_port_or};
use crate::clients::tls::Trust;

const JOURNALD_SOCKET: &str = "/run/systemd/journal/socket";
const SYSLOG_SOCKET: &str = "/dev/log";
/// OTLP's specification has this default.
const LOCAL_COLLECTOR: &str = "http://localhost:4318/v1/logs";

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum SinkKind {
    Otlp,
    #[default]
    Webhook,
    Journald,
    Syslog,
}

/// Each has syslog's number.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Facility {
    User = 1,
    #[default]
    Daemon = 3,
    Auth = 4,
    Authpriv = 10,
    Audit = 13,
    Local0 = 16,
    Local1,
    Local2,
    Local3,
    Local4,
    Local5,
    Local6,
    Local7,
}

#[derive(Debug, PartialEq)]
pub enum SyslogAddress {
    Local(PathBuf),
    Udp { host: String, port: u16 },
    Tcp { host: String, port: u16, has_tls: bool },
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Sink {
    name: Option<String>,
    pub kind: SinkKind,
    url: Option<String>,
    pub token_file: Option<PathBuf>,
    /// By header, the file that has its value.
    #[serde(default)]
    pub header_files: BTreeMap<String, PathBuf>,
    pub ca_file: Option<PathBuf>,
    pub cert_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
    facility: Option<Facility>,
    #[serde(skip)]
    pub otel: Otel,
}

fn has_login(url: &Uri) -> bool {
    url.authority().is_some_and(|part| part.as_str().contains('@'))
}

/// An error begins with `what`, which says where the text is from.
pub(super) fn parse_http_url(what: &str, text: &str) -> Result<Uri> {
    let is_http =
        |url: &Uri| matches!(url.scheme_str(), Some("http" | "https")) && host_and_port(url).is_some();
    let url = text.trim().parse().ok().filter(is_http);
    let url =
        url.with_context(|| format!("{what} is not of the form http://HOST:PORT/PATH or https://..."))?;
    ensure!(!has_login(&url), "{what} holds a login; use token_file or header_files");
    Ok(url)
}

fn parse_socket(url: &str) -> Option<PathBuf> {
    url.trim().strip_prefix("unix://").map(PathBuf::from).filter(|path| path.is_absolute())
}

fn parse_syslog_server(url: &str) -> Option<SyslogAddress> {
    let url: Uri = url.trim().parse().ok().filter(|url| !has_login(url))?;
    let has_tls = url.scheme_str() == Some("tls");
    let (host, port) = host_and_port_or(&url, if has_tls { 6514 } else { 514 })?;
    match (url.scheme_str()?, url.path()) {
        ("udp", "/") => Some(SyslogAddress::Udp { host, port }),
        ("tcp" | "tls", "/") => Some(SyslogAddress::Tcp { host, port, has_tls }),
        _ => None,
    }
}

impl Sink {
    pub(super) fn plain(kind: SinkKind, url: &str) -> Self {
        Self { kind, url: Some(url.to_owned()), ..Self::default() }
    }

    /// It names the cursor's file too.
    pub fn name(&self) -> &str {
        self.name.as_deref().unwrap_or(match self.kind {
            SinkKind::Otlp => "otlp",
            SinkKind::Webhook => "webhook",
            SinkKind::Journald => "journald",
            SinkKind::Syslog => "syslog",
        })
    }

    pub(super) fn has_url(&self) -> bool {
        self.url.is_some()
    }

    /// Returns where a webhook's or an OTLP sink's requests go.
    pub fn http_url(&self) -> Result<Uri> {
        let is_otlp = self.kind == SinkKind::Otlp;
        let Some(own) = &self.url else {
            ensure!(is_otlp, "it needs a url");
            return Ok(self.otel.endpoint.clone().unwrap_or_else(|| Uri::from_static(LOCAL_COLLECTOR)));
        };
        let mut parts = parse_http_url("its url", own)?.into_parts();
        if is_otlp && parts.path_and_query.as_ref().is_none_or(|path| path.as_str() == "/") {
            parts.path_and_query = Some("/v1/logs".parse()?);
        }
        Ok(Uri::from_parts(parts)?)
    }

    pub fn journald_socket(&self) -> Result<PathBuf> {
        let socket = self.url.as_deref().map_or(Some(JOURNALD_SOCKET.into()), parse_socket);
        socket.context("its url is not of the form unix:///PATH")
    }

    pub fn syslog_address(&self) -> Result<SyslogAddress> {
        let Some(url) = &self.url else { return Ok(SyslogAddress::Local(SYSLOG_SOCKET.into())) };
        let address = parse_socket(url).map(SyslogAddress::Local).or_else(|| parse_syslog_server(url));
        address.context("its url is not of the form udp://HOST:PORT, tcp://..., tls://... or unix:///PATH")
    }

    pub fn facility(&self) -> Facility {
        self.facility.unwrap_or_default()
    }

    pub fn trust(&self) -> Trust<'_> {
        let identity = self.cert_file.as_deref().zip(self.key_file.as_deref());
        Trust { ca_file: self.ca_file.as_deref(), identity, ..Trust::default() }
    }

    pub(super) fn files(&mut self) -> impl Iterator<Item = &mut PathBuf> {
        let named = [&mut self.token_file, &mut self.ca_file, &mut self.cert_file, &mut self.key_file];
        named.into_iter().flatten().chain(self.header_files.values_mut())
    }

    /// A sink with a url of its own works without the variables, so for it a wrong one is only a warning.
    pub(super) fn mistakes(&self) -> Vec<String> {
        let of_variables = self.otel.problems.iter().filter(|_| !self.has_url()).cloned();
        self.validate().err().map(|error| error.to_string()).into_iter().chain(of_variables).collect()
    }

    fn validate(&self) -> Result<()> {
        let name = self.name();
        let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "-_".contains(letter);
        ensure!(
            (1..=64).contains(&name.len()) && name.chars().all(is_plain),
            "its name may have only letters, digits, - and _"
        );
        ensure!(self.cert_file.is_some() == self.key_file.is_some(), "cert_file and key_file go together");
        for header in self.header_files.keys() {
            ensure!(header.parse::<HeaderName>().is_ok(), "{header:?} is not the name of a header");
        }
        let has_tls = match self.kind {
            SinkKind::Otlp | SinkKind::Webhook => {
                ensure!(self.facility.is_none(), "facility is only for journald and syslog");
                return self.http_url().map(drop);
            }
            SinkKind::Journald => self.journald_socket().map(|_| false)?,
            SinkKind::Syslog => matches!(self.syslog_address()?, SyslogAddress::Tcp { has_tls: true, .. }),
        };
        ensure!(
            self.token_file.is_none() && self.header_files.is_empty(),
            "token_file and header_files are only for otlp and webhook"
        );
        ensure!(
            has_tls || (self.ca_file.is_none() && self.cert_file.is_none()),
            "ca_file, cert_file and key_file are of no use without TLS"
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_syslog_address_has_its_usual_port_and_nothing_else() {
        let address = |url| Sink::plain(SinkKind::Syslog, url).syslog_address().ok();
        assert_eq!(address("udp://[::1]"), Some(SyslogAddress::Udp { host: "::1".into(), port: 514 }));
        assert_eq!(
            address("tls://a"),
            Some(SyslogAddress::Tcp { host: "a".into(), port: 6514, has_tls: true })
        );
        assert_eq!(
            address("tcp://a:1/"),
            Some(SyslogAddress::Tcp { host: "a".into(), port: 1, has_tls: false })
        );
        for wrong in ["", "a:514", "http://a", "tcp://a:x", "tcp://me@a", "udp://a/path", "unix://relative"] {
            assert_eq!(address(wrong), None, "{wrong}");
        }
    }

    #[test]
    fn a_key_that_would_do_nothing_is_a_mistake() {
        for (keys, named) in [
            ("kind = 'journald'\ntoken_file = 'a'", "token_file"),
            ("kind = 'journald'\nurl = 'udp://a'", "unix:///PATH"),
            ("kind = 'syslog'\nurl = 'tcp://a'\nca_file = 'a'", "without TLS"),
            ("kind = 'otlp'\nfacility = 'auth'", "facility"),
        ] {
            assert!(toml::from_str::<Sink>(keys).unwrap().mistakes().concat().contains(named), "{keys}");
        }
    }
}
