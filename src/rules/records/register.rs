//! What a register changes. It is forwarded as it came, and then noted.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use super::{presence, watched_links};
use crate::clock::Moment;
use crate::model::{Instance, Key, Kind, NodeKey};
use crate::rules::intent::Caller;
use crate::rules::policy::{AgentStatus, Policy};
use crate::rules::removal::links::is_link;
use crate::rules::removal::owners;
use crate::rules::restore::definitions::{self, Stated};
use crate::store::{
    Change, Edit, Fingerprint, InstanceState, LedgerEntry, Presence, QueuedRemoval, Record, SeenAt,
    Tables,
};

#[derive(Debug)]
pub struct Register {
    pub caller: Caller,
    /// The client's. `None` on a unix socket.
    pub address: Option<IpAddr>,
    /// It was sent to an agent, as opposed to the catalog.
    pub at_agent: bool,
    /// A nested sidecar comes after its parent, and checks come last.
    pub items: Vec<RegisterItem>,
    pub definitions: Stated,
}

/// One service or check that a register is about.
#[derive(Debug)]
pub struct RegisterItem {
    pub key: Key,
    /// `None` unless the shim is sure that it reads the register as Consul does.
    pub new: Option<NewInstance>,
}

#[derive(Debug)]
pub struct NewInstance {
    pub instance: Instance,
    pub tags: Vec<String>,
    pub token: Option<Fingerprint>,
    pub check_settle_times: BTreeMap<String, Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RegisterOutcome {
    Accepted,
    /// The reply was lost.
    Unknown,
    Failed,
}

impl RegisterItem {
    pub fn undefined(key: Key) -> Self {
        Self { key, new: None }
    }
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
                    .neighbour(&it.new.as_ref()?.instance.destination.as_ref()?.id),
            )
        })
    }
}

/// A register whose namespace is unknown vouches for nothing, and cancels whatever it might be about.
pub fn in_any_scope(tables: &Tables, items: &[RegisterItem]) -> Vec<RegisterItem> {
    let keys = tables.records.scopes().flat_map(|scope| {
        items.iter().map(|item| Key {
            scope: scope.clone(),
            ..item.key.clone()
        })
    });
    keys.filter(|key| tables.records.get(key).is_some())
        .map(RegisterItem::undefined)
        .collect()
}

/// Even an attempt that fails shows that the client wants the ID again. It
/// cancels only what the same token asked for, as Consul may not have judged it.
pub fn before(tables: &Tables, register: &Register) -> Vec<Change> {
    let asked_for = |key: &Key| {
        tables
            .removal(key)
            .filter(|removal| removal.is_asked_by(register.caller.token))
    };
    let mut changes = Vec::new();
    for key in register.keys() {
        changes.extend(asked_for(key).map(|_| Edit::Removal(None).of(key)));
        // It also keeps a queued proxy from taking this destination along.
        for (proxy, _) in tables.proxies_of(key) {
            if let Some(removal) = asked_for(proxy).filter(|removal| removal.takes_links) {
                let alone = QueuedRemoval {
                    takes_links: false,
                    ..removal.clone()
                };
                changes.push(Edit::Removal(Some(alone.into())).of(proxy));
            }
        }
    }
    changes
}

