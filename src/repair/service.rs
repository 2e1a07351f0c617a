//! `PUT /v1/agent/service/deregister/<id>`.

use bytes::Bytes;
use http::Request;
use tokio::time::{Instant, timeout};

use super::job::{Job, Site};
use super::loner::Loner;
use super::look::{LOOK_TIMEOUT, look_within};
use super::order::Hold;
use super::remove::Removal;
use super::report::{Answer, Reason};
use super::{Call, Repairer, Responder, answer};
use crate::consul::{Client, Error, Listing, Verdict};
use crate::model::{Id, Instance, Key, Kind};
use crate::store::Work;

/// What the agent had just before the caller's own call.
type Before = Result<(Option<Instance>, Listing<Instance>), Error>;

pub(super) async fn deregister(
    repairer: &Repairer,
    mut call: Call,
    site: Site,
    agent: Client,
    subject: Key,
    responder: Responder,
) {
    let arrived = Instant::now();
    let mut job = Job::new(repairer, "service", &call, subject);
    job.read_id_as_agent_does(&agent, &mut call.request).await;
    let Some((hold, before, loner)) = job.hold_and_look(&site, &agent).await else {
        return answer(responder, Answer::Busy);
    };
    job.begin(hold);
    if let Ok((Some(instance), family)) = &before {
        job.end_unproven_links(&site, instance, &family.items).await;
    }

    let held_up = arrived.elapsed();
    let remote = !repairer.is_local(&site.node);
    let writer = repairer.writer(&agent);
    let own = tokio::select! {
        own = writer.relay(call.request) => own,
        // A machine that is switched off does not even refuse.
        () = repairer.cluster.until_dead(&site.node), if remote => Err(Error::Timeout(arrived.elapsed())),
    };
    match own {
        Ok(reply) => {
            let verdict = reply.verdict();
            let work = job.follow_up(&site, &agent, verdict, before, loner);
            job.conclude(reply.into(), held_up, responder, work).await;
        }
        Err(error) => {
            let (unreachable, may_have_arrived) = (error.is_unreachable(), error.may_have_arrived());
            let work = async {
                if may_have_arrived && !matches!(before, Ok((None, _))) {
                    repairer.note_removal_under_way(&job.subject);
                }
                if unreachable {
                    return job.agent_is_away(&site, remote, before).await;
                }
                Ok(())
            };
            job.conclude(Answer::Failed(error), held_up, responder, work).await;
        }
    }
}

