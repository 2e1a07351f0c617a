//! Settings that are allowed, and worth a warning.

use super::layers;
use super::settings::ServeSettings;
use crate::rules::Trust;

impl ServeSettings {
    /// Settings that are allowed and widen who can do what, and variables that look misspelled.
    pub fn risks(&self, listens_beyond_loopback: bool) -> Vec<String> {
        let lends_certificate = listens_beyond_loopback && self.consul.upstream_cert.is_some();
        let risks = [
            (
                lends_certificate,
                "the shim listens beyond loopback and holds a client certificate, so Consul trusts its callers as it trusts the shim; see --tls-client-ca",
            ),
            (
                self.fallback_trust == Trust::Any,
                "with --fallback-trust any, a made-up token can deregister any instance on the agent; see --fallback-service",
            ),
            (self.consul.upstream.is_tls() && !self.consul.upstream_verify, "the agent's certificate is not verified"),
        ];
        let unknown =
            layers::unknown_variables().into_iter().map(|name| format!("{name:?} is no setting, and is ignored"));
        risks.into_iter().filter(|(applies, _)| *applies).map(|(_, risk)| risk.to_owned()).chain(unknown).collect()
    }
}
