//! `doctor`: checks a set-up, and changes nothing.

use std::io::ErrorKind;
use std::net::TcpListener;
use std::path::Path;
use std::process::ExitCode;

use clap::Args;
use jiff::{SignedDuration, Timestamp};
use rustix::fs::Access;
use serde::Serialize;
use serde_json::json;
use tokio::sync::watch;

use super::{Finished, connect, output};
use crate::cluster::Cluster;
use crate::config::{self, Listen, Reloader, ServeSettings, tls};
use crate::consul::{self, CallOptions, Client, Grants, Identity, Token};
use crate::model::Id;
use crate::store::{OpenError, Store};
use crate::upstream;

const EXPIRES_SOON: SignedDuration = SignedDuration::from_hours(7 * 24);
const POLICY: &str = "give it the rules in fallback-policy.hcl";

#[derive(Args)]
pub(super) struct Doctor {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    settings: ServeSettings,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    Warn,
    Fail,
}

#[derive(Serialize)]
struct Finding {
    check: &'static str,
    status: Status,
    detail: String,
    fix: Option<String>,
}

#[derive(Default)]
struct Findings(Vec<Finding>);

impl Findings {
    fn ok(&mut self, check: &'static str, detail: impl ToString) {
        self.0.push(Finding { check, status: Status::Ok, detail: detail.to_string(), fix: None });
    }

    fn flag(&mut self, status: Status, check: &'static str, detail: impl ToString, fix: &str) {
        self.0.push(Finding { check, status, detail: detail.to_string(), fix: Some(fix.to_owned()) });
    }
}

