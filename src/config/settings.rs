//! Every setting, declared once. `layers` gives each its variable and its key in the file.

use std::env;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use globset::Glob;
use ipnet::IpNet;
use rustls::pki_types::ServerName;
use tracing::Level;

use super::error::Error;
use super::tokens;
use super::values::{self, Listen};
use crate::consul::Token;
use crate::rules::{CatalogFallback, FanOut, Trust};
use crate::telemetry::LogFormat;
use crate::upstream::Address;

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Consul")]
pub struct UpstreamSettings {
    /// The agent: HOST:PORT, http://, https:// or unix://. Never taken from CONSUL_HTTP_ADDR
    #[arg(long, value_name = "ADDRESS", default_value = "http://127.0.0.1:8500")]
    pub upstream: Address,
    /// The HTTP port of other members' agents [default: the upstream's]
    #[arg(long, value_name = "PORT", value_parser = values::port)]
    pub agent_port: Option<u16>,
    /// The agent's limits.http_max_conns_per_client, or 0 for none [default: learned from the agent, else 200]
    #[arg(long, value_name = "COUNT", value_parser = values::count_or_none)]
    pub upstream_max_conns: Option<usize>,
    /// CA certificates to verify agents with (or CONSUL_CACERT) [default: the system's]
    #[arg(long, value_name = "FILE")]
    pub upstream_ca_file: Option<PathBuf>,
    /// A directory of CA certificates (or CONSUL_CAPATH)
    #[arg(long, value_name = "DIR")]
    pub upstream_ca_path: Option<PathBuf>,
    /// A client certificate to show to agents (or CONSUL_CLIENT_CERT)
    #[arg(long, value_name = "FILE")]
    pub upstream_cert: Option<PathBuf>,
    /// Its private key (or CONSUL_CLIENT_KEY)
    #[arg(long, value_name = "FILE")]
    pub upstream_key: Option<PathBuf>,
    /// The name to expect in agents' certificates (or CONSUL_TLS_SERVER_NAME)
    #[arg(long, value_name = "NAME", value_parser = values::server_name)]
    pub upstream_server_name: Option<ServerName<'static>>,
    /// Whether to verify agents' certificates (or CONSUL_HTTP_SSL_VERIFY)
    #[arg(long, default_value = "true")]
    pub upstream_verify: bool,
}

impl UpstreamSettings {
    pub fn agent_port(&self) -> u16 {
        self.agent_port.unwrap_or(self.upstream.port())
    }
}