impl Job<'_> {
    /// Some agents decode the path twice, so that `a%2541` reaches `aA` and not
    /// `a%41`. The subject is the ID as sent, unless only the other reading exists.
    pub(super) async fn read_id_as_agent_does(&mut self, agent: &Client, request: &mut Request<Bytes>) {
        let (reader, kind, id) = (self.reader(agent), self.subject.kind, self.subject.id.clone());
        let choose = async {
            let Some(other) = reader.second_reading(&id).await? else { return Ok(()) };
            let as_sent_exists = exists(&reader, kind, &id).await?;
            if let Some(other) = other
                && (self.repairer.policy.dry_run || !as_sent_exists && exists(&reader, kind, &other).await?)
            {
                self.subject.id = other;
                return Ok(());
            }
            let path = reader.deregister_path(kind, &id).await?;
            let query = request.uri().query().map(|query| format!("?{query}")).unwrap_or_default();
            *request.uri_mut() = (path + &query).parse().map_err(|_| Error::Unaddressable)?;
            Ok::<_, Error>(())
        };
        // If this fails, so will the look that follows, and that is reported.
        let _ = timeout(LOOK_TIMEOUT / 2, choose).await;
    }

    /// Holds the subject and everything linked to it, and returns what the agent has.
    async fn hold_and_look(&self, site: &Site, agent: &Client) -> Option<(Hold, Before, Option<Loner>)> {
        let repairer = self.repairer;
        let mut hold = repairer.hold([self.subject.clone()]).await?;
        let started = Instant::now();
        if let Some(loner) = self.find_loner(site, agent).await {
            let before = (Some(loner.instance.clone()), Listing { items: Vec::new(), partial: false });
            return Some((hold, Ok(before), Some(loner)));
        }
        let mut budget = LOOK_TIMEOUT.saturating_sub(started.elapsed());
        loop {
            let (witness, started) = (repairer.order.witness(), Instant::now());
            let before = look_within(budget, || self.look_at(agent, &self.subject.id)).await;
            budget = budget.saturating_sub(started.elapsed());
            let family: Vec<Key> = match &before {
                Ok((instance, family)) => {
                    let root = instance.iter().map(Instance::family_id);
                    root.chain(family.items.iter().map(|it| &it.id)).map(|id| self.subject.neighbour(id)).collect()
                }
                Err(_) => Vec::new(),
            };
            if family.iter().all(|key| hold.covers(key)) {
                return Some((hold, before, None));
            }
            timeout(repairer.policy.write_timeout, hold.extend(family.clone())).await.ok()?;
            if !family.iter().chain([&self.subject]).any(|key| witness.saw_change(key)) {
                return Some((hold, before, None));
            }
        }
    }

    async fn follow_up(
        &self,
        site: &Site,
        agent: &Client,
        verdict: Verdict,
        before: Before,
        loner: Option<Loner>,
    ) -> Result<(), Error> {
        let before = match (verdict, before) {
            (Verdict::Redirect, _) => return Err(Error::Unaddressable),
            (Verdict::Denied | Verdict::Trouble | Verdict::Rejected, _) => return Ok(()),
            (Verdict::Unknown, _) => return self.remove_elsewhere(site).await,
            (Verdict::Accepted, Err(error)) => return self.settle_unseen(site, error).await,
            (Verdict::DeadToken, Err(_)) => {
                let look = self.persist(|| self.look_at(agent, &self.subject.id)).await;
                look.inspect_err(|_| self.fallback_token().err().into_iter().for_each(|reason| self.skip(reason)))?
            }
            (_, Ok(before)) => before,
        };
        let (Some(instance), family) = before else {
            return self.remove_elsewhere(site).await;
        };
        if verdict == Verdict::Accepted {
            self.repairer.note_removed(&self.subject, true);
        } else if !self.remove_subject(Removal::at_agent(site, Kind::Service, &instance), true).await?.is_gone() {
            return Ok(());
        }
        match loner {
            Some(loner) => self.settle_loner(site, loner).await,
            None => self.settle_at_agent(site, &instance, Some(family)).await,
        }
    }

    /// The agent said 200, but the look before it failed. Old agents say 200
    /// for an unknown ID too, so no other node may be searched.
    async fn settle_unseen(&self, site: &Site, error: Error) -> Result<(), Error> {
        let remembered = self.repairer.remembered(&self.subject);
        self.repairer.note_removed(&self.subject, true);
        let Some(instance) = remembered else {
            self.lookup_failed(&error);
            let row = self.persist(|| self.catalog_row(&site.node, Kind::Service, &self.subject.id)).await?;
            // Unseen, the row could be another service's, so the fallback token stays out of it.
            if let Some(row) = row
                && self.persist(|| self.agent_lacks(site, &row.id)).await?
                && self.remove(Removal::in_catalog(site, Kind::Service, &row)).await?.is_gone()
            {
                self.settle_in_catalog(site, &row, false).await?;
            }
            return Ok(());
        };
        let seen = self.repairer.seen_family(&self.subject, &instance);
        self.end_unproven_links(site, &instance, &seen).await;
        self.settle_at_agent(site, &instance, None).await
    }

    async fn agent_is_away(&self, site: &Site, remote: bool, before: Before) -> Result<(), Error> {
        let cluster = &self.repairer.cluster;
        if remote {
            cluster.doubt_members();
            if cluster.is_dead(&site.node).await {
                return self.remove_from_dead(&[Site { agent: None, ..site.clone() }]).await;
            }
        }
        let instance = match before {
            Ok((Some(instance), _)) => Some(instance),
            Ok((None, _)) => {
                self.skip(Reason::NotFound);
                return Ok(());
            }
            Err(_) => self.repairer.remembered(&self.subject),
        };
        self.queue_with_proof(site, instance.as_ref(), Work::InstanceAndLinks).await;
        Ok(())
    }
}

async fn exists(agent: &Client, kind: Kind, id: &Id) -> Result<bool, Error> {
    match kind {
        Kind::Service => agent.has_service(id).await,
        Kind::Check => Ok(agent.agent_check(id).await?.is_some()),
    }
}
