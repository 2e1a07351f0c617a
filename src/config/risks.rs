//! Settings that are allowed, and worth a warning.

use std::time::Duration;

use super::layers;
use super::settings::ServeSettings;
use crate::rules::Trust;

/// Many apps take longer to restart.
const SHORT_FOR_REAPING: Duration = Duration::from_secs(30);
const SHORT: Duration = Duration::from_secs(1);

impl ServeSettings {
    /// Settings that widen who can do what, or that are unlikely to be meant, and variables that look misspelled.
    pub fn risks(&self, listens_beyond_loopback: bool) -> Vec<String> {
        let exposes_certificate = listens_beyond_loopback
            && self.has_client_certificate()
            && self.tls_client_ca.is_none();
        let reaps = self
            .reap_dead_after
            .or(self.reap_replaced_after)
            .or(self.reap_dead_nodes_after)
            .is_some();
        let risks = [
            (
                exposes_certificate && self.lend_certificate,
                "the shim listens beyond loopback and holds a client certificate, so with --lend-certificate Consul trusts its callers as it trusts the shim; see --tls-client-ca",
            ),
            (
                exposes_certificate && !self.lend_certificate,
                "the shim listens beyond loopback and holds a client certificate, so other hosts get 403; see --tls-client-ca and --lend-certificate",
            ),
            (
                !reaps && !self.reap_service.is_empty(),
                "--reap-service reaps nothing without --reap-dead-after, --reap-replaced-after or --reap-dead-nodes-after",
            ),
            (
                self.fallback_trust == Trust::Any,
                "with --fallback-trust any, a made-up token can deregister any instance on the agent; see --fallback-service",
            ),
            (
                self.consul.upstream.is_tls() && !self.consul.upstream_verify,
                "the agent's certificate is not verified",
            ),
        ];
        let unknown = layers::unknown_variables()
            .into_iter()
            .map(|name| format!("{name:?} is no setting, and is ignored"));
        let risks = risks
            .into_iter()
            .filter(|(applies, _)| *applies)
            .map(|(_, risk)| risk.to_owned());
        risks.chain(self.short_durations()).chain(unknown).collect()
    }

    /// `5ms` is easily typed for `5m`.
    fn short_durations(&self) -> impl Iterator<Item = String> {
        let durations = [
            ("reap-dead-after", self.reap_dead_after, SHORT_FOR_REAPING),
            (
                "reap-replaced-after",
                self.reap_replaced_after,
                SHORT_FOR_REAPING,
            ),
            (
                "reap-dead-nodes-after",
                self.reap_dead_nodes_after,
                SHORT_FOR_REAPING,
            ),
            ("orphan-grace", Some(self.orphan_grace), SHORT),
            ("owner-lease", Some(self.owner_lease), SHORT),
            ("header-timeout", Some(self.header_timeout), SHORT),
            ("idle-timeout", Some(self.idle_timeout), SHORT),
            ("stall-timeout", Some(self.stall_timeout), SHORT),
            ("write-timeout", Some(self.write_timeout), SHORT),
        ];
        durations.into_iter().filter_map(|(name, duration, least)| {
            let duration = duration.filter(|duration| *duration < least)?;
            Some(format!("--{name} is only {duration:?}, and under {least:?} it can hit what is merely slow; minutes are written as 5m"))
        })
    }
}