#[derive(Args, Clone, Debug)]
pub struct ServeSettings {
    /// Where to listen: HOST:PORT or unix:///PATH. Repeatable
    #[arg(
        long,
        value_name = "ADDRESS",
        default_value = "127.0.0.1:8550",
        help_heading = "Listening"
    )]
    pub listen: Vec<Listen>,
    /// Where to serve health, readiness and metrics over plain HTTP, and proxy nothing. Repeatable
    #[arg(long, value_name = "ADDRESS", help_heading = "Listening")]
    pub admin_listen: Vec<Listen>,
    /// A certificate chain, which makes the TCP addresses of --listen HTTPS
    #[arg(long, value_name = "FILE", help_heading = "Listening")]
    pub tls_cert: Option<PathBuf>,
    /// Its private key
    #[arg(long, value_name = "FILE", help_heading = "Listening")]
    pub tls_key: Option<PathBuf>,
    /// Require client certificates from this CA
    #[arg(long, value_name = "FILE", help_heading = "Listening")]
    pub tls_client_ca: Option<PathBuf>,
    /// Let other hosts use the shim's client certificate, with none of their own
    #[arg(long, help_heading = "Listening")]
    pub lend_certificate: bool,
    /// Refuse writes from other networks. Repeatable [default: the agent's allow_write_http_from]
    #[arg(long, value_name = "CIDR", value_parser = values::network, help_heading = "Listening")]
    pub allow_write_from: Vec<IpNet>,
    /// Serve HTTP_PROXY clients, for cluster members only
    #[arg(long, help_heading = "Listening")]
    pub forward_proxy: bool,
    /// Another target that HTTP_PROXY clients may reach. A name also covers its addresses. Repeatable
    #[arg(long, value_name = "HOST:PORT", value_parser = values::host_and_port, help_heading = "Listening")]
    pub forward_allow: Vec<Address>,
    /// Pass plain HTTP/1.1 requests on as the bytes that came, which costs less than decoding them
    #[arg(long, default_value = "true", help_heading = "Listening")]
    pub relay: bool,

    /// Toward an agent on IPv4 loopback, send each caller's reads from loopback addresses of their own
    #[arg(long, default_value = "true", help_heading = "Consul")]
    pub address_per_caller: bool,

    #[command(flatten)]
    pub consul: UpstreamSettings,

    /// Where the ledger and pending removals are kept [default: $STATE_DIRECTORY, else $XDG_STATE_HOME/consul-shim]
    #[arg(long, value_name = "DIR", help_heading = "Repairs")]
    pub state_dir: Option<PathBuf>,
    /// A file with the shim's own token (or set CONSUL_SHIM_FALLBACK_TOKEN)
    #[arg(long, value_name = "FILE", help_heading = "Repairs")]
    pub fallback_token_file: Option<PathBuf>,
    /// When a dead token's deregister is retried with the fallback token
    #[arg(
        long,
        value_name = "RULE",
        default_value = "registrant",
        help_heading = "Repairs"
    )]
    pub fallback_trust: Trust,
    /// Limit that to service names that match. Repeatable
    #[arg(long, value_name = "GLOB", value_parser = values::glob, help_heading = "Repairs")]
    pub fallback_service: Vec<Glob>,
    /// Which linked instances a removal takes along
    #[arg(
        long,
        value_name = "MODE",
        default_value = "both",
        help_heading = "Repairs"
    )]
    pub fan_out: FanOut,
    /// How long an instance must stay away from the agent before its links and its catalog entry are removed
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = values::duration, help_heading = "Repairs")]
    pub orphan_grace: Duration,
    /// How far an ID that the agent does not have is looked for
    #[arg(
        long,
        value_name = "WHERE",
        default_value = "all",
        help_heading = "Repairs"
    )]
    pub catalog_fallback: CatalogFallback,
    /// Keep a healthy destination when its proxy goes, and a healthy instance on another node
    #[arg(long, help_heading = "Repairs")]
    pub spare_healthy: bool,
    /// Deregister an ID that lives on exactly one other node at that node's agent
    #[arg(long, help_heading = "Repairs")]
    pub route_to_owner: bool,
    /// Carry a catalog deregister for a live node on to that node's agent, which would otherwise restore the instance
    #[arg(long, help_heading = "Repairs")]
    pub route_catalog: bool,
    /// Deregister an instance on every agent that has it with the same ID, name, port and explicit address
    #[arg(long, help_heading = "Repairs")]
    pub route_copies: bool,
    /// Keep catalog syncers from deregistering each other's instances
    #[arg(long, help_heading = "Repairs")]
    pub protect_owners: bool,
    /// How long a catalog register protects an instance
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = values::duration, help_heading = "Repairs")]
    pub owner_lease: Duration,
    /// Put back an instance that its agent has lost, or that the shim took along with one that has returned
    #[arg(long, default_value = "true", help_heading = "Repairs")]
    pub restore: bool,
    /// Repair, eject and restore nothing, and log what would have been done
    #[arg(long, help_heading = "Repairs")]
    pub dry_run: bool,

    /// Write this shim's state to Consul's KV store, for status --fleet, history --fleet and report --fleet
    #[arg(long, help_heading = "Repairs")]
    pub publish: bool,

    /// Keep an instance out of traffic while its port is closed, or is another service's
    #[arg(long, default_value = "true", help_heading = "Ejecting and reaping")]
    pub eject: bool,
    /// Deregister an instance that has had no passing check and a closed port for this long [default: never]
    #[arg(long, value_name = "DURATION", value_parser = values::duration, help_heading = "Ejecting and reaping")]
    pub reap_dead_after: Option<Duration>,

    /// Deregister an instance this long after a newer one has taken its name, tags, address and port [default: never]
    #[arg(long, value_name = "DURATION", value_parser = values::duration, help_heading = "Ejecting and reaping")]
    pub reap_replaced_after: Option<Duration>,

    /// Remove a member's instances from the catalog once it has been failed for this long [default: never]
    #[arg(long, value_name = "DURATION", value_parser = values::duration, help_heading = "Ejecting and reaping")]
    pub reap_dead_nodes_after: Option<Duration>,

    /// Reap only the service names that match. Repeatable
    #[arg(long, value_name = "GLOB", value_parser = values::glob, help_heading = "Ejecting and reaping")]
    pub reap_service: Vec<Glob>,

    /// Never eject or reap the service names that match. Repeatable
    #[arg(long, value_name = "GLOB", value_parser = values::glob, help_heading = "Ejecting and reaping")]
    pub reap_except: Vec<Glob>,

    /// For a new connection's TLS handshake, and again for its first request's headers
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = values::duration, help_heading = "Limits")]
    pub header_timeout: Duration,
    /// For each later request's headers. Keep it above Go's 90s
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = values::duration, help_heading = "Limits")]
    pub idle_timeout: Duration,
    /// For a client that stops sending its body, or reading its reply
    #[arg(long, value_name = "DURATION", default_value = "1m", value_parser = values::duration, help_heading = "Limits")]
    pub stall_timeout: Duration,
    /// For the agent's answer to a register, a deregister, or a lookup of the shim's
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = values::duration, help_heading = "Limits")]
    pub write_timeout: Duration,
    /// Client connections [default: as many as file descriptors allow]
    #[arg(long, value_name = "COUNT", value_parser = values::count, help_heading = "Limits")]
    pub max_connections: Option<usize>,
    /// Ledger entries, and likewise links, leases and ports
    #[arg(long, value_name = "COUNT", default_value = "100000", value_parser = values::count, help_heading = "Limits")]
    pub max_ledger: usize,
    /// Pending removals
    #[arg(long, value_name = "COUNT", default_value = "10000", value_parser = values::count, help_heading = "Limits")]
    pub max_pending: usize,
    /// Instances remembered after they have left this node, and likewise other nodes
    #[arg(long, value_name = "COUNT", default_value = "20000", value_parser = values::count, help_heading = "Limits")]
    pub max_recent: usize,
    /// The memory, in MiB, for the definitions from which instances are restored
    #[arg(long, value_name = "MIB", default_value = "256", value_parser = values::count, help_heading = "Limits")]
    pub max_definitions_mib: usize,
    /// The size on disk, in MiB, of the history of instances that have left
    #[arg(long, value_name = "MIB", default_value = "64", value_parser = values::count, help_heading = "Limits")]
    pub max_history_mib: usize,

    /// How log lines are written
    #[arg(
        long,
        value_name = "FORMAT",
        default_value = "text",
        help_heading = "Logs"
    )]
    pub log_format: LogFormat,
    /// error, warn, info or debug
    #[arg(long, value_name = "LEVEL", default_value = "info", value_parser = values::level, help_heading = "Logs")]
    pub log_level: Level,
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

