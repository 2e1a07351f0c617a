//! The checks of Consul: the agent, a member, and the fallback token.

use jiff::{SignedDuration, Timestamp};
use tokio::sync::watch;

use super::fleet::check_fleet;
use super::sync::check_sync;
use super::{Diagnoses, Grade};
use crate::cli::connect;
use crate::cluster::Cluster;
use crate::config::{self, Listen, ServeSettings};
use crate::consul::{self, CallOptions, Client, Grants, Identity, Token};
use crate::model::Id;
use crate::rules::CatalogFallback;
use crate::upstream;

const EXPIRES_SOON: SignedDuration = SignedDuration::from_hours(7 * 24);
const POLICY: &str = "give it the rules in fallback-policy.hcl";

pub(super) async fn check_consul(settings: &ServeSettings, found: &mut Diagnoses) {
    const TLS_FIX: &str = "check that this is the agent's HTTPS port, and CONSUL_CACERT, CONSUL_TLS_SERVER_NAME, CONSUL_CLIENT_CERT and CONSUL_CLIENT_KEY against the agent's TLS settings";
    let address = &settings.consul.upstream;
    let pools = match connect::pools(&settings.consul) {
        Ok(pools) => pools,
        Err(error) => return found.flag(Grade::Fail, "tls", error, TLS_FIX),
    };
    let fallback = settings.fallback_token();
    let operator = config::operator_token().ok().flatten();
    let token = watch::channel(fallback.as_ref().ok().cloned().flatten()).1;
    let cluster = connect::cluster(
        &pools,
        CallOptions::within(connect::COMMAND_TIMEOUT),
        token,
        None,
    );
    let agent = cluster.agent.clone();
    let identity = match cluster
        .identify(operator.as_ref(), connect::COMMAND_TIMEOUT * 2)
        .await
    {
        Ok(identity) => Some(Identity::clone(&identity)),
        Err(error) if error.is_withheld() => None,
        // Under TLS 1.3, an agent refuses a client certificate only after the handshake.
        Err(
            error @ consul::Error::Transport(
                upstream::Error::Tls { .. } | upstream::Error::Broken { .. },
            ),
        ) if address.is_tls() => {
            return found.flag(Grade::Fail, "tls", error, TLS_FIX);
        }
        Err(error) => {
            return found.flag(
                Grade::Fail,
                "agent",
                error,
                "start the agent, or correct --upstream and its scheme",
            );
        }
    };
    found.ok(
        "tls",
        if address.is_tls() {
            "the agent accepts the connection"
        } else {
            "off, as the upstream is plain HTTP"
        },
    );
    match (&identity, cluster.several_agents()) {
        (_, Some(several)) => found.flag(
            Grade::Fail,
            "agent",
            several,
            "run one shim beside each agent, and put the balancer in front of the shims",
        ),
        (Some(identity), None) => {
            check_agent(settings, &agent, identity, found).await;
let tokens = cluster.fallback_token().into_iter().chain(operator.clone());
check_sync(&agent.with_any_token(tokens), identity, found).await;
            if settings.forward_proxy || settings.route_to_owner || settings.route_catalog || settings.route_copies {
                check_member(&cluster, identity, operator.as_ref(), found).await;
            }
        }
        (None, None) if !agent.blocked_endpoints().is_empty() => found.flag(
            Grade::Warn,
            "agent",
            format!("{address} answers, and does not give its node's name, so its catalog entries are not repaired"),
            "unblock /v1/agent/self, or give the agent a check, which has that name",
        ),
        (None, None) => found.flag(
            Grade::Warn,
            "agent",
            format!("{address} answers, and no token here may read its name, version or limits, or tell if it is a load balancer"),
            "set a fallback token, or CONSUL_HTTP_TOKEN, with agent:read",
        ),
    }
    check_write_list(settings, &agent, identity.as_ref(), found).await;
    let acls = match &identity {
        Some(identity) => identity.acls,
        None => !agent.acls_are_off().await.is_ok_and(|are_off| are_off),
    };
    found.ok(
        "acls",
        if acls {
            "on"
        } else {
            "off, so no fallback token is needed"
        },
    );
    match fallback {
        Err(error) => found.flag(
            if acls { Grade::Fail } else { Grade::Warn },
            "fallback-token",
            error,
            "put the token, alone, in that file",
        ),
        Ok(_) if !acls => {}
        Ok(None) => found.flag(
            if settings.forward_proxy { Grade::Fail } else { Grade::Warn },
            "fallback-token",
            "none is set: no rescue, no queued removals and no forward-proxy mode, and lookups may see less",
            &format!("create a token, {POLICY}, and set --fallback-token-file"),
        ),
        Ok(Some(token)) => check_token(&agent, token, identity.as_ref(), found).await,
    }
    check_fleet(
        settings,
        &agent.with_token(cluster.fallback_token()),
        identity.as_ref(),
        found,
    )
    .await;
    for endpoint in agent.blocked_endpoints() {
        let detail = format!(
            "the agent's block_endpoints covers {endpoint}, so the shim does what it can without it"
        );
        found.flag(
            Grade::Warn,
            "blocked-endpoint",
            detail,
            "unblock it, for every repair to work",
        );
    }
}

