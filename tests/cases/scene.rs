//! The settings and the records that a case's facts describe.

use std::time::Duration;

use super::facts::*;
use crate::clock::Moment;
use crate::model::build::{id, proxy, service};
use crate::model::{Instance, Key, Kind, NodeKey, Scope};
use crate::rules::{AgentStatus, Caller, CatalogFallback, Policy, Trust};
use crate::store::{
    Change, Edit, Fingerprint, InstanceState, Lease, LedgerEntry, Limits, Presence, Proof,
    QueuedRemoval, SeenAt, Stage, Tables,
};

pub const LIMITS: Limits = Limits {
    ledger: 99,
    pending: 99,
    recent: 99,
    definition_bytes: 1 << 20,
};
pub const MINUTE: Duration = Duration::from_secs(60);
pub const TOKEN: Option<Fingerprint> = Some(Fingerprint([1; 16]));

/// For the tables of the rules, which need no Consul.
pub struct Scene {
    pub policy: Policy,
    pub status: AgentStatus,
    pub tables: Tables,
}

impl Scene {
    pub fn new(facts: &[Fact]) -> Self {
        let status = AgentStatus {
            knows_version: true,
            own_node: Some("here".into()),
            acls_are_off: facts.contains(&AclsAreOff),
            accepts_unknown_ids: facts.contains(&AclsAreOff),
            has_fallback_token: !facts.contains(&NoFallbackToken),
            sees_all: true,
            lists_are_whole: true,
            ..AgentStatus::default()
        };
        let mut tables = Tables::new(LIMITS);
        record(facts, &mut tables, Self::caller(), Self::now());
        Self {
            policy: policy(facts),
            status,
            tables,
        }
    }

    pub fn now() -> Moment {
        Moment::default() + 100_000 * MINUTE
    }

    pub fn caller() -> Caller {
        Caller {
            token: TOKEN,
            owner: TOKEN,
            ..Caller::default()
        }
    }

    pub fn apply(&mut self, changes: Vec<Change>) {
        assert_eq!(self.tables.apply(changes), []);
    }
}

pub fn instance(text: &str) -> Instance {
    if let Some(rest) = text.strip_suffix(":80") {
        return Instance {
            port: 80,
            ..instance(rest)
        };
    }
    match (text.split_once('>'), text.split_once('=')) {
        (Some((own, destination)), _) => proxy(own, destination, destination),
        (_, Some((own, name))) => service(own, name),
        _ => {
            let (own, address) = text.split_once('@').unwrap_or((text, ""));
            Instance {
                address: address.into(),
                ..service(own, own)
            }
        }
    }
}

pub fn key(node: Node, text: &str) -> Key {
    let node = match node {
        Here => NodeKey::ThisAgent,
        other => NodeKey::Node(other.name().into()),
    };
    Key::new(&Scope::default(), &node, Kind::Service, &instance(text).id)
}

pub fn policy(facts: &[Fact]) -> Policy {
    let has = |fact: Fact| facts.contains(&fact);
    Policy {
        route_to_owner: has(RouteToOwner),
        route_catalog: has(RouteCatalog),
        route_copies: has(RouteCopies),
        spare_healthy: has(SpareHealthy),
        owner_lease: has(ProtectOwners).then_some(2 * MINUTE),
        trust: if has(TrustAny) {
            Trust::Any
        } else {
            Trust::Registrant
        },
        catalog_fallback: match (has(NoCatalogFallback), has(FallBackOnOwnNode)) {
            (true, _) => CatalogFallback::Off,
            (_, true) => CatalogFallback::OwnNode,
            _ => CatalogFallback::All,
        },
        ..Policy::default()
    }
}

