//! Certificates made for one test.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore};
use tempfile::TempDir;

pub struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    dir: TempDir,
}

impl Authority {
    pub fn new() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params
            .distinguished_name
            .push(DnType::CommonName, format!("Test CA {}", fastrand::u32(..)));
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        let authority = Self {
            issuer,
            dir: TempDir::new().unwrap(),
        };
        fs::write(authority.file(), authority.issuer.pem()).unwrap();
        authority
    }

    pub fn file(&self) -> PathBuf {
        self.dir.path().join("ca.pem")
    }

    /// A new certificate for `localhost`, and its key.
    pub fn issue(&self) -> (PathBuf, PathBuf) {
        self.issue_for("localhost", &KeyPair::generate().unwrap())
    }

    pub fn issue_for(&self, name: &str, key: &KeyPair) -> (PathBuf, PathBuf) {
        let certificate = CertificateParams::new([name.into()])
            .unwrap()
            .signed_by(key, &self.issuer)
            .unwrap();
        let stem = self.dir.path().join(fastrand::u64(..).to_string());
        let files = (stem.with_extension("pem"), stem.with_extension("key"));
        fs::write(&files.0, certificate.pem()).unwrap();
        fs::write(&files.1, key.serialize_pem()).unwrap();
        files
    }

    /// A client that trusts this authority, and shows a certificate from `identity`.
    pub fn client(&self, identity: Option<&Self>) -> ClientConfig {
        let mut roots = RootCertStore::empty();
        roots.add(self.issuer.der().clone()).unwrap();
        let builder = ClientConfig::builder_with_provider(Arc::new(
            rustls::crypto::aws_lc_rs::default_provider(),
        ));
        let builder = builder
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots);
        let Some((certificate, key)) = identity.map(Self::issue) else {
            return builder.with_no_client_auth();
        };
        let chain = vec![CertificateDer::from_pem_file(certificate).unwrap()];
        builder
            .with_client_auth_cert(chain, PrivateKeyDer::from_pem_file(key).unwrap())
            .unwrap()
    }
}
