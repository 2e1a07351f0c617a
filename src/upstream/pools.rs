//! The upstream's pool, and one for each other agent in use.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use dashmap::DashMap;

use super::pool::Pool;

pub struct Pools {
    pub upstream: Arc<Pool>,
    /// The HTTP port of other members' agents.
    pub agent_port: u16,
    members: DashMap<IpAddr, Arc<Pool>>,
}

impl Pools {
    pub fn new(upstream: Arc<Pool>, agent_port: u16) -> Self {
        Self { upstream, agent_port, members: DashMap::new() }
    }

    pub fn member(&self, ip: IpAddr) -> Arc<Pool> {
        if let Some(pool) = self.members.get(&ip) {
            return pool.clone();
        }
        self.members.retain(|_, pool| Arc::strong_count(pool) > 1 || pool.usage() != (0, 0));
        let pool = self.upstream.sibling(self.upstream.address().peer(SocketAddr::new(ip, self.agent_port)));
        self.members.insert(ip, pool.clone());
        pool
    }
}
