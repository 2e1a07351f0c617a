//! The addresses behind the hosts that instances state, and whether they are this host's own.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::Instant;

use crate::engine::Engine;

const KNOWN_FOR: Duration = Duration::from_secs(30);
/// Each takes a thread.
const LOOKUPS_AT_ONCE: usize = 4;

#[derive(Default)]
pub(super) struct Addresses {
    known: BTreeMap<String, Known>,
    /// A slow resolver must not hold up the looks at the ports.
    lookups: JoinSet<(String, Vec<IpAddr>)>,
}

struct Known {
    /// `None` until its first lookup has ended.
    resolved: Option<Resolved>,
    asked_at: Instant,
    is_used: bool,
}

#[derive(Clone)]
pub(super) struct Resolved {
    pub addresses: Vec<IpAddr>,
    pub are_own: bool,
}

impl Addresses {
    /// `None` for a name that has yet to be looked up.
    pub fn of(&mut self, engine: &Arc<Engine>, host: &str) -> Option<Resolved> {
        let is_fresh = |known: &Known| known.asked_at.elapsed() < KNOWN_FOR;
        if !self.known.get(host).is_some_and(is_fresh) {
            self.ask(engine, host);
        }
        let known = self.known.get_mut(host)?;
        known.is_used = true;
        known.resolved.clone()
    }

    /// Forgets the hosts that nobody has asked about since the last call.
    pub fn forget_unused(&mut self) {
        self.known
            .retain(|_, known| std::mem::take(&mut known.is_used));
    }

    /// Takes in the lookups that have ended, and says whether there were any. A name that stops resolving keeps its addresses.
    pub fn take_lookups(&mut self, engine: &Engine) -> bool {
        let mut has_news = false;
        while let Some(Ok((host, addresses))) = self.lookups.try_join_next() {
            if let Some(known) = self.known.get_mut(&host)
                && (!addresses.is_empty() || known.resolved.is_none())
            {
                known.resolved = Some(Resolved::new(engine, addresses));
                has_news = true;
            }
        }
        has_news
    }

    fn ask(&mut self, engine: &Arc<Engine>, host: &str) {
        let resolved = match host.parse::<IpAddr>() {
            Ok(address) => Some(Resolved::new(engine, vec![address.to_canonical()])),
            Err(_) if self.lookups.len() >= LOOKUPS_AT_ONCE => return,
            Err(_) => {
                let engine = engine.clone();
                let name = host.to_owned();
                self.lookups.spawn(async move {
                    let addresses = engine.prober.addresses_of(&name).await;
                    (name, addresses)
                });
                self.known.remove(host).and_then(|earlier| earlier.resolved)
            }
        };
        let known = Known {
            resolved,
            asked_at: Instant::now(),
            is_used: true,
        };
        self.known.insert(host.to_owned(), known);
    }
}

impl Resolved {
    fn new(engine: &Engine, addresses: Vec<IpAddr>) -> Self {
        Self {
            are_own: addresses
                .iter()
                .all(|address| engine.prober.is_own(*address)),
            addresses,
        }
    }
}