/// The shim reads the agent's list with its own token, so the operator's does not count here.
async fn check_write_list(
    settings: &ServeSettings,
    agent: &Client,
    identity: Option<&Identity>,
    found: &mut Diagnoses,
) {
    const CHECK: &str = "allow-write-from";
    if !settings.allow_write_from.is_empty() {
        return found.ok(
            CHECK,
            "--allow-write-from applies in place of the agent's allow_write_http_from",
        );
    }
    let as_the_shim = agent.with_any_token(settings.fallback_token().ok().flatten());
    let shim_may_read = identity.is_some() && as_the_shim.identity().await.is_ok();
    match identity.filter(|_| shim_may_read).and_then(|it| it.allows_writes_from.as_deref()) {
        Some([]) => found.ok(CHECK, "the agent takes writes from anywhere"),
        Some(networks) => {
            let networks: Vec<String> = networks.iter().map(ToString::to_string).collect();
            found.ok(CHECK, format!("the agent's list applies to other hosts: {}", networks.join(", ")));
        }
        None if settings.listen.iter().any(Listen::is_beyond_loopback) => found.flag(
            Grade::Fail,
            CHECK,
            "the shim listens beyond loopback, and cannot read the agent's allow_write_http_from, so any host may write",
            "set --allow-write-from, or let the fallback token read /v1/agent/self",
        ),
        None => {}
    }
}

