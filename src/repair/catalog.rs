//! `PUT /v1/catalog/deregister`.

use tokio::time::Instant;

use super::job::{Job, Site};
use super::look::{LOOK_TIMEOUT, look_within};
use super::remove::Removal;
use super::report::{Action, Answer, Outcome, Reason};
use super::{Call, Repairer, Responder, answer};
use crate::consul::write::CatalogDeregistration;
use crate::consul::{Client, Error, NodeState, Verdict};
use crate::model::{Instance, Key, Kind, SERF_HEALTH};

pub(super) async fn deregister(
    repairer: &Repairer,
    call: Call,
    own: Site,
    agent: Client,
    said: CatalogDeregistration,
    responder: Responder,
) {
    let arrived = Instant::now();
    let scope = repairer.scope_of(said.scope, &call);
    let Some((kind, id)) = said.subject else {
        let owner = repairer.actor(&call).owner;
        let outcome = match repairer.refuse_node_removal(&scope, &said.node, owner) {
            Some(remaining) => Outcome::skipped(Answer::Protected(remaining), Reason::OwnerProtected),
            None => repairer.forward(&own, call.request).await.into(),
        };
        return answer(responder, outcome);
    };
    let subject = Key::new(&scope, &said.node, kind, &id);
    let Some(hold) = repairer.hold([subject.clone()]).await else {
        return answer(responder, Answer::Busy);
    };
    let mut job = Job::new(repairer, "catalog", &call, subject);
    job.begin(hold);
    if let Some(remaining) = repairer.lease_of_another(&job.subject, job.actor.owner) {
        job.skip(Reason::OwnerProtected);
        if !repairer.policy.dry_run {
            return job.conclude(Answer::Protected(remaining), arrived.elapsed(), responder, async { Ok(()) }).await;
        }
        job.skip(Reason::DryRun);
    }

    let site = Site { is_own: scope.datacenter.is_none() && said.node == own.node, node: said.node, ..Site::default() };
    let before = look_within(LOOK_TIMEOUT, || job.catalog_row(&site.node, kind, &id)).await;
    let held_up = arrived.elapsed();
    let reply = repairer.writer(&agent).relay(call.request).await;
    let verdict = reply.as_ref().map(|it| it.verdict()).ok();
    let is_in_doubt = reply.as_ref().is_err_and(Error::may_have_arrived) && !matches!(before, Ok(None));
    let work = async {
        match is_in_doubt {
            true => job.follow_up_lost_reply(&site, before).await,
            false => job.follow_up_in_catalog(&site, verdict, before).await,
        }
    };
    job.conclude(reply.into(), held_up, responder, work).await;
}

impl Job<'_> {
    /// If the row went, the caller's retry will be a mere repeat, so its links must go now.
    async fn follow_up_lost_reply(&self, site: &Site, before: Result<Option<Instance>, Error>) -> Result<(), Error> {
        self.repairer.note_removal_under_way(&self.subject);
        let (Ok(Some(row)), kind) = (before, self.subject.kind) else { return Ok(()) };
        if self.persist(|| self.catalog_row(&site.node, kind, &row.id)).await?.is_some() {
            return Ok(());
        }
        self.settle_row(site, &row).await
    }

    async fn follow_up_in_catalog(
        &self,
        site: &Site,
        verdict: Option<Verdict>,
        before: Result<Option<Instance>, Error>,
    ) -> Result<(), Error> {
        let Key { kind, id, .. } = &self.subject;
        let row = match (verdict, before) {
            (Some(Verdict::Accepted), Err(error)) => {
                self.repairer.note_removed(&self.subject, false);
                Some(self.repairer.remembered(&self.subject).ok_or(error)?)
            }
            (Some(Verdict::DeadToken), Err(_)) => self.persist(|| self.catalog_row(&site.node, *kind, id)).await?,
            (Some(Verdict::Accepted | Verdict::DeadToken), Ok(row)) => row,
            (Some(Verdict::Unknown), _) => None,
            _ => return Ok(()),
        };
        let Some(row) = row else {
            let removed_here = self.repairer.removed_from(&self.subject).contains(&site.node);
            if removed_here && *kind == Kind::Service && !self.persist(|| self.is_live(site)).await? {
                self.did(Action::AlreadyRemoved);
                self.tell(Answer::Gone);
            }
            return Ok(());
        };
        if verdict == Some(Verdict::Accepted) {
            self.repairer.note_removed(&self.subject, false);
        } else if !self.remove_subject(Removal::in_catalog(site, *kind, &row), true).await?.is_gone() {
            return Ok(());
        }
        self.settle_row(site, &row).await
    }

    async fn settle_row(&self, site: &Site, row: &Instance) -> Result<(), Error> {
        // A live agent restores the row, so its links are still needed.
        if self.subject.kind == Kind::Service && !self.persist(|| self.is_live(site)).await? {
            return self.settle_in_catalog(site, row, false).await;
        }
        self.forget(site, self.subject.kind, row);
        Ok(())
    }

    async fn is_live(&self, site: &Site) -> Result<bool, Error> {
        let catalog = self.catalog();
        let serf = catalog.catalog_checks(&site.node, Some(SERF_HEALTH)).await?;
        // The member list is this datacenter's only.
        let member = match self.subject.scope.datacenter {
            None => self.member_named(&catalog, &site.node).await?,
            Some(_) => None,
        };
        Ok(NodeState::of(&serf, member.map(|it| it.is_alive())) == NodeState::Live)
    }
}
