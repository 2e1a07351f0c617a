//! The one place where the shim removes anything on its own account.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use super::job::{Job, STEP_TIMEOUT, Site};
use super::report::{Action, Answer, Reason};
use super::rescue::Claim;
use crate::consul::{Client, Error, Reply, Token, Verdict};
use crate::model::{Instance, Key, Kind};
use crate::store::Entry;

#[derive(Clone, Copy)]
pub struct Removal<'a> {
    pub site: &'a Site,
    pub kind: Kind,
    pub instance: &'a Instance,
    /// The agent to ask, or `None` for the catalog.
    pub at: Option<&'a Client>,
    /// The instance whose removal takes this one along.
    pub follows: Option<&'a Instance>,
}

#[derive(Debug)]
pub enum Removed {
    /// Consul accepted it, which proves the right to it.
    Yes,
    /// It was gone already, which proves nothing.
    Absent,
    Refused(Box<Reply>),
    Protected(Duration),
    /// The report has the reason.
    Left,
}

impl Removed {
    pub fn is_gone(&self) -> bool {
        matches!(self, Self::Yes | Self::Absent)
    }
}

impl<'a> Removal<'a> {
    pub fn in_catalog(site: &'a Site, kind: Kind, instance: &'a Instance) -> Self {
        Self { site, kind, instance, at: None, follows: None }
    }

    pub fn at_agent(site: &'a Site, kind: Kind, instance: &'a Instance) -> Self {
        Self { at: site.agent.as_ref(), ..Self::in_catalog(site, kind, instance) }
    }

    pub fn following(self, leader: &'a Instance) -> Self {
        Self { follows: Some(leader), ..self }
    }
}

