//! Turns certificate files into rustls configurations.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{CertificateError, ClientConfig, RootCertStore, ServerConfig};

use super::error::Error;
use super::settings::{ServeSettings, UpstreamSettings};
use super::text::read_text;
use super::verifier::AgentVerifier;
use crate::upstream::{Address, Tls};

/// For the listeners, or `None` for plain HTTP. Offers HTTP/2, as Consul does.
pub fn server(settings: &ServeSettings) -> Result<Option<Arc<ServerConfig>>, Error> {
    let (Some(cert), Some(key)) = (&settings.tls_cert, &settings.tls_key) else {
        return Ok(None);
    };
    let provider = Arc::new(aws_lc_rs::default_provider());
    let builder = ServerConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()?;
    let builder = match &settings.tls_client_ca {
        None => builder.with_no_client_auth(),
        Some(ca) => {
            let roots = Arc::new(roots(ca, &certificates(ca)?)?);
            let verifier =
                WebPkiClientVerifier::builder_with_provider(roots, provider.clone()).build();
            builder.with_client_cert_verifier(verifier.map_err(|error| Error::file(ca, error))?)
        }
    };
    let mut config = builder.with_cert_resolver(own_certificate(cert, key, &provider)?);
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    Ok(Some(Arc::new(config)))
}

pub(super) fn server_files(settings: &ServeSettings) -> Vec<PathBuf> {
    [
        &settings.tls_cert,
        &settings.tls_key,
        &settings.tls_client_ca,
    ]
    .into_iter()
    .flatten()
    .cloned()
    .collect()
}

/// For connections to this address, or `None` if they are plain.
pub fn client(address: &Address, settings: &UpstreamSettings) -> Result<Option<Tls>, Error> {
    let config = address
        .is_tls()
        .then(|| client_config(settings))
        .transpose()?;
    Ok(config.map(|config| Tls {
        config,
        server_name: settings.upstream_server_name.clone(),
    }))
}

fn client_config(settings: &UpstreamSettings) -> Result<Arc<ClientConfig>, Error> {
    let provider = Arc::new(aws_lc_rs::default_provider());
    let builder = ClientConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()?;
    let trusted = settings
        .upstream_verify
        .then(|| client_roots(settings))
        .transpose()?;
    let verifier = AgentVerifier::new(trusted, provider.signature_verification_algorithms);
    let builder = builder
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    Ok(Arc::new(
        match (&settings.upstream_cert, &settings.upstream_key) {
            (None, None) => builder.with_no_client_auth(),
            (Some(cert), Some(key)) => {
                builder.with_client_cert_resolver(own_certificate(cert, key, &provider)?)
            }
            _ => {
                let problem = "--upstream-cert and --upstream-key (CONSUL_CLIENT_CERT and CONSUL_CLIENT_KEY) must be set together";
                return Err(Error::Invalid(problem.to_owned()));
            }
        },
    ))
}

pub(super) fn client_files(settings: &UpstreamSettings) -> Vec<PathBuf> {
    let UpstreamSettings {
        upstream_ca_file,
        upstream_ca_path,
        upstream_cert,
        upstream_key,
        ..
    } = settings.clone();
    [
        upstream_ca_file,
        upstream_ca_path,
        upstream_cert,
        upstream_key,
    ]
    .into_iter()
    .flatten()
    .filter(|_| settings.upstream.is_tls())
    .collect()
}

/// The path itself, or for a directory the files in it.
pub(super) fn files_at(path: &Path) -> Vec<PathBuf> {
    let Ok(entries) = fs::read_dir(path) else {
        return vec![path.into()];
    };
    let mut files: Vec<PathBuf> = entries
        .flatten()
        .map(|entry| entry.path())
        .filter(|it| it.is_file())
        .collect();
    files.sort();
    files
}

/// As in Consul's client, the file wins over the directory.
fn client_roots(settings: &UpstreamSettings) -> Result<Vec<CertificateDer<'static>>, Error> {
    if let Some(file) = &settings.upstream_ca_file {
        let found = certificates(file)?;
        return roots(file, &found).map(|_| found);
    }
    let Some(dir) = &settings.upstream_ca_path else {
        return Ok(rustls_native_certs::load_native_certs().certs);
    };
    // Such a directory often holds keys and notes too.
    let found: Vec<_> = files_at(dir)
        .iter()
        .flat_map(|file| certificates(file).unwrap_or_default())
        .collect();
    if found.is_empty() {
        Err(Error::file(
            dir,
            "expected a directory with PEM certificates",
        ))
    } else {
        Ok(found)
    }
}

/// Fails, naming `file`, unless each of its certificates can be a root.
fn roots(file: &Path, found: &[CertificateDer<'static>]) -> Result<RootCertStore, Error> {
    let mut store = RootCertStore::empty();
    for certificate in found {
        store
            .add(certificate.clone())
            .map_err(|error| Error::file(file, error))?;
    }
    Ok(store)
}

/// Only the peer has to make sense of the certificate, and Consul takes the
/// X.509 version 1 that `openssl x509 -req` writes.
fn own_certificate(
    cert: &Path,
    key: &Path,
    provider: &CryptoProvider,
) -> Result<Arc<SingleCertAndKey>, Error> {
    let chain = certificates(cert)?;
    let signer = provider.key_provider.load_private_key(private_key(key)?);
    let pair = CertifiedKey::new(chain, signer.map_err(|error| Error::file(key, error))?);
    match pair.keys_match() {
        Err(rustls::Error::InvalidCertificate(CertificateError::Other(_))) | Ok(()) => {
            Ok(Arc::new(pair.into()))
        }
        Err(error) => Err(Error::file(
            cert,
            format!("it cannot be used with the key in {key:?}: {error}"),
        )),
    }
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, Error> {
    let found: Result<Vec<_>, _> =
        CertificateDer::pem_slice_iter(read_text(path)?.as_bytes()).collect();
    found
        .ok()
        .filter(|it| !it.is_empty())
        .ok_or_else(|| Error::file(path, "expected PEM certificates"))
}

fn private_key(path: &Path) -> Result<PrivateKeyDer<'static>, Error> {
    let key = PrivateKeyDer::from_pem_slice(read_text(path)?.as_bytes());
    key.map_err(|_| Error::file(path, "expected a PEM private key without a passphrase"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_1_certificate_can_be_shown() {
        let made = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
        // The version field, in base 64.
        let (version_3, version_1) = ("gAwIBAgI", "gAwIBAAI");
        let pem = made.cert.pem();
        assert!(pem.contains(version_3), "{pem}");
        let dir = tempfile::tempdir().unwrap();
        let (cert, key) = (dir.path().join("cert"), dir.path().join("key"));
        fs::write(&cert, pem.replacen(version_3, version_1, 1)).unwrap();
        fs::write(&key, made.signing_key.serialize_pem()).unwrap();
        own_certificate(&cert, &key, &aws_lc_rs::default_provider()).unwrap();
    }
}