impl Doctor {
    pub(super) async fn run(self) -> Finished {
        let (settings, mut found) = (&self.settings, Findings::default());
        check_settings(settings, &mut found);
        settings.listen.iter().for_each(|address| check_listener(address, &mut found));
        check_consul(settings, &mut found).await;
        check_state_dir(settings, &mut found);
        let passed = found.0.iter().all(|it| it.status != Status::Fail);
        if self.json {
            output::print_json(&json!({ "ok": passed, "checks": found.0 }))?;
        } else {
            let rows = found.0.iter().flat_map(|it| {
                let fix = it.fix.iter().map(|fix| [String::new(), String::new(), format!("fix: {fix}")]);
                [[output::word(&it.status), it.check.to_owned(), it.detail.clone()]].into_iter().chain(fix)
            });
            output::print(&output::table(["STATUS", "CHECK", "DETAIL"], rows))?;
        }
        Ok(if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}

fn check_settings(settings: &ServeSettings, found: &mut Findings) {
    match settings.validate().and_then(|()| settings.refuse_loop(&settings.listen)) {
        Ok(()) => found.ok("settings", "consistent"),
        Err(error) => found.flag(Status::Fail, "settings", error, "change that setting"),
    }
    for risk in settings.risks(settings.listen.iter().any(Listen::is_beyond_loopback)) {
        found.flag(Status::Warn, "settings", risk, "make sure that this is meant");
    }
    if let (Some(cert), Some(key)) = (&settings.tls_cert, &settings.tls_key) {
        match tls::server(cert, key, settings.tls_client_ca.as_deref()) {
            Ok(_) => found.ok("listener-tls", "the certificate and its key load"),
            Err(error) => {
                found.flag(Status::Fail, "listener-tls", error, "correct --tls-cert, --tls-key or --tls-client-ca")
            }
        }
    }
}

fn check_listener(address: &Listen, found: &mut Findings) {
    let usable = match address {
        Listen::Tcp(address) => TcpListener::bind(address).map(drop),
        // Binding would replace the file.
        Listen::Unix(path) => {
            let dir = path.parent().filter(|it| *it != Path::new("")).unwrap_or(Path::new("."));
            rustix::fs::access(dir, Access::WRITE_OK).map_err(Into::into)
        }
    };
    match usable {
        Ok(()) => found.ok("listen", format!("{address} can be listened on")),
        Err(error) if error.kind() == ErrorKind::AddrInUse => found.flag(
            Status::Warn,
            "listen",
            format!("{address} is in use"),
            "change --listen, unless that is the shim or its systemd socket",
        ),
        Err(error) => found.flag(Status::Fail, "listen", format!("{address}: {error}"), "change --listen"),
    }
}

async fn check_consul(settings: &ServeSettings, found: &mut Findings) {
    const TLS_FIX: &str = "check that this is the agent's HTTPS port, and CONSUL_CACERT, CONSUL_TLS_SERVER_NAME, CONSUL_CLIENT_CERT and CONSUL_CLIENT_KEY against the agent's TLS settings";
    let address = &settings.consul.upstream;
    let pools = match connect::pools(&settings.consul, &mut Reloader::default()) {
        Ok(pools) => pools,
        Err(error) => return found.flag(Status::Fail, "tls", error, TLS_FIX),
    };
    let (fallback, operator) = (settings.fallback_token(), config::operator_token().ok().flatten());
    let token = watch::channel(fallback.as_ref().ok().cloned().flatten()).1;
    let cluster = connect::cluster(&pools, CallOptions::within(connect::COMMAND_TIMEOUT), token, None);
    let agent = cluster.agent.clone();
    let identity = match cluster.identify(operator.as_ref(), connect::COMMAND_TIMEOUT * 2).await {
        Ok(identity) => Some(Identity::clone(&identity)),
        Err(error) if error.is_denial() => None,
        // Under TLS 1.3, an agent refuses a client certificate only after the handshake.
        Err(error @ consul::Error::Transport(upstream::Error::Tls { .. } | upstream::Error::Broken { .. }))
            if address.is_tls() =>
        {
            return found.flag(Status::Fail, "tls", error, TLS_FIX);
        }
        Err(error) => {
            return found.flag(Status::Fail, "agent", error, "start the agent, or correct --upstream and its scheme");
        }
    };
    found.ok("tls", if address.is_tls() { "the agent accepts the connection" } else { "not used for the agent" });
    match (&identity, cluster.several_agents()) {
        (_, Some(several)) => found.flag(
            Status::Fail,
            "agent",
            several,
            "run one shim beside each agent, and put the balancer in front of the shims",
        ),
        (Some(identity), None) => {
            check_agent(settings, &agent, identity, found).await;
            if settings.forward_proxy || settings.route_to_owner || settings.route_catalog || settings.route_copies {
                check_member(&cluster, identity, operator.as_ref(), found).await;
            }
        }
        (None, None) => found.flag(
            Status::Warn,
            "agent",
            format!("{address} answers, and no token here may read its name, version or limits, or tell if it is a load balancer"),
            "set a fallback token, or CONSUL_HTTP_TOKEN, with agent:read",
        ),
    }
    let acls = identity.as_ref().is_none_or(|it| it.acls);
    found.ok("acls", if acls { "on" } else { "off, so no fallback token is needed" });
    match fallback {
        Err(error) => found.flag(
            if acls { Status::Fail } else { Status::Warn },
            "fallback-token",
            error,
            "put the token, alone, in that file",
        ),
        Ok(_) if !acls => {}
        Ok(None) => found.flag(
            if settings.forward_proxy { Status::Fail } else { Status::Warn },
            "fallback-token",
            "none is set: no rescue, no queued removals and no forward-proxy mode, and lookups may see less",
            &format!("create a token, {POLICY}, and set --fallback-token-file"),
        ),
        Ok(Some(token)) => check_token(&agent, token, identity.as_ref(), found).await,
    }
}

async fn check_agent(settings: &ServeSettings, agent: &Client, identity: &Identity, found: &mut Findings) {
    let Identity { node, datacenter, version, .. } = identity;
    found.ok("agent", format!("{} is node {node} in {datacenter}", settings.consul.upstream));
    let release = identity.release();
    if release < (1, 7) {
        return found.flag(
            Status::Fail,
            "version",
            format!("Consul {version} is not supported"),
            "upgrade to 1.7 or later",
        );
    }
    found.ok("version", format!("Consul {version}"));
    let since =
        |minor: u32, newer: &'static str, older: &'static str| if release >= (1, minor) { newer } else { older };
    let reader = agent.with_any_token(settings.fallback_token().ok().flatten());
    if identity.acls && identity.reports_anything_hidden() {
        let detail =
            "Consul says only that ACLs hide something on the agent, so to a narrow token no proxy is ever the last";
        match reader.grants(node.as_str()).await.is_ok_and(Grants::sees_all) {
            true => found.ok("fan-out", format!("{detail}; the shim's own lookups see everything")),
            false => found.flag(Status::Warn, "fan-out", detail, &format!("set a fallback token, and {POLICY}")),
        }
    } else {
        found.ok(
            "fan-out",
            since(
                11,
                "Consul says when ACLs hide a proxy, and the shim then keeps the destination",
                "ACLs hide instances silently, so lookups must be able to read every service",
            ),
        );
    }
    found.ok(
        "catalog-fallback",
        since(
            11,
            "an unknown ID gets 404, which becomes 200 when it is removed from the catalog",
            "an unknown ID gets 200 or 500, so the shim looks before it forwards",
        ),
    );
    found.ok(
        "token-rescue",
        since(
            15,
            "the agent clears rows with its own token, and the shim clears any that it leaves",
            "the agent leaves the row if the registering token is dead, and the shim clears it",
        ),
    );

    if let Some(probe) = Id::new("consul-shim-doctor") {
        match reader.nodes_with(&probe).await {
            Ok(_) => found.ok("catalog", "it has a leader, and can be searched by ID"),
            Err(error) if error.is_denial() => {}
            Err(error) => found.flag(
                Status::Fail,
                "catalog",
                error,
                "restore the servers' leader, or unblock /v1/internal/ui/nodes",
            ),
        }
    }

    const LIMIT: &str = "connection-limit";
    match (identity.connection_limit, settings.consul.upstream_max_conns) {
        (Some(limit @ 1..), Some(stated)) if stated == 0 || stated > limit => {
            found.flag(
                Status::Fail,
                LIMIT,
                format!("the agent allows {limit} connections, fewer than --upstream-max-conns"),
                "lower or remove that setting",
            );
        }
        (Some(0), _) => found.ok(LIMIT, "the agent has none"),
        _ if settings.address_per_caller && settings.consul.upstream.is_on_ipv4_loopback() => {
            found.ok(LIMIT, "each caller's blocking queries have the agent's limit to themselves")
        }
        (Some(limit), _) if limit > connect::DEFAULT_CONNECTION_LIMIT => {
            found.ok(LIMIT, format!("all callers share {limit} connections"))
        }
        (limit, _) => found.flag(
            Status::Warn,
            LIMIT,
            format!(
                "all callers share {} connections, and each blocking query holds one",
                limit.unwrap_or(connect::DEFAULT_CONNECTION_LIMIT)
            ),
            "raise limits.http_max_conns_per_client on the agent if callers keep many open",
        ),
    }
}

/// Routing and forwarding dial other agents by their gossip addresses, which their certificates rarely name.
async fn check_member(cluster: &Cluster, own: &Identity, operator: Option<&Token>, found: &mut Findings) {
    const CHECK: &str = "members";
    let tokens = || cluster.fallback_token().into_iter().chain(operator.cloned());
    let members = cluster.agent.with_any_token(tokens()).members().await.unwrap_or_default();
    let Some(member) = members.iter().find(|it| it.is_alive() && it.name != own.node) else {
        let fix = "run this again when one has joined, with a token that has node:read";
        return found.flag(Status::Warn, CHECK, "no other live member is visible, so none was tried", fix);
    };
    let (agent, name) = (cluster.agent_at(member.addr).with_any_token(tokens()), &member.name);
    let (problem, fix) = match agent.identity().await {
        Ok(identity) if identity.node == *name => {
            return found.ok(CHECK, format!("the agent of {name} answers at {}", agent.address()));
        }
        Err(error) if error.is_denial() => (error.to_string(), POLICY.to_owned()),
        Ok(other) => (format!("{} is the agent of {}", agent.address(), other.node), "correct --agent-port".to_owned()),
        Err(error @ consul::Error::Transport(upstream::Error::Tls { .. })) => (
            error.to_string(),
            "set --upstream-server-name to a name that every agent's certificate has, such as localhost".to_owned(),
        ),
        Err(error) => (
            error.to_string(),
            "make the agents listen beyond loopback (client_addr), on the port that --agent-port gives".to_owned(),
        ),
    };
    found.flag(Status::Fail, CHECK, format!("the agent of {name} cannot be used: {problem}"), &fix);
}

async fn check_token(agent: &Client, token: Token, identity: Option<&Identity>, found: &mut Findings) {
    const CHECK: &str = "fallback-token";
    let client = agent.with_token(Some(token));
    let grants = client.grants(identity.map_or("", |it| it.node.as_str())).await;
    match grants.as_ref().ok().filter(|_| identity.is_some_and(|it| it.enterprise)) {
        Some(grants) if grants.every_namespace => found.ok("namespaces", "the fallback token covers all of them"),
        Some(_) => found.flag(
            Status::Warn,
            "namespaces",
            "the fallback token does not cover all of them, so repairs may do less outside the default one",
            "give it the rules in fallback-policy-enterprise.hcl",
        ),
        None => {}
    }
    match grants.map(|it| it.lacking()) {
        Ok(lacking) if lacking.is_empty() => found.ok(CHECK, "it may read agents and nodes, and write services"),
        Ok(lacking) => found.flag(Status::Fail, CHECK, format!("it lacks {}", lacking.join(", ")), POLICY),
        Err(error) => return found.flag(Status::Fail, CHECK, error, &format!("create a new token, and {POLICY}")),
    }
    match client.token_expiry().await {
        Ok(None) => found.ok("token-expiry", "it does not expire"),
        Ok(Some(at)) if at.duration_since(Timestamp::now()) > EXPIRES_SOON => {
            found.ok("token-expiry", format!("it expires at {at:.0}"))
        }
        Ok(Some(at)) => found.flag(
            Status::Warn,
            "token-expiry",
            format!("it expires at {at:.0}"),
            "replace the file before then; the shim reloads it",
        ),
        Err(error) => found.flag(Status::Warn, "token-expiry", error, "run this again when Consul has a leader"),
    }
}

fn check_state_dir(settings: &ServeSettings, found: &mut Findings) {
    const CHECK: &str = "state-dir";
    let dir = match settings.state_dir() {
        Ok(dir) => dir,
        Err(error) => return found.flag(Status::Fail, CHECK, error, "set --state-dir"),
    };
    let nearest = dir.ancestors().find(|it| it.exists()).unwrap_or(Path::new("."));
    let is_writable = nearest.is_dir() && rustix::fs::access(nearest, Access::WRITE_OK | Access::EXEC_OK).is_ok();
    match Store::inspect(&dir) {
        Err(OpenError::Locked(_)) => found.flag(
            Status::Warn,
            CHECK,
            format!("a running shim is using {dir:?}"),
            "nothing, unless a second shim is meant to use it",
        ),
        Err(error) => found.flag(Status::Fail, CHECK, error, "do that, and run this again"),
        Ok(_) if !is_writable => found.flag(
            Status::Fail,
            CHECK,
            format!("this user cannot write in {nearest:?}"),
            "run as the shim's user, or choose another --state-dir",
        ),
        Ok(None) => found.ok(CHECK, format!("{dir:?} will be set up at the first start")),
        Ok(Some(store)) => {
            let tables = store.tables();
            let (entries, pending) = (tables.ledger.len(), tables.pending.len());
            found.ok(CHECK, format!("{dir:?} has {entries} ledger entries and {pending} pending removals"))
        }
    }
}