impl Job<'_> {
    pub(super) fn key(&self, site: &Site, kind: Kind, instance: &Instance) -> Key {
        Key::new(&self.subject.scope, &site.node, kind, &instance.id)
    }

    /// Removes with the actor's token, and rescues the call if that is dead.
    pub async fn remove(&self, removal: Removal<'_>) -> Result<Removed, Error> {
        match self.send(removal, self.actor.token.clone()).await? {
            // Only a caller has a token to rescue: background work sends the shim's own.
            Removed::Refused(refusal) if refusal.verdict() == Verdict::DeadToken && self.actor.owner.is_some() => {
                Ok(self.rescue(removal).await?.unwrap_or(Removed::Refused(refusal)))
            }
            removed => Ok(removed),
        }
    }

    /// Removes with the fallback token, if the rule allows. `None` if it does not.
    pub(super) async fn rescue(&self, removal: Removal<'_>) -> Result<Option<Removed>, Error> {
        let allowed = self.repairer.policy.rescue.allows_rescue(&self.claim(removal));
        let token = match self.fallback_token().and_then(|token| allowed.map(|()| token)) {
            Ok(token) => token,
            Err(reason) => {
                self.skip(reason);
                return Ok(None);
            }
        };
        let caller = self.catalog().with_token(self.actor.token.clone());
        if !caller.token_is_dead().await? {
            return Ok(None);
        }
        match self.send(removal, Some(token)).await? {
            Removed::Refused(refusal) => {
                self.skip(Reason::FallbackTokenRefused);
                self.report.lock().error = Some(Error::from(*refusal).to_string());
                Ok(None)
            }
            removed => {
                if removed.is_gone() {
                    self.did(Action::FallbackToken);
                }
                Ok(Some(removed))
            }
        }
    }

    /// Clears the catalog row of something whose removal its agent has accepted.
    pub(super) async fn clear_row(&self, site: &Site, kind: Kind, row: &Instance) -> Result<bool, Error> {
        let removal = Removal::in_catalog(site, kind, row);
        let mut removed = self.send(removal, self.fallback_token().ok().or(self.actor.token.clone())).await?;
        if matches!(removed, Removed::Refused(_)) && self.fallback_token().is_ok() {
            removed = self.send(removal, self.actor.token.clone()).await?;
        }
        if let Removed::Refused(refusal) = &removed {
            self.skip(Reason::RowRefused);
            self.report.lock().error = Some(refusal.to_string());
        }
        Ok(removed.is_gone())
    }

    /// Removes what the caller named, tells it the result, and says whether it is gone.
    /// With `refused`, Consul has already refused the caller's dead token for it.
    pub(super) async fn remove_subject(&self, removal: Removal<'_>, refused: bool) -> Result<Removed, Error> {
        let tried = AtomicBool::new(false);
        let attempt = || async {
            // Time has passed, and the ID may be another instance's by now.
            if tried.swap(true, Relaxed) {
                match self.look_again(removal).await? {
                    None => return Ok(Removed::Absent),
                    Some(found) if found != *removal.instance => return Ok(self.leave(Reason::Changed)),
                    Some(_) => {}
                }
            }
            match refused {
                true => Ok(self.rescue(removal).await?.unwrap_or(Removed::Left)),
                false => self.remove(removal).await,
            }
        };
        let removed = self.persist(attempt).await?;
        match &removed {
            Removed::Yes | Removed::Absent => self.tell(Answer::Gone),
            Removed::Refused(refusal) => self.tell(Answer::Consul(refusal.clone())),
            Removed::Protected(remaining) => self.tell(Answer::Protected(*remaining)),
            Removed::Left => {}
        }
        Ok(removed)
    }

    pub(super) fn claim<'a>(&self, removal: Removal<'a>) -> Claim<'a> {
        let ledger = &self.repairer.store.ledger;
        let entry_of = |kind: Kind, instance: &Instance| ledger.get(&self.key(removal.site, kind, instance));
        let entry = entry_of(removal.kind, removal.instance).or_else(|| self.entry_of_embedded_check(removal));
        Claim {
            token: self.actor.fingerprint,
            instance: removal.instance,
            entry,
            follows: removal.follows.and_then(|it| Some((it, entry_of(Kind::Service, it)?))),
            on_own_node: removal.site.is_own,
        }
    }

    /// A check that was registered inside a service counts as its service's registrant's.
    fn entry_of_embedded_check(&self, removal: Removal<'_>) -> Option<Entry> {
        let (id, site) = (&removal.instance.id, removal.site);
        let key = (removal.kind == Kind::Check).then(|| self.key(site, Kind::Check, removal.instance))?;
        let mut parents = self.repairer.store.ledger.collect(|other, entry| {
            let has_it = entry.turns.contains_key(id.as_str()) && key.neighbour(&other.id) == *other;
            has_it.then(|| entry.clone())
        });
        parents.sort_by_key(|entry| entry.registered_at);
        parents.pop().map(|entry| Entry { instance: Instance::named(id.clone(), &entry.instance.name), ..entry })
    }

    /// The instance, the one that it follows, and what they have in common.
    pub(super) fn keys_of(&self, removal: Removal<'_>) -> Vec<Key> {
        let key = self.key(removal.site, removal.kind, removal.instance);
        let family = (removal.kind == Kind::Service).then(|| removal.instance.family_id());
        let related = family.into_iter().chain(removal.follows.map(|it| &it.id));
        related.map(|id| key.neighbour(id)).chain([key.clone()]).collect()
    }

    async fn look_again(&self, removal: Removal<'_>) -> Result<Option<Instance>, Error> {
        let (id, node) = (&removal.instance.id, &removal.site.node);
        match (removal.kind, removal.at) {
            (Kind::Service, Some(agent)) => Ok(self.look_at(agent, id).await?.0),
            (Kind::Check, Some(agent)) => self.reader(agent).agent_check(id).await,
            (kind, None) => self.catalog_row(node, kind, id).await,
        }
    }

    async fn send(&self, removal: Removal<'_>, token: Option<Token>) -> Result<Removed, Error> {
        let Removal { site, kind, instance, at, follows } = removal;
        let key = self.key(site, kind, instance);
        if instance.is_consuls_own(kind) {
            return Ok(self.leave(Reason::Reserved));
        }
        let Some(_hold) = self.guard(&self.keys_of(removal)).await else {
            return Ok(self.leave(Reason::Changed));
        };
        if let Some(remaining) = self.repairer.lease_of_another(&key, self.actor.owner).filter(|_| at.is_none()) {
            self.skip(Reason::OwnerProtected);
            return Ok(Removed::Protected(remaining));
        }
        let removed = if self.repairer.policy.dry_run {
            self.skip(Reason::DryRun);
            Removed::Yes
        } else {
            let client = at.unwrap_or(&self.repairer.cluster.agent);
            let client = client.with_token(token).in_scope(&key.scope).within(STEP_TIMEOUT);
            // Noted first: if the reply is lost, a repeat must still not reach a namesake.
            let noted = self.repairer.note_removal_under_way(&key);
            let reply = match at {
                Some(_) => client.deregister_at_agent(kind, &instance.id).await,
                None => client.deregister_in_catalog(&site.node, kind, &instance.id).await,
            };
            let removed = self.interpret(reply)?;
            match removed.is_gone() {
                true => self.repairer.note_removed(&key, at.is_some()),
                false if noted => drop(self.repairer.store.recent.remove(&key)),
                false => {}
            }
            removed
        };
        if removed.is_gone() {
            let mut report = self.report.lock();
            report.actions.extend(follows.map(|_| Action::Linked));
            report.actions.extend(at.is_none().then_some(Action::Catalog));
            if !report.removed.contains(&key) {
                report.removed.push(key);
            }
        }
        Ok(removed)
    }

    fn interpret(&self, reply: Result<Reply, Error>) -> Result<Removed, Error> {
        match reply.map(|reply| (reply.verdict(), reply)) {
            Ok((Verdict::Accepted, _)) => Ok(Removed::Yes),
            Ok((Verdict::Unknown, _)) => Ok(Removed::Absent),
            Ok((Verdict::Redirect, _)) | Err(Error::Unaddressable) => Ok(self.leave(Reason::Unaddressable)),
            Ok((Verdict::Trouble, reply)) => Err(reply.into()),
            Ok((_, reply)) => Ok(Removed::Refused(Box::new(reply))),
            // The probe that an ID with a percent sign needs is sent with the same token.
            Err(Error::Refused(reply)) if reply.verdict() != Verdict::Trouble => Ok(Removed::Refused(reply)),
            Err(error) => Err(error),
        }
    }

    pub(super) fn leave(&self, reason: Reason) -> Removed {
        self.skip(reason);
        Removed::Left
    }
}