pub fn default_state_dir() -> Option<PathBuf> {
    // systemd separates several directories with colons.
    let systemd = || {
        variable("STATE_DIRECTORY")?
            .split(':')
            .next()
            .map(PathBuf::from)
    };
    let xdg = || {
        variable("XDG_STATE_HOME")
            .map(PathBuf::from)
            .filter(|it| it.is_absolute())
    };
    let home = || Some(PathBuf::from(variable("HOME")?).join(".local/state"));
    systemd().or_else(|| Some(xdg().or_else(home)?.join("consul-shim")))
}

impl ServeSettings {
    pub fn state_dir(&self) -> Result<PathBuf, Error> {
        let dir = self.state_dir.clone().or_else(default_state_dir);
        dir.ok_or_else(|| Error::Invalid("HOME is not set, so --state-dir must be".to_owned()))
    }

    pub fn has_client_certificate(&self) -> bool {
        self.consul.upstream.is_tls() && self.consul.upstream_cert.is_some()
    }

    pub fn fallback_token(&self) -> Result<Option<Token>, Error> {
        tokens::fallback_token(self.fallback_token_file.as_deref())
    }

    pub fn refuse_loop<'a>(
        &self,
        listeners: impl IntoIterator<Item = &'a Listen>,
    ) -> Result<(), Error> {
        let upstream = &self.consul.upstream;
        match listeners
            .into_iter()
            .find(|listener| listener.receives(upstream))
        {
            Some(listener) => Err(Error::Invalid(format!(
                "the upstream {upstream} is the shim itself, which listens on {listener}; set --upstream to the agent's address"
            ))),
            None => Ok(()),
        }
    }

    pub fn validate(&self) -> Result<(), Error> {
        let needs = [
            (
                self.tls_cert.is_some() != self.tls_key.is_some(),
                "--tls-cert and --tls-key must be set together",
            ),
            (
                self.tls_client_ca.is_some() && self.tls_cert.is_none(),
                "--tls-client-ca needs --tls-cert and --tls-key",
            ),
            (
                !self.forward_allow.is_empty() && !self.forward_proxy,
                "--forward-allow needs --forward-proxy",
            ),
        ];
        match needs.into_iter().find(|(broken, _)| *broken) {
            Some((_, problem)) => Err(Error::Invalid(problem.to_owned())),
            None => Ok(()),
        }
    }
}
