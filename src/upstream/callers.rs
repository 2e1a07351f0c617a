//! An agent limits connections by source address. Toward one on IPv4 loopback, each caller's
//! blocking queries leave from a loopback address of their own, so each keeps its own limit.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::net::{IpAddr, Ipv4Addr, UdpSocket};
use std::sync::Arc;

use parking_lot::Mutex;

use super::Pool;

pub struct CallerPools {
    upstream: Arc<Pool>,
    /// New at each start: an agent goes on counting the queries that the last process left.
    addresses: RandomState,
    /// By the caller's address. All who come through a unix socket are one caller.
    pools: Mutex<HashMap<Option<IpAddr>, Arc<Pool>>>,
}

impl CallerPools {
    /// `None` if the upstream is anywhere else. Fails where only 127.0.0.1 is loopback.
    pub fn toward(upstream: &Arc<Pool>) -> io::Result<Option<Self>> {
        if !upstream.address().is_on_ipv4_loopback() {
            return Ok(None);
        }
        let pools = Self { upstream: upstream.clone(), addresses: RandomState::new(), pools: Mutex::default() };
        UdpSocket::bind((pools.source_for(None), 0))?;
        Ok(Some(pools))
    }

    pub fn of(&self, caller: Option<IpAddr>) -> Arc<Pool> {
        let mut pools = self.pools.lock();
        if let Some(pool) = pools.get(&caller) {
            return pool.clone();
        }
        // Only when the map would grow, so that this is no scan for each new caller.
        if pools.len() == pools.capacity() {
            pools.retain(|_, pool| Arc::strong_count(pool) > 1);
        }
        pools.entry(caller).or_insert(self.upstream.leaving_from(self.source_for(caller))).clone()
    }

    /// Connections in use and idle, of each caller.
    pub fn usage(&self) -> Vec<(usize, usize)> {
        self.pools.lock().values().map(|it| it.usage()).collect()
    }

    /// Anywhere in 127.0.0.0/8 but its first and last /16, which have the addresses that others use and the broadcast.
    fn source_for(&self, caller: Option<IpAddr>) -> Ipv4Addr {
        let [second, third, fourth, ..] = self.addresses.hash_one(caller).to_le_bytes();
        Ipv4Addr::new(127, second % 254 + 1, third, fourth)
    }
}
