//! What a register changes. It is forwarded as it came, and then noted.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;

use super::history;
use super::intent::Caller;
use super::links::{self, is_link};
use super::owners;
use super::policy::{AgentStatus, Policy};
use crate::model::{Instance, Key, Kind, NodeKey, Scope};
use crate::store::{
    Change, Fingerprint, InstanceState, LedgerEntry, Link, Pending, State, Tables, Work,
};

#[derive(Debug)]
pub struct Register {
    pub caller: Caller,
    /// It was sent to an agent, as opposed to the catalog.
    pub at_agent: bool,
    /// A nested sidecar comes after its parent.
    pub items: Vec<Item>,
}

/// One service or check that a register is about.
#[derive(Debug)]
pub struct Item {
    pub key: Key,
    /// `None` unless the shim is sure that it reads the register as Consul does.
    pub definition: Option<Definition>,
}

#[derive(Debug)]
pub struct Definition {
    pub instance: Instance,
    pub tags: Vec<String>,
    pub token: Option<Fingerprint>,
    pub check_settle_times: BTreeMap<String, Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Accepted,
    /// The reply was lost.
    Unknown,
    Failed,
}

impl Register {
    pub fn keys(&self) -> impl Iterator<Item = &Key> {
        self.items.iter().map(|it| &it.key)
    }

    /// What its proxies name.
    pub fn destinations(&self) -> impl Iterator<Item = Key> {
        self.items.iter().filter_map(|it| {
            Some(
                it.key
                    .neighbour(&it.definition.as_ref()?.instance.destination.as_ref()?.id),
            )
        })
    }
}

/// A register whose namespace is unknown vouches for nothing, and cancels whatever it might be about.
pub fn in_any_scope(tables: &Tables, items: &[Item]) -> Vec<Item> {
    let scopes: BTreeSet<&Scope> = tables
        .pending
        .scopes()
        .chain(tables.ledger.scopes())
        .collect();
    let keys = scopes.into_iter().flat_map(|scope| {
        items.iter().map(|it| Key {
            scope: scope.clone(),
            ..it.key.clone()
        })
    });
    let known =
        keys.filter(|key| tables.pending.get(key).is_some() || tables.ledger.get(key).is_some());
    known
        .map(|key| Item {
            key,
            definition: None,
        })
        .collect()
}

/// Even an attempt that fails shows that the client wants the ID again. It
/// cancels only what the same token asked for, as Consul may not have judged it.
pub fn before(tables: &Tables, register: &Register) -> Vec<Change> {
    let is_own = |pending: &Pending| pending.is_asked_by(register.caller.token);
    let mut changes = Vec::new();
    for Item { key, .. } in &register.items {
        changes.extend(
            tables
                .pending
                .get(key)
                .filter(|it| is_own(it))
                .map(|_| Change::Pending(key.clone(), None)),
        );
        // It also keeps a queued proxy from taking this destination along.
        for (proxy, pending) in tables.pending.indexed_under(key) {
            if is_own(pending) && pending.work == Work::InstanceAndLinks {
                changes.push(Change::Pending(
                    proxy.clone(),
                    Some(Pending {
                        work: Work::Instance,
                        ..pending.clone()
                    }),
                ));
            }
        }
    }
    changes
}

