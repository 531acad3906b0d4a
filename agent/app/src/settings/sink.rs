//! Where records are sent, besides stdout.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use http::{HeaderName, Uri};
use serde::Deserialize;

use crate::clients::http::host_and_port;

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum SinkKind {
    Otlp,
    #[default]
    Webhook,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Sink {
    name: Option<String>,
    pub kind: SinkKind,
    url: String,
    pub token_file: Option<PathBuf>,
    /// By header, the file that has its value.
    #[serde(default)]
    pub header_files: BTreeMap<String, PathBuf>,
    pub ca_file: Option<PathBuf>,
    pub cert_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
}

impl Sink {
    pub(super) fn plain(kind: SinkKind, url: &str) -> Self {
        Self { kind, url: url.to_owned(), ..Self::default() }
    }

    /// It names the cursor's file too.
    pub fn name(&self) -> &str {
        self.name.as_deref().unwrap_or(if self.kind == SinkKind::Otlp { "otlp" } else { "webhook" })
    }

    /// No error repeats it, since its path or query can be a secret.
    pub fn url(&self) -> Result<Uri> {
        let is_http =
            |url: &Uri| matches!(url.scheme_str(), Some("http" | "https")) && host_and_port(url).is_some();
        let url = self
            .url
            .trim()
            .parse()
            .ok()
            .filter(is_http)
            .context("its url is not of the form http://HOST:PORT/PATH or https://...")?;
        ensure!(
            url.authority().is_none_or(|part| !part.as_str().contains('@')),
            "its url holds a login; use token_file or header_files"
        );
        Ok(url)
    }

    pub(super) fn files(&mut self) -> impl Iterator<Item = &mut PathBuf> {
        let named = [&mut self.token_file, &mut self.ca_file, &mut self.cert_file, &mut self.key_file];
        named.into_iter().flatten().chain(self.header_files.values_mut())
    }

    pub(super) fn validate(&self) -> Result<()> {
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
        self.url().map(drop)
    }
}
