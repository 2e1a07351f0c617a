//! Connects the engine to a case's Consul and to its ports.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, ready};
use http::Request;
use parking_lot::Mutex;

use super::consul::Consul;
use super::facts::*;
use super::scene::key;
use crate::consul::{CallOptions, Client, Transport};
use crate::engine::Engine;
use crate::host::{Network, Protocol, Sockets};
use crate::model::Probe;
use crate::upstream::Address;

/// Every address is another host's, and answers alike.
pub struct EveryPort(pub Probe);

impl Network for EveryPort {
    fn sockets(&self, _: Protocol) -> BoxFuture<'static, std::io::Result<Sockets>> {
        ready(Ok(Sockets::default())).boxed()
    }

    fn is_own(&self, _: IpAddr) -> bool {
        false
    }

    fn resolve(&self, _: &str) -> BoxFuture<'static, Vec<IpAddr>> {
        ready(vec![Ipv4Addr::new(192, 0, 2, 1).into()]).boxed()
    }

    fn connect(&self, _: SocketAddr) -> BoxFuture<'static, Probe> {
        ready(self.0).boxed()
    }
}

pub fn client(
    ip: IpAddr,
    facts: &[Fact],
    consul: &Arc<Mutex<Consul>>,
    engine: &Arc<OnceLock<Weak<Engine>>>,
) -> Client {
    let agent = if ip == Ipv4Addr::LOCALHOST {
        Here
    } else {
        Live
    };
    let (facts, consul, engine) = (facts.to_vec(), consul.clone(), engine.clone());
    let transport = tower::service_fn(move |request: Request<Bytes>| {
        let (facts, consul, engine) = (
            facts.clone(),
            consul.clone(),
            engine.get().and_then(Weak::upgrade),
        );
        async move {
            if let Some(engine) = engine.filter(|_| consul.lock().has_begun) {
                register_meanwhile(&engine, &facts, &request).await;
                let is_reloading = facts.iter().any(|fact| matches!(fact, HiddenByAReload(_)));
                let is_slow = is_reloading && request.uri().path() == "/v1/agent/self"
                    || facts.contains(&RemovalsAreSlow) && request.method() == "PUT";
                if is_slow {
                    tokio::time::sleep(Duration::from_millis(1500)).await;
                }
            }
            let mut reply = consul.lock().answer(agent, &request)?;
            reply
                .0
                .extensions_mut()
                .extend(request.extensions().clone());
            Ok(reply)
        }
    });
    let address = Address::Tcp {
        host: ip.to_string(),
        port: 8500,
        tls: false,
    };
    Client::new(
        address,
        Transport::new(transport),
        &CallOptions::within(Duration::from_secs(10)),
    )
}

/// Tells the locks what a register through the shim would, during each call that the repair makes.
async fn register_meanwhile(engine: &Engine, facts: &[Fact], request: &Request<Bytes>) {
    let guard = engine.locks.lock([]).await;
    for fact in facts {
        match fact {
            RegisteredMeanwhile(text) => {
                guard.mark_registered(&Node::ALL.map(|node| key(node, text)), [])
            }
            GainsAProxyMeanwhile(text) => guard.mark_registered([], [key(Here, text)]),
            GainsAProxyInFlight(text)
                if request
                    .uri()
                    .path()
                    .ends_with(&format!("/deregister/{text}")) =>
            {
                engine.locks.expect_proxy([key(Here, text)]);
            }
            _ => {}
        }
    }
}
