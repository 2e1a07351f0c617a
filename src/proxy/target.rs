//! Where an absolute-form request may go. Only addresses from the member list
//! or from `--forward-allow` are ever dialled, so the shim is never an open proxy.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use http::uri::Scheme;
use http::{Method, Uri};

use super::peer::Peer;
use super::respond::Refusal;
use crate::consul::Member;
use crate::consul::write::Route;
use crate::model::Kind;
use crate::upstream::{Address, Pool};

pub(super) enum ForwardTarget {
    Upstream,
    /// One that is alive, or all the dead ones that have had the address. None is the upstream's agent.
    Members(Vec<Member>),
    Allowed(Arc<Pool>),
}

/// The host and port of a plain `http://` target.
pub fn host_and_port(uri: &Uri) -> Option<(String, u16)> {
    let authority = uri
        .authority()
        .filter(|_| uri.scheme() == Some(&Scheme::HTTP))?;
    match Address::from_authority(authority, false, 80)? {
        Address::Tcp { host, port, .. } => Some((host, port)),
        Address::Unix(_) => None,
    }
}

pub(super) async fn resolve(
    peer: &Peer,
    method: &Method,
    uri: &Uri,
) -> Result<ForwardTarget, Refusal> {
    let options = peer.proxy.options.get();
    let cluster = &peer.proxy.engine.cluster;
    let refuse = |why: &'static str| {
        // Without the credentials that the authority may hold.
        let port = uri
            .port_u16()
            .map(|port| format!(":{port}"))
            .unwrap_or_default();
        let target = format!("{}{port}", uri.host().unwrap_or_default());
        peer.proxy
            .journal
            .target_was_refused(&target, why, peer.address());
        Err(Refusal::Forbidden(format!(
            "refusing to reach {target}: {why}"
        )))
    };
    let Some((host, port)) = host_and_port(uri).filter(|_| method != Method::CONNECT) else {
        return refuse("only plain http:// requests are forwarded, and never CONNECT");
    };
    let is_at = |address: &Address| matches!(address, Address::Tcp { host: h, port: p, .. } if (h, *p) == (&host, port));
    if peer.ends.is_some_and(|ends| names(&host, port, ends.local)) {
        return Ok(ForwardTarget::Upstream);
    }
    if is_at(peer.proxy.upstream().address()) {
        return Ok(ForwardTarget::Members(Vec::new()));
    }
    if !options.forward_proxy {
        return refuse("it is another host, and --forward-proxy is off");
    }
    let target = Address::Tcp {
        host: host.clone(),
        port,
        tls: false,
    };
    let allowed = async || {
        options
            .allowed_targets
            .find(&target)
            .await
            .map(ForwardTarget::Allowed)
    };
    if port != peer.proxy.pools.agent_port() {
        let why = "the port is not --agent-port, and --forward-allow does not list it";
        return allowed().await.map_or_else(|| refuse(why), Ok);
    }
    let mut members = cluster.members_at(&host).await?;
    let allowed = if members.is_empty() {
        allowed().await
    } else {
        None
    };
    // A dead member's deregister is queued. Anything else would be refused, perhaps on old news.
    let can_be_queued = matches!(
        Route::of(uri.path()),
        Some(Route::Deregister(Kind::Service, _))
    );
    if members
        .first()
        .map_or(allowed.is_none(), |it| !it.is_alive() && !can_be_queued)
    {
        cluster.read_members_again().await;
        members = cluster.members_at(&host).await?;
    }
    match (&members[..], allowed) {
        ([], Some(allowed)) => Ok(allowed),
        ([], None) if !cluster.sees_all() => refuse(
            "no such member is visible; with ACLs on, --forward-proxy needs a fallback token",
        ),
        ([], None) => refuse("it is not a cluster member, and --forward-allow does not list it"),
        ([first, _, ..], _) if first.is_alive() => {
            refuse("several live members share that address")
        }
        _ => Ok(ForwardTarget::Members(members)),
    }
}

fn names(host: &str, port: u16, local: SocketAddr) -> bool {
    let own = local.ip().to_canonical();
    port == local.port()
        && host
            .parse()
            .map_or(host == "localhost" && own.is_loopback(), |ip: IpAddr| {
                ip.to_canonical() == own
            })
}