pub fn after(
    policy: &Policy,
    status: &AgentStatus,
    tables: &Tables,
    register: &Register,
    outcome: RegisterOutcome,
    now: Moment,
) -> Vec<Change> {
    let mut changes = Vec::new();
    for RegisterItem { key, new } in register
        .items
        .iter()
        .filter(|_| outcome != RegisterOutcome::Failed)
    {
        let record = tables.record(key);
        changes.extend(record.removal.as_ref().map(|_| Edit::Removal(None).of(key)));
        if key.kind == Kind::Service && register.at_agent {
            // Registering one side ends its old links. The watcher finds the ones that still hold.
            changes.extend(watched_links::end(tables, key));
        }
        if outcome == RegisterOutcome::Accepted && record.ledger.is_some() {
            changes.push(Edit::Ledger(None).of(key));
        }
        // A register whose reply was lost may never have arrived, so it does not end what the ledger vouches for.
        let is_in_doubt = |new: &NewInstance| {
            outcome == RegisterOutcome::Unknown
                && record.ledger.is_some()
                && !record.is_of(&new.instance)
        };
        let new = new.as_ref().filter(|new| !is_in_doubt(new));
        let seen_at = if register.at_agent {
            SeenAt::Agent
        } else {
            SeenAt::Catalog
        };
        changes.extend(new.map(|new| Edit::Instance(new.instance.clone(), seen_at).of(key)));
        if key.kind == Kind::Service {
            changes.extend(new_state(
                key,
                record,
                new.filter(|_| register.at_agent),
                outcome,
                status,
                now,
            ));
        }
        if outcome == RegisterOutcome::Accepted {
            let entry = new.map(|new| ledger_entry(record, new, register, status, now));
            changes.extend(entry.map(|entry| Edit::Ledger(Some(entry)).of(key)));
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
    }
    if let [
        RegisterItem {
            new: Some(parent), ..
        },
        RegisterItem {
            key,
            new: Some(sidecar),
        },
        ..,
    ] = &register.items[..]
        && outcome == RegisterOutcome::Accepted
        && key.is_on_this_agent()
        && is_link(&sidecar.instance, &parent.instance)
    {
        changes.push(Edit::WatchLink(true).of(key));
    }
    if outcome == RegisterOutcome::Accepted {
        changes.extend(definitions::after_register(tables, &register.definitions));
    }
    changes
}

/// After a register the next deregister is no repeat. Only this node keeps a tie to the ID.
fn new_state(
    key: &Key,
    record: &Record,
    at_agent: Option<&NewInstance>,
    outcome: RegisterOutcome,
    status: &AgentStatus,
    now: Moment,
) -> Vec<Change> {
    match (&key.node, at_agent) {
        (NodeKey::Node(_), _) => vec![Edit::State(None).of(key)],
        (NodeKey::ThisAgent, None) => vec![presence::seen_again(key, record.state.as_ref())],
        (NodeKey::ThisAgent, Some(new)) => {
            let was_there =
                record.is_present() && record.state.iter().all(|state| !state.is_presumed);
            let present = InstanceState {
                is_presumed: outcome == RegisterOutcome::Unknown && !was_there,
                ..InstanceState::new(Presence::Present, now, status.own_node.as_ref())
            };
            vec![
                Edit::Tags(new.tags.clone()).of(key),
                Edit::State(Some(present)).of(key),
            ]
        }
    }
}

fn ledger_entry(
    record: &Record,
    new: &NewInstance,
    register: &Register,
    status: &AgentStatus,
    now: Moment,
) -> LedgerEntry {
    let is_same = record
        .instance
        .as_ref()
        .is_some_and(|known| new.instance.describes(known));
    let earlier = record.ledger.as_ref().filter(|_| is_same);
    // An entry can outlast an instance that has left, and one that came around the shim has none.
    let present = record
        .state
        .as_ref()
        .filter(|_| is_same && record.is_present());
    LedgerEntry {
        // With ACLs off Consul has judged no token, so the entry must vouch for none once they are on.
        token: new.token.filter(|_| !status.acls_are_off),
        at_agent: register.at_agent,
        registered_from: register.address,
        check_settle_times: new.check_settle_times.clone(),
        registered_at: now,
        first_registered_at: present.map(|state| {
            earlier
                .and_then(|entry| entry.first_registered_at)
                .unwrap_or(state.since)
        }),
        has_listened: earlier.is_some_and(|entry| entry.has_listened),
        unconfirmed_since: None,
    }
}

#[cfg(test)]
mod tests {
    use super::RegisterOutcome::*;
    use super::*;
    use crate::engine::cases::facts::*;
    use crate::engine::cases::scene::{Scene, instance, key};

    /// What the records of `web` and its proxy `p` have.
    fn parts(tables: &Tables) -> String {
        let mut parts = Vec::new();
        for id in ["web", "p"] {
            let record = tables.record(&key(Here, id));
            parts.extend(
                record
                    .presence()
                    .filter(|_| id == "web")
                    .map(|presence| format!("{presence:?}")),
            );
            parts.extend(record.ledger.as_ref().map(|_| "in the ledger".to_owned()));
            parts.extend(
                record
                    .removal
                    .as_ref()
                    .map(|it| format!("{id} queued{}", if it.takes_links { "" } else { " alone" })),
            );
            parts.extend(record.is_watched_link.then(|| "watched".to_owned()));
        }
        parts.join(", ")
    }

    #[test]
    fn what_a_register_of_web_changes() {
        let (own, stranger) = (Scene::caller(), Caller::default());
        for (facts, caller, is_readable, outcome, expected) in [
            (&[][..], own, true, Accepted, "Present, in the ledger"),
            (&[Queued(Here, "web", &[])], own, true, Failed, ""),
            (
                &[Queued(Here, "web", &[])],
                stranger,
                true,
                Failed,
                "web queued",
            ),
            (
                &[Queued(Here, "web", &[])],
                stranger,
                true,
                Unknown,
                "Present",
            ),
            (
                &[Queued(Here, "p>web", &[])],
                own,
                true,
                Failed,
                "p queued alone",
            ),
            (
                &[Watched("p>web")],
                own,
                true,
                Accepted,
                "Present, in the ledger",
            ),
            (
                &[Saw(Here, "web", Removed)],
                own,
                false,
                Accepted,
                "Vanished",
            ),
            (
                &[CallerRegistered(Here, "web=other")],
                own,
                true,
                Unknown,
                "in the ledger",
            ),
        ] {
            let mut scene = Scene::new(facts);
            let new = NewInstance {
                instance: instance("web"),
                tags: Vec::new(),
                token: caller.token,
                check_settle_times: BTreeMap::new(),
            };
            let item = RegisterItem {
                key: key(Here, "web"),
                new: is_readable.then_some(new),
            };
            let register = Register {
                definitions: Stated::default(),
                caller,
                address: None,
                at_agent: true,
                items: vec![item],
            };
            scene.apply(before(&scene.tables, &register));
            scene.apply(after(
                &scene.policy,
                &scene.status,
                &scene.tables,
                &register,
                outcome,
                Scene::now(),
            ));
            assert_eq!(parts(&scene.tables), expected, "{facts:?} {outcome:?}");
        }
    }
}
