//! The member list, as the fallback token sees it.

use std::collections::HashSet;
use std::net::IpAddr;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::Cluster;
use crate::cache::Cached;
use crate::consul::{Error, Member, Members};
use crate::model::NodeName;

/// A list is used for twenty times as long as it took to read, within these bounds.
const USED_FOR: Range<Duration> = Duration::from_millis(500)..Duration::from_secs(5);
const TIMEOUT: Duration = Duration::from_secs(1);

fn is_recent(list: &Cached<Arc<Members>>) -> bool {
    list.age() < (list.took * 20).clamp(USED_FOR.start, USED_FOR.end)
}

impl Cluster {
    pub async fn members(&self) -> Result<Arc<Members>, Error> {
        timeout(TIMEOUT, self.read_members(is_recent))
            .await
            .unwrap_or(Err(Error::Timeout(TIMEOUT)))
    }

    /// Replaces the list with one that is read from now on. If that fails, the old one stands.
    pub async fn read_members_again(&self) {
        let now = Instant::now();
        let reading = async {
            // Such reads get a fifth of the time, however many callers ask.
            drop(self.members.turn().await);
            let rest_ends = self
                .members
                .latest()
                .map(|list| list.asked_at + list.took * 5);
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
        will_do: impl Fn(&Cached<Arc<Members>>) -> bool,
    ) -> Result<Arc<Members>, Error> {
        let read = async {
            let members = self
                .agent
                .with_any_token(self.fallback_token())
                .members()
                .await?;
            let addresses: HashSet<IpAddr> = members.iter().map(|member| member.addr).collect();
            self.member_agents.retain(|ip, _| addresses.contains(ip));
            Ok(Arc::new(members))
        };
        self.members.get(will_do, read).await
    }
}
