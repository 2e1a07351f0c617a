//! An agent deregister, in forward-proxy mode, for a member that is dead.

use std::time::Duration;

use super::job::{Job, Site};
use super::report::{Action, Answer, Reason};
use super::{Call, Repairer, Responder, answer};
use crate::consul::Error;
use crate::model::{Key, Kind};
use crate::store::{Pending, Work};

pub(super) async fn deregister(repairer: &Repairer, call: Call, subject: Key, responder: Responder) {
    let sites: Vec<Site> = call.members.iter().map(|it| repairer.site_at(it, true)).collect();
    let Some(hold) = repairer.hold(sites.iter().map(|site| subject.on(&site.node))).await else {
        return answer(responder, Answer::Busy);
    };
    let mut job = Job::new(repairer, "service", &call, subject);
    job.begin(hold);
    job.conclude(Answer::MemberDead, Duration::ZERO, responder, job.remove_from_dead(&sites)).await;
}

impl Job<'_> {
    /// `sites` are the dead members that have had the address which the caller dialled.
    pub(super) async fn remove_from_dead(&self, sites: &[Site]) -> Result<(), Error> {
        let mut rows = Vec::new();
        for site in sites {
            let row = self.persist(|| self.catalog_row(&site.node, Kind::Service, &self.subject.id)).await?;
            rows.extend(row.map(|row| (site, row)));
        }
        match &rows[..] {
            [] => self.promise_removal(sites).await,
            [(site, row)] => self.remove_row(site, row, true).await?,
            _ => self.skip(Reason::Ambiguous),
        }
        Ok(())
    }

    /// A member that left has no rows, yet restores them all when it starts again.
    async fn promise_removal(&self, sites: &[Site]) {
        let store = &self.repairer.store;
        let key_on = |site: &Site| self.subject.on(&site.node);
        let records: Vec<Pending> = sites.iter().filter_map(|site| store.pending.get(&key_on(site))).collect();
        let is_repeat = !records.is_empty() || sites.iter().any(|site| self.repairer.left_its_agent(&key_on(site)));
        if is_repeat {
            self.did(Action::AlreadyRemoved);
            self.tell(Answer::Gone);
        }
        if records.iter().any(|it| it.follows.is_none() && it.work != Work::Row) {
            return;
        }
        // Even a repeat is recorded if it can be: it may have been only a link, or registered again unseen.
        for site in sites {
            let recorded = store.pending.get(&key_on(site)).and_then(|it| it.instance);
            let instance = recorded.or_else(|| self.repairer.remembered(&key_on(site)));
            if is_repeat && self.proof_for_subject(site, instance.as_ref()).is_none() {
                continue;
            }
            if self.queue_with_proof(site, instance.as_ref(), Work::InstanceAndLinks).await {
                self.repairer.note_removed(&key_on(site), false);
                self.tell(Answer::Gone);
            }
        }
    }
}
