//! Registers are forwarded as they came, and then noted.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::job::Site;
use super::links::is_link;
use super::look::LOOK_TIMEOUT;
use super::report::Answer;
use super::{Call, Repairer};
use crate::consul::write::{NewCheck, Registration};
use crate::consul::{Token, Verdict};
use crate::model::{Instance, Key, Kind};
use crate::store::{Entry, Fingerprint, Link, Pending, Work};

pub(super) async fn register(repairer: &Repairer, call: Call, site: Site, said: Registration) -> Answer {
    let scope = repairer.scope_of(said.scope.clone(), &call);
    let node = said.node.as_ref().unwrap_or(&site.node);
    let key = |kind: Kind, id| Key::new(&scope, node, kind, id);
    let actor = repairer.actor(&call);
    let services: Vec<Key> = said.services.iter().map(|it| key(Kind::Service, &it.instance.id)).collect();
    let families = said.services.iter().map(|it| key(Kind::Service, it.instance.family_id()));
    let checks = said.checks.iter().map(|it| key(Kind::Check, &it.id));
    let Some(hold) = repairer.hold(services.iter().cloned().chain(families).chain(checks)).await else {
        return Answer::Busy;
    };

    // Even an attempt that fails shows that the client wants the ID again.
    let mut must_flush = false;
    let others = call.members.iter().skip(1).flat_map(|it| services.iter().map(|key| key.on(&it.name)));
    for key in services.iter().cloned().chain(others) {
        must_flush |= repairer.cancel_pending(&key, Some(actor.fingerprint));
    }
    let answer = repairer.forward(&site, call.request).await;
    let accepted = matches!(&answer, Answer::Consul(reply) if reply.verdict() == Verdict::Accepted);
    if accepted || matches!(&answer, Answer::Failed(error) if error.may_have_arrived()) {
        hold.mark_registered();
    }
    if !accepted {
        for key in &services {
            must_flush |= repairer.spare_destination(key, actor.fingerprint);
        }
    } else {
        // With ACLs off Consul has judged no token, so the entry must vouch for none once they are on.
        let is_judged = !repairer.cluster.acls_are_off();
        let is_comeback = matches!(&services[..], [only] if repairer.left_its_agent(only));
        let entry = |instance: Instance, token: Option<Fingerprint>, turns| Entry {
            instance,
            token: token.filter(|_| is_judged),
            at_agent: said.node.is_none(),
            turns,
            registered_at: Timestamp::now(),
            unconfirmed_since: None,
        };
        for (key, new) in services.iter().zip(&said.services) {
            must_flush |= repairer.cancel_pending(key, None);
            let token = repairer.fingerprint(new.token.as_ref()).or(actor.fingerprint);
            repairer.note_registered(key, entry(new.instance.clone(), token, new.turns.clone()));
            if let (Some(_), Some(owner)) = (&said.node, actor.owner) {
                repairer.take_lease(key, owner);
            }
        }
        for new in &said.checks {
            let key = key(Kind::Check, &new.id);
            let turns: BTreeMap<_, _> = new.turn.map(|turn| (new.id.as_str().to_owned(), turn)).into_iter().collect();
            let agent = Some(&site).filter(|_| said.node.is_none());
            match repairer.service_name_of(&key, new, agent, call.token.as_ref()).await {
                Some(name) => repairer
                    .note_registered(&key, entry(Instance::named(new.id.clone(), &name), actor.fingerprint, turns)),
                None => drop(repairer.store.ledger.remove(&key)),
            }
        }
        if said.node.is_none() && repairer.is_local(node) {
            repairer.note_links(&services, &said);
            // After a crash, its old link would make one side that came back alone look like an orphan.
            must_flush |= is_comeback && repairer.store.links.may_have_unwritten_removals();
        }
    }
    if must_flush {
        repairer.store.flush().await;
    }
    answer
}

impl Repairer {
    /// With `only_of`, cancels just a removal that the same token asked for.
    fn cancel_pending(&self, key: &Key, only_of: Option<Option<Fingerprint>>) -> bool {
        let applies = self.store.pending.get(key).is_some_and(|it| only_of.is_none_or(|token| it.is_asked_by(token)));
        if applies {
            self.store.pending.remove(key);
            tracing::info!(node = key.node.as_str(), id = key.id.as_str(), "a register cancelled a pending removal");
        }
        applies
    }

    /// Keeps a proxy's removal that the same token asked for from taking this destination along.
    fn spare_destination(&self, key: &Key, token: Option<Fingerprint>) -> bool {
        let threats = self.store.pending.collect(|other, pending| {
            let names_it = pending.instance.as_ref()?.destination.as_ref()?.id == key.id;
            let is_threat = names_it && pending.work == Work::InstanceAndLinks && other.neighbour(&key.id) == *key;
            (is_threat && pending.is_asked_by(token)).then(|| (other.clone(), pending.clone()))
        });
        for (proxy, pending) in threats.iter().cloned() {
            // The new time tells a delivery under way that this is another record.
            let alone = Pending { work: Work::Instance, recorded_at: Timestamp::now(), ..pending };
            let _replaces = self.store.pending.insert(proxy, alone);
        }
        !threats.is_empty()
    }

    /// The name that ACLs judge a check by: its service's, or none for a node's check.
    async fn service_name_of(
        &self,
        key: &Key,
        check: &NewCheck,
        site: Option<&Site>,
        token: Option<&Token>,
    ) -> Option<String> {
        let Some(service_id) = &check.service_id else { return Some(String::new()) };
        // The ledger is exact for a catalog register, whose service came in the same call or an earlier one.
        let Some(agent) = site.and_then(|it| it.agent.as_ref()) else {
            let entry = self.store.ledger.get(&key.neighbour(service_id));
            return entry.filter(|it| it.token == self.fingerprint(token)).map(|it| it.instance.name);
        };
        if token.is_none() {
            // Nothing will be vouched for, and the entry only keeps the check's interval.
            return Some(String::new());
        }
        let reader = agent.with_token(token.cloned()).in_scope(&key.scope).within(LOOK_TIMEOUT);
        Some(reader.agent_check(&check.id).await.ok()??.name)
    }

    /// Registering one side ends its old links. The watcher finds the ones that still hold.
    fn note_links(&self, keys: &[Key], said: &Registration) {
        let mut changed = said.services.iter().any(|it| it.instance.destination.is_some());
        for key in keys {
            changed |= self.end_links(key);
        }
        if let ([parent, sidecar], [_, key]) = (&said.services[..], keys)
            && is_link(&sidecar.instance, &parent.instance)
        {
            let link = Link { proxy: sidecar.instance.clone(), destination: parent.instance.clone() };
            // At the limit the link goes unwatched, like the instance goes unrecorded.
            let _ = self.store.links.insert(key.clone(), link);
        }
        if changed {
            self.links_changed.notify_one();
        }
    }
}
