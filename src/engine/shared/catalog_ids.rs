//! In a storm of unknown IDs, one list of the catalog's IDs takes the place of most searches.
//! It only ever says that an ID was nowhere, which removes nothing. An ID that it has gets a fresh search.

use std::collections::{HashSet, VecDeque};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until};

use crate::consul::Client;
use crate::model::Id;

/// From when it was asked for.
const LIST_USED_FOR: Duration = Duration::from_secs(3);
/// This many IDs that were not found, or not yet, within that time.
const STORM: usize = 8;
/// With many repairs close behind, the first of a storm wait this long rather than each start a search.
const STORM_SHOWS_IN: Duration = Duration::from_millis(50);
/// The pause until the next list is at least this many times as long as the last took.
const REST_FACTOR: u32 = 10;
/// The real IDs in a storm wait for one another, to share a search.
const SEARCH_EVERY: Duration = Duration::from_millis(750);

#[derive(Default)]
pub struct CatalogIds {
    /// When each of the latest was asked about.
    not_found: Mutex<VecDeque<Instant>>,
    /// Held across the read, so that those who wait share it.
    latest: tokio::sync::Mutex<Option<List>>,
}

struct List {
    /// `None` if it could not be read whole, or is too old.
    ids: Option<HashSet<String>>,
    asked_at: Instant,
    next_at: Instant,
}

impl List {
    fn recent_ids(&self) -> Option<(&HashSet<String>, Instant)> {
        Some((
            self.ids
                .as_ref()
                .filter(|_| self.asked_at.elapsed() < LIST_USED_FOR)?,
            self.asked_at,
        ))
    }
}

impl CatalogIds {
    /// False unless a recent list shows that no node had this ID. `catalog` must see everything.
    pub async fn lately_lacked(&self, catalog: &Client, id: &Id, waiting_repairs: usize) -> bool {
        if !self.note_asked() && waiting_repairs >= STORM {
            sleep(STORM_SHOWS_IN).await;
        }
        let is_storm = self.not_found.lock().len() > STORM;
        let mut latest = self.latest.lock().await;
        if is_storm
            && latest
                .as_ref()
                .is_none_or(|it| it.next_at <= Instant::now())
        {
            let asked_at = Instant::now();
            // If its asker gives up, Consul goes on working on the list.
            *latest = Some(List {
                ids: None,
                asked_at,
                next_at: asked_at + LIST_USED_FOR * REST_FACTOR,
            });
            let listing = catalog
                .clone()
                .within(LIST_USED_FOR)
                .all_service_ids()
                .await;
            let ids = listing
                .ok()
                .filter(|it| !it.partial)
                .map(|it| it.items.into_iter().collect());
            *latest = Some(List {
                ids,
                asked_at,
                next_at: asked_at + LIST_USED_FOR.max(asked_at.elapsed() * REST_FACTOR),
            });
        }
        let Some((ids, asked_at)) = latest.as_ref().and_then(List::recent_ids) else {
            return false;
        };
        if !ids.contains(id.as_str()) {
            return true;
        }
        let beats = asked_at.elapsed().div_duration_f64(SEARCH_EVERY).ceil();
        let next_search = asked_at + SEARCH_EVERY.mul_f64(beats);
        drop(latest);
        sleep_until(next_search).await;
        false
    }

    pub fn is_recent(&self) -> bool {
        self.latest
            .try_lock()
            .is_ok_and(|latest| latest.as_ref().and_then(List::recent_ids).is_some())
    }

    pub fn note_found(&self) {
        self.not_found.lock().pop_back();
    }

    pub fn forget_if_old(&self) {
        let Ok(mut latest) = self.latest.try_lock() else {
            return;
        };
        latest
            .iter_mut()
            .filter(|it| it.recent_ids().is_none())
            .for_each(|it| it.ids = None);
    }

    /// Whether that makes a storm.
    fn note_asked(&self) -> bool {
        let mut times = self.not_found.lock();
        times.retain(|at| at.elapsed() < LIST_USED_FOR);
        times.push_back(Instant::now());
        let surplus = times.len().saturating_sub(STORM + 1);
        times.drain(..surplus);
        times.len() > STORM
    }
}
