//! `PUT /v1/agent/check/deregister/<id>`.

use tokio::time::Instant;

use super::job::{Job, Site};
use super::remove::Removal;
use super::report::{Answer, Reason};
use super::{Call, Repairer, Responder, answer};
use crate::consul::{Client, Error, Verdict};
use crate::model::{Key, Kind};

pub(super) async fn deregister(
    repairer: &Repairer,
    mut call: Call,
    site: Site,
    agent: Client,
    subject: Key,
    responder: Responder,
) {
    let arrived = Instant::now();
    let mut job = Job::new(repairer, "check", &call, subject);
    job.read_id_as_agent_does(&agent, &mut call.request).await;
    let Some(hold) = repairer.hold([job.subject.clone()]).await else {
        return answer(responder, Answer::Busy);
    };
    job.begin(hold);
    let held_up = arrived.elapsed();
    let reply = repairer.writer(&agent).relay(call.request).await;
    let verdict = reply.as_ref().map(|it| it.verdict()).ok();
    job.conclude(reply.into(), held_up, responder, job.follow_up_check(&site, &agent, verdict)).await;
}

impl Job<'_> {
    /// A check has no links, so there is nothing to look for beforehand.
    async fn follow_up_check(&self, site: &Site, agent: &Client, verdict: Option<Verdict>) -> Result<(), Error> {
        let id = &self.subject.id;
        let on_agent = || self.persist(|| async { self.reader(agent).agent_check(id).await });
        let accepted = match verdict {
            Some(Verdict::Accepted) => true,
            Some(Verdict::Unknown) => false,
            Some(Verdict::DeadToken) => match on_agent().await? {
                Some(check)
                    if self.remove_subject(Removal::at_agent(site, Kind::Check, &check), true).await?.is_gone() =>
                {
                    true
                }
                Some(_) => return Ok(()),
                None => false,
            },
            _ => return Ok(()),
        };
        if !site.node.is_known() {
            self.skip(Reason::OwnNodeUnknown);
            return Ok(());
        }
        let row = self.persist(|| self.catalog_row(&site.node, Kind::Check, id)).await?;
        if let Some(row) = &row
            && on_agent().await?.is_none()
        {
            if accepted {
                self.persist(|| self.clear_row(site, Kind::Check, row)).await?;
            } else if !self.remove_subject(Removal::in_catalog(site, Kind::Check, row), false).await?.is_gone() {
                return Ok(());
            }
        }
        if (accepted || row.is_some()) && !self.repairer.policy.dry_run && !self.is_superseded(&self.subject) {
            self.repairer.store.ledger.remove(&self.subject);
        }
        Ok(())
    }
}
