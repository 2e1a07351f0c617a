//! In a storm of unknown IDs, one list of the catalog's IDs takes the place of most searches.
//! It only ever says that an ID was nowhere, which removes nothing. An ID that it has gets a fresh search.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until};

use crate::cache::Cache;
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
    /// `None` inside if the list could not be read whole.
    list: Cache<Option<Arc<HashSet<String>>>>,
    /// No list is read before then.
    next_list_at: Mutex<Option<Instant>>,
}

impl CatalogIds {
    /// False unless a recent list shows that no node had this ID. `catalog` must see everything.
    pub async fn lately_lacked(&self, catalog: &Client, id: &Id, waiting_repairs: usize) -> bool {
        if !self.note_asked() && waiting_repairs >= STORM {
            sleep(STORM_SHOWS_IN).await;
        }
        let is_storm = self.not_found.lock().len() > STORM;
        let turn = self.list.turn().await;
        if is_storm
            && self
                .next_list_at
                .lock()
                .is_none_or(|at| at <= Instant::now())
        {
            let asked_at = Instant::now();
            // If its asker gives up, Consul goes on working on the list.
            *self.next_list_at.lock() = Some(asked_at + LIST_USED_FOR * REST_FACTOR);
            let listing = catalog
                .clone()
                .within(LIST_USED_FOR)
                .all_service_ids()
                .await;
            let whole = listing.ok().filter(|listing| !listing.partial);
            turn.keep(whole.map(|listing| Arc::new(listing.items.into_iter().collect())));
            *self.next_list_at.lock() =
                Some(asked_at + LIST_USED_FOR.max(asked_at.elapsed() * REST_FACTOR));
        }
        drop(turn);
        let Some((ids, asked_at)) = self.recent_list() else {
            return false;
        };
        if !ids.contains(id.as_str()) {
            return true;
        }
        let beats = asked_at.elapsed().div_duration_f64(SEARCH_EVERY).ceil();
        let next_search = asked_at + SEARCH_EVERY.mul_f64(beats);

        sleep_until(next_search).await;
        false
    }

    pub fn is_recent(&self) -> bool {
        self.recent_list().is_some()
    }

    fn recent_list(&self) -> Option<(Arc<HashSet<String>>, Instant)> {
        let list = self
            .list
            .latest()
            .filter(|list| list.asked_at.elapsed() < LIST_USED_FOR)?;
        Some((list.value?, list.asked_at))
    }

    pub fn note_found(&self) {
        self.not_found.lock().pop_back();
    }

    pub fn forget_if_old(&self) {
        self.list
            .forget_if(|list| list.asked_at.elapsed() >= LIST_USED_FOR);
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
