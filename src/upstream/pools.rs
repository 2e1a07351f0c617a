//! The upstream's pool, and one for each other agent in use.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

use dashmap::DashMap;

use super::pool::Pool;

pub struct Pools {
    pub upstream: Arc<Pool>,
    /// The HTTP port of other members' agents.
    agent_port: AtomicU16,
    members: DashMap<IpAddr, Arc<Pool>>,
}

impl Pools {
    pub fn new(upstream: Arc<Pool>, agent_port: u16) -> Self {
        Self {
            upstream,
            agent_port: agent_port.into(),
            members: DashMap::new(),
        }
    }

    pub fn agent_port(&self) -> u16 {
        self.agent_port.load(Relaxed)
    }

    pub fn set_agent_port(&self, port: u16) {
        self.agent_port.store(port, Relaxed);
        self.members.clear();
    }

    pub fn member(&self, ip: IpAddr) -> Arc<Pool> {
        if let Some(pool) = self.members.get(&ip) {
            return pool.clone();
        }
        self.members
            .retain(|_, pool| Arc::strong_count(pool) > 1 || pool.usage() != (0, 0));
        let pool = self.upstream.sibling(
            self.upstream
                .address()
                .peer(SocketAddr::new(ip, self.agent_port())),
        );
        self.members.insert(ip, pool.clone());
        pool
    }
}