async fn check_agent(
    settings: &ServeSettings,
    agent: &Client,
    identity: &Identity,
    found: &mut Diagnoses,
) {
    let Identity {
        node,
        datacenter,
        version,
        ..
    } = identity;
    found.ok(
        "agent",
        format!(
            "{} is node {node} in {datacenter}",
            settings.consul.upstream
        ),
    );
    let release = identity.release();
    if release < (1, 7) {
        return found.flag(
            Grade::Fail,
            "version",
            format!("Consul {version} is not supported"),
            "upgrade to 1.7 or later",
        );
    }
    found.ok("version", format!("Consul {version}"));
    let since = |minor: u32, newer: &'static str, older: &'static str| {
        if release >= (1, minor) { newer } else { older }
    };
    let reader = agent.with_any_token(settings.fallback_token().ok().flatten());
    if identity.acls && identity.reports_anything_hidden() {
        let detail = "Consul says only that ACLs hide something on the agent, so to a narrow token no proxy is ever the last";
        match reader
            .grants(node.as_str())
            .await
            .is_ok_and(Grants::sees_all)
        {
            true => found.ok(
                "fan-out",
                "the fallback token shows every proxy, which from 1.20.2 a narrow token cannot",
            ),
            false => found.flag(
                Grade::Warn,
                "fan-out",
                detail,
                &format!("set a fallback token, and {POLICY}"),
            ),
        }
    } else {
        found.ok(
            "fan-out",
            since(
                11,
                "a service and its proxies are removed together",
                "a service and its proxies are removed together, as far as the token shows them",
            ),
        );
    }
    let reach = match settings.catalog_fallback {
        CatalogFallback::All => "an ID that the agent lacks is looked for in the whole catalog",
        CatalogFallback::OwnNode => "an ID that the agent lacks is looked for on its own node",
        CatalogFallback::Off => "turned off by --catalog-fallback",
    };
    found.ok("catalog-fallback", reach);
    found.ok(
        "token-rescue",
        since(
            15,
            "the shim clears any catalog entry that the agent leaves",
            "the shim clears the catalog entries that this version leaves after a token is deleted",
        ),
    );

    if let Some(probe) = Id::new("consul-shim-doctor") {
        match reader.nodes_with(&probe).await {
            Ok(_) => found.ok("catalog", "it has a leader, and can be searched by ID"),
            Err(error) if error.is_denial() => {}
            Err(error) if error.is_transient() => {
                found.flag(Grade::Fail, "catalog", error, "restore the servers' leader")
            }
            Err(error) => found.flag(
                Grade::Warn,
                "catalog",
                error,
                "unblock it, for IDs to be found on other nodes",
            ),
        }
    }

    const LIMIT: &str = "connection-limit";
    match (
        identity.connection_limit,
        settings.consul.upstream_max_conns,
    ) {
        (Some(limit @ 1..), Some(stated)) if stated == 0 || stated > limit => {
            found.flag(
                Grade::Fail,
                LIMIT,
                format!("the agent allows {limit} connections, fewer than --upstream-max-conns"),
                "lower or remove that setting",
            );
        }
        (Some(0), _) => found.ok(LIMIT, "the agent sets no limit"),
        _ if settings.address_per_caller && settings.consul.upstream.is_on_ipv4_loopback() => found
            .ok(
                LIMIT,
                "each caller's reads have the agent's limit to themselves",
            ),
        (Some(limit), _) if limit > connect::DEFAULT_CONNECTION_LIMIT => {
            found.ok(LIMIT, format!("all callers share {limit} connections"))
        }
        (limit, _) => found.flag(
            Grade::Warn,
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
async fn check_member(
    cluster: &Cluster,
    own: &Identity,
    operator: Option<&Token>,
    found: &mut Diagnoses,
) {
    const CHECK: &str = "members";
    let tokens = || {
        cluster
            .fallback_token()
            .into_iter()
            .chain(operator.cloned())
    };
    let members = cluster
        .agent
        .with_any_token(tokens())
        .members()
        .await
        .unwrap_or_default();
    let Some(member) = members
        .iter()
        .find(|it| it.is_alive() && it.name != own.node)
    else {
        let fix = "run this again when one has joined, with a token that has node:read";
        return found.flag(
            Grade::Warn,
            CHECK,
            "no other live member is visible, so none was tried",
            fix,
        );
    };
    let agent = cluster.agent_at(member.addr).with_any_token(tokens());
    let name = &member.name;
    let (problem, fix) = match agent.identity().await {
        Ok(identity) if identity.node == *name => {
            return found.ok(CHECK, format!("the agent of {name} answers at {}", agent.address()));
        }
        Err(error) if error.is_denial() => (error.to_string(), "mend the fallback token first".to_owned()),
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
    found.flag(
        Grade::Fail,
        CHECK,
        format!("the agent of {name} cannot be used: {problem}"),
        &fix,
    );
}

async fn check_token(
    agent: &Client,
    token: Token,
    identity: Option<&Identity>,
    found: &mut Diagnoses,
) {
    const CHECK: &str = "fallback-token";
    let client = agent.with_token(Some(token));
    // An agent goes on trusting a deleted token for a while, and this asks the leader.
    let expiry = client.token_expiry().await;
    let grants = match &expiry {
        Err(error) if error.is_denial() => Err(error.clone()),
        _ => {
            client
                .grants(identity.map_or("", |it| it.node.as_str()))
                .await
        }
    };
    match grants.as_ref().ok().filter(|_| identity.is_some_and(|it| it.enterprise)) {
        Some(grants) if grants.every_namespace => found.ok("namespaces", "the fallback token covers all of them"),
        Some(_) => found.flag(
            Grade::Warn,
            "namespaces",
            "the fallback token does not cover all of them, so repairs may do less outside the default one",
            "give it the rules in fallback-policy-enterprise.hcl",
        ),
        None => {}
    }
    let is_estimated = grants.as_ref().is_ok_and(|it| it.is_estimated);
    match grants.map(|it| it.lacking()) {
        Ok(lacking) if lacking.is_empty() && is_estimated => found.ok(
            CHECK,
            "it may read services and nodes; the agent will not say whether it may write",
        ),
        Err(error @ consul::Error::Blocked(_)) => {
            found.flag(Grade::Warn, CHECK, error, "unblock it")
        }
        Ok(lacking) if lacking.is_empty() => {
            found.ok(CHECK, "it may read agents and nodes, and write services")
        }
        Ok(lacking) => found.flag(
            Grade::Fail,
            CHECK,
            format!("it lacks {}", lacking.join(", ")),
            POLICY,
        ),
        Err(error) => {
            return found.flag(
                Grade::Fail,
                CHECK,
                error,
                &format!("create a new token, and {POLICY}"),
            );
        }
    }
    match expiry.map(|expiry| Some(expiry?.at)) {
        Ok(None) => found.ok("token-expiry", "it does not expire"),
        Ok(Some(at)) if at.duration_since(Timestamp::now()) > EXPIRES_SOON => {
            found.ok("token-expiry", format!("it expires at {at:.0}"))
        }
        Ok(Some(at)) => found.flag(
            Grade::Warn,
            "token-expiry",
            format!("it expires at {at:.0}"),
            "replace the file before then; the shim reloads it",
        ),
        Err(error @ consul::Error::Blocked(_)) => {
            found.flag(Grade::Warn, "token-expiry", error, "unblock it")
        }
        Err(error) => found.flag(
            Grade::Warn,
            "token-expiry",
            error,
            "run this again when Consul has a leader",
        ),
    }
}