pub fn record(facts: &[Fact], tables: &mut Tables, caller: Caller, now: Moment) {
    let about = |node: Node, text: &str, edit: Edit| {
        vec![
            Edit::Instance(instance(text), SeenAt::Agent).of(&key(node, text)),
            edit.of(&key(node, text)),
        ]
    };
    let saw = |node: Node, text: &str, seen: Seen| {
        let then = if facts.contains(&HereWasDead) {
            Dead
        } else {
            node
        };
        let state = InstanceState {
            was_the_only_one: facts.contains(&HadNoReplica),
            ..InstanceState::new(presence(seen), now - MINUTE, Some(&then.name().into()))
        };
        about(node, text, Edit::State(Some(state)))
    };
    let registered = |node: Node, text: &str, token: Option<Fingerprint>| {
        let entry = LedgerEntry {
            token,
            at_agent: node != K8s,
            check_settle_times: Default::default(),
            registered_at: if facts.contains(&RegistersAreNew) {
                now
            } else {
                Moment::default()
            },
            first_registered_at: None,
            registered_from: None,
            has_listened: false,
            unconfirmed_since: None,
        };
        about(node, text, Edit::Ledger(Some(entry)))
    };
    let lease = |text: &str, owner: Option<Fingerprint>, seconds: u64| {
        let owners = vec![(owner.unwrap(), now - Duration::from_secs(seconds))];
        vec![Change::Lease(
            key(K8s, text).folded(),
            Some(Lease { owners }),
        )]
    };
    for fact in facts {
        let changes = match *fact {
            Saw(node, text, seen) => saw(node, text, seen),
            CallerRegistered(node, text) => registered(node, text, caller.token),
            AnotherRegistered(node, text) => registered(node, text, None),
            Queued(node, text, details) => tables.to_queue(
                &key(node, text),
                Some(&instance(text)),
                removal(details, caller, now),
            ),
            RemovedUnseen(text) => {
                let state = InstanceState::new(presence(Removed), now - MINUTE, None);
                vec![Edit::State(Some(state)).of(&key(Here, text))]
            }
            Watched(text) => [
                saw(Here, instance(text).family_id().as_str(), Present),
                saw(Here, text, Present),
                about(Here, text, Edit::WatchLink(true)),
            ]
            .concat(),
            LeasedByAnother(text, seconds) => lease(text, Some(Fingerprint([9; 16])), seconds),
            LeasedByCaller(text) => lease(text, caller.owner, 0),
            _ => continue,
        };
        assert_eq!(tables.apply(changes), []);
    }
}

fn presence(seen: Seen) -> Presence {
    match seen {
        Present => Presence::Present,
        Vanish => Presence::Vanished,
        MaybeRemoved => Presence::MaybeRemoved,
        LeaveTheCatalog => Presence::RemovedFromCatalog,
        Removed => Presence::Removed { links_done: true },
        Unfinished => Presence::Removed { links_done: false },
    }
}

pub fn removal(details: &[Detail], caller: Caller, now: Moment) -> QueuedRemoval {
    let has = |detail: Detail| details.contains(&detail);
    let follows = details.iter().find_map(|detail| {
        if let After(leader) = detail {
            Some(id(leader))
        } else {
            None
        }
    });
    let stages = [
        (Unconfirmed, Stage::Unconfirmed),
        (WithFailingCheck, Stage::FailingCheck),
        (LeftAgent, Stage::LeftAgent),
        (LeftCatalog, Stage::LeftCatalog),
    ];
    let stage = stages
        .into_iter()
        .find(|(detail, _)| has(*detail))
        .map_or(Stage::Unsent, |(_, stage)| stage);
    QueuedRemoval {
        stage,
        takes_links: has(WithLinks) || stage == Stage::Unsent && follows.is_none(),
        follows,
        removed_links: Vec::new(),
        other_instance: None,
        registered_as: details.iter().find_map(|detail| match detail {
            RegisteredAs(text) => Some(instance(text)),
            _ => None,
        }),
        node_id: if has(BeforeAWipe) { "old" } else { "" }.to_owned(),
        proof: if has(NoProof) {
            Proof::CallersToken
        } else {
            Proof::Ledger
        },
        token: caller.token,
        owner: caller.owner,
        recorded_at: match (has(LongAgo), has(JustNow)) {
            (true, _) => Moment::default(),
            (_, true) => now,
            _ => now - MINUTE,
        },
        acknowledged: has(Got200),
        node_was_chosen: has(NodeWasChosen),
        was_begun: has(Begun),
        met_reload: has(MetReload),
        may_be_cancelled: has(MayBeCancelled),
        sender: None,
    }
}
