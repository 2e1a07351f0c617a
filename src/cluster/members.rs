//! The member list, as the fallback token sees it.

use std::collections::HashSet;
use std::net::IpAddr;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::Cluster;
use crate::consul::{Error, Member, Members};
use crate::model::NodeName;

/// A list is used for twenty times as long as it took to read, within these bounds.
const USED_FOR: Range<Duration> = Duration::from_millis(500)..Duration::from_secs(5);
const TIMEOUT: Duration = Duration::from_secs(1);

/// Locked across the read, so that concurrent callers share one.
#[derive(Default)]
pub(super) struct MemberCache(Mutex<Option<MemberList>>);

struct MemberList {
    members: Arc<Members>,
    asked_at: Instant,
    took: Duration,
}

impl MemberList {
    fn is_recent(&self) -> bool {
        self.asked_at.elapsed() < self.took + (self.took * 20).clamp(USED_FOR.start, USED_FOR.end)
    }
}

impl Cluster {
    pub async fn members(&self) -> Result<Arc<Members>, Error> {
        timeout(TIMEOUT, self.read_members(MemberList::is_recent))
            .await
            .unwrap_or(Err(Error::Timeout(TIMEOUT)))
    }

    /// Replaces the list with one that is read from now on. If that fails, the old one stands.
    pub async fn read_members_again(&self) {
        let now = Instant::now();
        let reading = async {
            // Such reads get a fifth of the time, however many callers ask.
            let rest_ends = self
                .members
                .0
                .lock()
                .await
                .as_ref()
                .map(|it| it.asked_at + it.took * 5);
            sleep_until(rest_ends.unwrap_or(now)).await;
            self.read_members(|list| list.asked_at >= now).await
        };
        let _or_the_old_one = timeout(TIMEOUT, reading).await;
    }

    /// The members that a host name or address can mean. An agent that has
    /// restarted never hears of those that failed before, so the catalog stands in.
    pub async fn members_at(&self, host: &str) -> Result<Vec<Member>, Error> {
        let known: Vec<Member> = self
            .members()
            .await?
            .at(host)
            .into_iter()
            .cloned()
            .collect();
        if !known.is_empty() {
            return Ok(known);
        }
        let catalog = self
            .agent
            .with_any_token(self.fallback_token())
            .within(TIMEOUT);
        // If the catalog cannot say, the host is no member, which is the safe answer.
        Ok(catalog.failed_members_at(host).await.unwrap_or_default())
    }

    /// Ends when gossip declares this member dead.
    pub async fn until_dead(&self, node: &NodeName) {
        loop {
            sleep(USED_FOR.start).await;
            if self
                .members()
                .await
                .is_ok_and(|all| all.named(node).is_some_and(|it| !it.is_alive()))
            {
                return;
            }
        }
    }

    async fn read_members(
        &self,
        will_do: impl Fn(&MemberList) -> bool,
    ) -> Result<Arc<Members>, Error> {
        let mut cache = self.members.0.lock().await;
        if let Some(list) = cache.as_ref().filter(|it| will_do(it)) {
            return Ok(list.members.clone());
        }
        let asked_at = Instant::now();
        let members = Arc::new(
            self.agent
                .with_any_token(self.fallback_token())
                .members()
                .await?,
        );
        let addresses: HashSet<IpAddr> = members.iter().map(|it| it.addr).collect();
        self.member_agents.retain(|ip, _| addresses.contains(ip));
        *cache = Some(MemberList {
            members: members.clone(),
            asked_at,
            took: asked_at.elapsed(),
        });
        Ok(members)
    }
}
