//! The own agent's instances, each with the sockets at which it would be listening.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use super::addresses::Addresses;
use crate::engine::{Engine, Listed};
use crate::host::sockets_of;
use crate::model::{Endpoint, Id};
use crate::rules::life::endpoints::Machine;
use crate::rules::reaping::zombies;

pub struct Instances {
    pub listed: Arc<Listed>,
    /// Those that have a port.
    pub with_port: BTreeMap<Id, Reachable>,
}

pub struct Reachable {
    pub endpoints: Vec<Endpoint>,
    /// `None` until its host name has been looked up. Consumers dial the first.
    pub(super) sockets: Option<Vec<SocketAddr>>,
    /// The table of this host covers it.
    pub(super) is_here: bool,
}

impl Instances {
    pub(super) fn new(
        engine: &Arc<Engine>,
        listed: Arc<Listed>,
        addresses: &mut Addresses,
    ) -> Self {
        let identity = engine.cluster.identity().unwrap_or_default();
        let machine = Machine::of(&identity.address, true, engine.agent_is_on_this_host());
        let mut with_port = BTreeMap::new();
        for seen in zombies::seen(listed.entries.values(), &[]) {
            let instance = &seen.entry.instance;
            let endpoints = machine.serving_at(instance, seen.local_services);
            let Some((first, others)) = endpoints.split_first() else {
                continue;
            };
            let has_address = !instance.address.is_empty() || !machine.address.is_empty();
            let own = addresses.of(engine, &first.host).filter(|_| has_address);
            let is_here = own.as_ref().is_some_and(|own| own.are_own);
            let mut sockets = own.map(|own| sockets_of(first, &own.addresses).unwrap_or_default());
            // Loopback is another app's if the instance is in a network of its own.
            for endpoint in others.iter().filter(|_| is_here) {
                let found = addresses
                    .of(engine, &endpoint.host)
                    .filter(|found| found.are_own);
                let more = found.and_then(|found| sockets_of(endpoint, &found.addresses));
                sockets
                    .get_or_insert_default()
                    .extend(more.unwrap_or_default());
            }
            with_port.insert(
                instance.id.clone(),
                Reachable {
                    endpoints,
                    sockets,
                    is_here,
                },
            );
        }
        addresses.forget_unused();
        Self { listed, with_port }
    }
}
