//! An agent limits connections by source address. Toward one on IPv4 loopback, each caller's
//! reads leave from loopback addresses of their own, so each caller keeps its own limit.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::net::{Ipv4Addr, UdpSocket};
use std::sync::Arc;

use parking_lot::Mutex;

use super::{Class, Holder, Pool};

pub struct CallerPools {
    upstream: Arc<Pool>,
    /// New at each start: an agent goes on counting the queries that the last process left.
    addresses: RandomState,
    pools: Mutex<HashMap<Holder, Arc<Pool>>>,
}

impl CallerPools {
    /// `None` if the upstream is anywhere else. Fails where only 127.0.0.1 is loopback.
    pub fn toward(upstream: &Arc<Pool>) -> io::Result<Option<Self>> {
        if !upstream.address().is_on_ipv4_loopback() {
            return Ok(None);
        }
        let pools = Self {
            upstream: upstream.clone(),
            addresses: RandomState::new(),
            pools: Mutex::default(),
        };
        UdpSocket::bind((pools.source_for(Holder::shim(Class::Read)), 0))?;
        Ok(Some(pools))
    }

    /// `None` for a write, which the agent may take only from the usual source address.
    pub fn of(&self, holder: Holder) -> Option<Arc<Pool>> {
        if !matches!(holder.class, Class::Parked | Class::Read) {
            return None;
        }
        let mut pools = self.pools.lock();
        if let Some(pool) = pools.get(&holder) {
            return Some(pool.clone());
        }
        // Only when the map would grow, so that this is no scan for each new caller.
        if pools.len() == pools.capacity() {
            pools.retain(|_, pool| Arc::strong_count(pool) > 1 || pool.usage() != (0, 0));
        }
        let pool = self
            .upstream
            .leaving_from(self.source_for(holder), holder.class);
        pools.insert(holder, pool.clone());
        Some(pool)
    }

    /// Connections in use and idle, of each caller.
    pub fn usage(&self) -> Vec<(usize, usize)> {
        self.pools.lock().values().map(|it| it.usage()).collect()
    }

    /// Anywhere in 127.0.0.0/8 but its first and last /16, which have the addresses that others use and the broadcast.
    fn source_for(&self, holder: Holder) -> Ipv4Addr {
        let [second, third, fourth, ..] = self.addresses.hash_one(holder).to_le_bytes();
        Ipv4Addr::new(127, second % 254 + 1, third, fourth)
    }
}
