//! Turns certificate files into rustls configurations.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, aws_lc_rs, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, ServerConfig, SignatureScheme};

use super::text::read_text;
use super::{Error, UpstreamSettings};

/// For the listeners. Offers HTTP/2, as Consul does.
pub fn server(cert: &Path, key: &Path, client_ca: Option<&Path>) -> Result<Arc<ServerConfig>, Error> {
    let provider = Arc::new(aws_lc_rs::default_provider());
    let builder = ServerConfig::builder_with_provider(provider.clone()).with_safe_default_protocol_versions()?;
    let builder = match client_ca {
        None => builder.with_no_client_auth(),
        Some(ca) => {
            let verifier = WebPkiClientVerifier::builder_with_provider(Arc::new(roots(ca)?), provider).build();
            builder.with_client_cert_verifier(verifier.map_err(|error| Error::file(ca, error))?)
        }
    };
    let config = builder.with_single_cert(certificates(cert)?, private_key(key)?);
    let mut config = config.map_err(|error| mismatch(cert, key, &error))?;
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    Ok(Arc::new(config))
}

/// For connections to agents.
pub fn client(settings: &UpstreamSettings) -> Result<Arc<ClientConfig>, Error> {
    let provider = Arc::new(aws_lc_rs::default_provider());
    let builder = ClientConfig::builder_with_provider(provider.clone()).with_safe_default_protocol_versions()?;
    let builder = if settings.upstream_verify {
        builder.with_root_certificates(client_roots(settings)?)
    } else {
        let algorithms = provider.signature_verification_algorithms;
        builder.dangerous().with_custom_certificate_verifier(Arc::new(AnyCertificate(algorithms)))
    };
    Ok(Arc::new(match (&settings.upstream_cert, &settings.upstream_key) {
        (None, None) => builder.with_no_client_auth(),
        (Some(cert), Some(key)) => {
            let config = builder.with_client_auth_cert(certificates(cert)?, private_key(key)?);
            config.map_err(|error| mismatch(cert, key, &error))?
        }
        _ => {
            let problem =
                "--upstream-cert and --upstream-key (CONSUL_CLIENT_CERT and CONSUL_CLIENT_KEY) must be set together";
            return Err(Error::Invalid(problem.to_owned()));
        }
    }))
}

pub fn client_files(settings: &UpstreamSettings) -> Vec<PathBuf> {
    let UpstreamSettings { upstream_ca_file, upstream_ca_path, upstream_cert, upstream_key, .. } = settings.clone();
    [upstream_ca_file, upstream_ca_path, upstream_cert, upstream_key].into_iter().flatten().collect()
}

/// The path itself, or for a directory the files in it.
pub(super) fn files_at(path: &Path) -> Vec<PathBuf> {
    let Ok(entries) = fs::read_dir(path) else { return vec![path.into()] };
    let mut files: Vec<PathBuf> = entries.flatten().map(|entry| entry.path()).filter(|it| it.is_file()).collect();
    files.sort();
    files
}

/// As in Consul's client, the file wins over the directory.
fn client_roots(settings: &UpstreamSettings) -> Result<RootCertStore, Error> {
    if let Some(file) = &settings.upstream_ca_file {
        return roots(file);
    }
    let mut store = RootCertStore::empty();
    let Some(dir) = &settings.upstream_ca_path else {
        store.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        return Ok(store);
    };
    // Such a directory often holds keys and notes too.
    store.add_parsable_certificates(files_at(dir).iter().flat_map(|file| certificates(file).unwrap_or_default()));
    if store.is_empty() { Err(Error::file(dir, "expected a directory with PEM certificates")) } else { Ok(store) }
}

fn roots(file: &Path) -> Result<RootCertStore, Error> {
    let mut store = RootCertStore::empty();
    for certificate in certificates(file)? {
        store.add(certificate).map_err(|error| Error::file(file, error))?;
    }
    Ok(store)
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, Error> {
    let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(read_text(path)?.as_bytes()).collect();
    found.ok().filter(|it| !it.is_empty()).ok_or_else(|| Error::file(path, "expected PEM certificates"))
}

fn private_key(path: &Path) -> Result<PrivateKeyDer<'static>, Error> {
    let key = PrivateKeyDer::from_pem_slice(read_text(path)?.as_bytes());
    key.map_err(|_| Error::file(path, "expected a PEM private key without a passphrase"))
}

fn mismatch(cert: &Path, key: &Path, error: &rustls::Error) -> Error {
    Error::file(cert, format!("it cannot be used with the key in {key:?}: {error}"))
}

/// What `CONSUL_HTTP_SSL_VERIFY=false` asks for.
#[derive(Debug)]
struct AnyCertificate(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, cert, signed, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, cert, signed, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