pub fn after(
    (policy, standing, tables): (&Policy, &AgentStatus, &Tables),
    register: &Register,
    outcome: Outcome,
    now: Timestamp,
) -> Vec<Change> {
    let mut changes = Vec::new();
    for Item { key, definition } in register.items.iter().filter(|_| outcome != Outcome::Failed) {
        changes.extend(
            tables
                .pending
                .get(key)
                .map(|_| Change::Pending(key.clone(), None)),
        );
        let instance = definition.as_ref().map(|it| &it.instance);
        if key.kind == Kind::Service {
            changes.extend(new_history(
                tables,
                standing,
                register,
                key,
                definition.as_ref(),
                now,
            ));
            // Registering one side ends its old links. The watcher finds the ones that still hold.
            changes.extend(
                links::end(tables, key)
                    .into_iter()
                    .filter(|_| register.at_agent),
            );
        }
        if outcome != Outcome::Accepted {
            continue;
        }
        let is_same = |known: &Instance| instance.is_some_and(|it| it.describes(known));
        let earlier = tables.ledger.get(key).filter(|it| is_same(&it.instance));
        // The ledger can outlast an instance that has left, and does not have one that came around the shim.
        let present = tables
            .history
            .get(key)
            .filter(|it| it.state == State::Present);
        let seen_at = present
            .filter(|it| it.instance.as_ref().is_some_and(is_same))
            .map(|it| it.since);
        let entry = definition.as_ref().map(|it| LedgerEntry {
            instance: it.instance.clone(),
            // With ACLs off Consul has judged no token, so the entry must vouch for none once they are on.
            token: it.token.filter(|_| !standing.acls_are_off),
            at_agent: register.at_agent,
            check_settle_times: it.check_settle_times.clone(),
            registered_at: now,
            first_registered_at: seen_at
                .map(|at| earlier.and_then(|it| it.first_registered_at).unwrap_or(at)),
            has_listened: earlier.is_some_and(|it| it.has_listened),
            unconfirmed_since: None,
        });
        changes.push(Change::Ledger(key.clone(), entry));
        if !register.at_agent && key.kind == Kind::Service {
            changes.extend(owners::take_lease(
                policy,
                tables,
                key,
                register.caller,
                now,
            ));
        }
    }
    if let [
        Item {
            definition: Some(parent),
            ..
        },
        Item {
            key,
            definition: Some(sidecar),
        },
    ] = &register.items[..]
        && outcome == Outcome::Accepted
        && key.is_on_this_agent()
        && is_link(&sidecar.instance, &parent.instance)
    {
        let link = Link {
            proxy: sidecar.instance.clone(),
            destination: parent.instance.clone(),
        };
        changes.push(Change::Link(key.clone(), Some(link)));
    }
    changes
}

/// A register resets the history, so that the next deregister is no repeat. Only this node's keeps a tie.
fn new_history(
    tables: &Tables,
    standing: &AgentStatus,
    register: &Register,
    key: &Key,
    definition: Option<&Definition>,
    now: Timestamp,
) -> Option<Change> {
    let earlier = tables.history.get(key);
    match (&key.home, definition.filter(|_| register.at_agent)) {
        (NodeKey::Node(_), _) => earlier.map(|_| Change::History(key.clone(), None)),
        (NodeKey::ThisAgent, Some(Definition { instance, tags, .. })) => {
            let present = InstanceState {
                tags: tags.clone(),
                ..history::present(None, instance, standing.own_node.as_ref(), now)
            };
            Some(Change::History(key.clone(), Some(present)))
        }
        (NodeKey::ThisAgent, None) => {
            earlier.map(|_| Change::History(key.clone(), history::seen_again(key, earlier)))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Outcome::*, *};
    use crate::rules::scene::{Scene, instance, key};

    #[test]
    fn what_a_register_of_web_changes() {
        let (own, stranger) = (Scene::caller(), Caller::default());
        for (facts, caller, is_readable, outcome, expected) in [
            (
                "",
                own,
                true,
                Accepted,
                "history web Some(Present), ledger web true",
            ),
            ("web is queued on here", own, true, Failed, "queue web None"),
            ("web is queued on here", stranger, true, Failed, ""),
            (
                "web is queued on here",
                stranger,
                true,
                Unknown,
                "queue web None, history web Some(Present)",
            ),
            (
                "p>web is queued on here",
                own,
                true,
                Failed,
                "queue p Some(Instance)",
            ),
            (
                "p>web is watched",
                own,
                true,
                Accepted,
                "history web Some(Present), link p false, ledger web true",
            ),
            (
                "here saw web removed",
                own,
                false,
                Accepted,
                "history web Some(Vanished), ledger web false",
            ),
        ] {
            let mut scene = Scene::new(facts);
            let definition = Definition {
                instance: instance("web"),
                tags: Vec::new(),
                token: caller.token,
                check_settle_times: BTreeMap::new(),
            };
            let item = Item {
                key: key("here", "web"),
                definition: is_readable.then_some(definition),
            };
            let register = Register {
                caller,
                at_agent: true,
                items: vec![item],
            };
            let mut said = scene.commit(before(&scene.tables, &register));
            said.extend(scene.commit(after(
                (&scene.policy, &scene.standing, &scene.tables),
                &register,
                outcome,
                Scene::now(),
            )));
            assert_eq!(said.join(", "), expected, "{facts} {outcome:?}");
        }
    }
}
