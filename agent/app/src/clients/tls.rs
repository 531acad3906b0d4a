//! TLS for a client, from files.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};

use super::http::Tls;
use crate::text;

#[derive(Default)]
pub struct Trust<'a> {
    /// With neither, the system's authorities count.
    pub ca_file: Option<&'a Path>,
    pub ca_folder: Option<&'a Path>,
    /// The client's certificates and key.
    pub identity: Option<(&'a Path, &'a Path)>,
    pub skips_verification: bool,
}

pub fn for_host(host: &str, trust: &Trust) -> Result<Tls> {
    Ok((configure(trust)?, ServerName::try_from(host.to_owned())?))
}

/// Reads the files anew, since certificates are renewed in place.
pub fn configure(trust: &Trust) -> Result<Arc<ClientConfig>> {
    #[expect(
        deprecated,
        reason = "the Kubernetes client has ring too, and a second library would only add size"
    )]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let builder = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    let builder = match trust.skips_verification {
        true => {
            let anyone = Anyone(builder.crypto_provider().signature_verification_algorithms);
            builder.dangerous().with_custom_certificate_verifier(Arc::new(anyone))
        }
        false => builder.with_root_certificates(authorities(trust)?),
    };
    let Some((chain, file)) = trust.identity else { return Ok(Arc::new(builder.with_no_client_auth())) };
    let key = || {
        PrivateKeyDer::from_pem_slice(text::read_typed(file)?.0.as_bytes()).ok().context("it holds no key")
    };
    let key = key().with_context(|| format!("cannot use {}", file.display()))?;
    let config = builder.with_client_auth_cert(certificates(chain.into())?, key);
    Ok(Arc::new(config.with_context(|| format!("cannot use {} with {}", file.display(), chain.display()))?))
}

pub(super) fn certificates(path: PathBuf) -> Result<Vec<CertificateDer<'static>>> {
    let read = || {
        let all: Vec<_> = CertificateDer::pem_slice_iter(text::read_typed(&path)?.0.as_bytes())
            .collect::<Result<_, _>>()?;
        ensure!(!all.is_empty(), "it holds no certificate");
        Ok(all)
    };
    read().with_context(|| format!("cannot use {}", path.display()))
}

fn authorities(trust: &Trust) -> Result<RootCertStore> {
    let found = match (trust.ca_file, trust.ca_folder) {
        (Some(file), _) => certificates(file.into())?,
        (None, Some(folder)) => {
            let entries =
                std::fs::read_dir(folder).with_context(|| format!("cannot use {}", folder.display()))?;
            let files = entries.flatten().map(|entry| entry.path()).filter(|path| path.is_file());
            files.map(certificates).collect::<Result<Vec<_>>>()?.concat()
        }
        (None, None) => rustls_native_certs::load_native_certs().certs,
    };
    let mut store = RootCertStore::empty();
    store.add_parsable_certificates(found);
    Ok(store)
}

/// Accepts any certificate whose key the server has.
#[derive(Debug)]
struct Anyone(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for Anyone {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
