//! Runs the rules against a cluster that is described in a line of text, for each file's table of cases.
//!
//! The nodes are `here`, `live`, `dead` and `k8s`, which is agentless. `p>web` is
//! a proxy for `web`, and `redis-1=redis` is an ID with another name. `web@host` has an address.

mod consul;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;

use self::consul::{member, node_of, parse, wire};
use super::*;
use crate::consul::{Check, Error, NodeState, Verdict};
use crate::model::build::{id, proxy, service};
use crate::model::{Endpoint, Instance, Key, NodeKey, Scope};
use crate::store::{
    Change, Fingerprint, InstanceState, LedgerEntry, Limits, Link, Pending, Proof, State, Tables,
    Work,
};

const NOW: Timestamp = Timestamp::constant(1_000_000, 0);
const A_MINUTE_AGO: Timestamp = Timestamp::constant(1_000_000 - 60, 0);
const TOKEN: Option<Fingerprint> = Some(Fingerprint([1; 16]));

/// Each case is the scene, what starts the repair, and what must come of it.
#[track_caller]
pub fn check(cases: &[(&str, &str, &str)]) {
    for (facts, start, expected) in cases {
        assert_eq!(Scene::new(facts).run(start), *expected, "{facts} | {start}");
    }
}

pub struct Scene {
    pub policy: Policy,
    pub standing: AgentStatus,
    pub tables: Tables,
    /// By node, what its agent has and what the catalog lists.
    agents: BTreeMap<String, Vec<Instance>>,
    catalog: BTreeMap<String, Vec<Instance>>,
    checks: Vec<Check>,
    flags: BTreeSet<String>,
}

impl Locks for Scene {
    fn holds(&self, _: &Key) -> bool {
        true
    }

    fn saw_register(&self, key: &Key) -> bool {
        self.is(&format!("{} is registered meanwhile", key.id.as_str()))
    }

    fn saw_new_proxy(&self, key: &Key) -> bool {
        self.is(&format!("{} gains a proxy meanwhile", key.id.as_str()))
    }
}

pub fn instance(text: &str) -> Instance {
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

pub fn key(node: &str, text: &str) -> Key {
    let home = if node == "here" {
        NodeKey::ThisAgent
    } else {
        NodeKey::Node(node.into())
    };
    Key::new(&Scope::default(), &home, Kind::Service, &instance(text).id)
}

impl Scene {
    pub fn new(facts: &str) -> Self {
        let standing = AgentStatus {
            knows_version: true,
            own_node: Some("here".into()),
            has_fallback_token: true,
            sees_all: true,
            history_is_complete: true,
            agent_is_steady: true,
            ..AgentStatus::default()
        };
        let tables = Tables::new(Limits {
            ledger: 99,
            pending: 99,
            recent: 99,
        });
        let (policy, agents, catalog, checks, flags) = Default::default();
        let mut scene = Self {
            policy,
            standing,
            tables,
            agents,
            catalog,
            checks,
            flags,
        };
        facts.split(", ").for_each(|fact| scene.add(fact));
        scene
    }

    pub fn now() -> Timestamp {
        NOW
    }

    pub fn caller() -> Caller {
        Caller {
            token: TOKEN,
            owner: TOKEN,
            token_is_at_hand: true,
            ..Caller::default()
        }
    }

    /// Applies changes, and describes them.
    pub fn commit(&mut self, changes: Vec<Change>) -> Vec<String> {
        let describe = |change: &Change| match change {
            Change::Pending(key, pending) => {
                format!(
                    "queue {} {:?}",
                    key.id.as_str(),
                    pending.as_ref().map(|it| it.work)
                )
            }
            Change::History(key, record) => {
                format!(
                    "history {} {:?}",
                    key.id.as_str(),
                    record.as_ref().map(|it| it.state)
                )
            }
            Change::Ledger(key, entry) => format!("ledger {} {}", key.id.as_str(), entry.is_some()),
            Change::Link(key, link) => format!("link {} {}", key.id.as_str(), link.is_some()),
            Change::Lease(key, lease) => format!("lease {} {}", key.id.as_str(), lease.is_some()),
            Change::LastAgent(_) => "agent".to_owned(),
        };
        let described = changes.iter().map(describe).collect();
        changes
            .into_iter()
            .for_each(|change| self.tables.apply(change).unwrap());
        described
    }

    fn is(&self, flag: &str) -> bool {
        self.flags.contains(flag)
    }

    fn add(&mut self, fact: &str) {
        let words: Vec<&str> = fact.split(' ').collect();
        let change = match words[..] {
            [node, verb @ ("runs" | "has" | "lists"), ref instances @ ..] => {
                let places = [
                    (&mut self.agents, verb != "lists"),
                    (&mut self.catalog, verb != "has"),
                ];
                for (place, _) in places.into_iter().filter(|(_, applies)| *applies) {
                    place
                        .entry(node.to_owned())
                        .or_default()
                        .extend(instances.iter().map(|it| instance(it)));
                }
                return;
            }
            [node, "saw", text, state] => {
                let state = match state {
                    "present" => State::Present,
                    "vanish" => State::Vanished,
                    "maybe-removed" => State::MaybeRemoved,
                    "leave-the-catalog" => State::RemovedFromCatalog,
                    word => State::Removed {
                        links_done: word == "removed",
                    },
                };
                let (since, instance) = (A_MINUTE_AGO, Some(instance(text)));
                let name = if self.is("here was dead") {
                    "dead"
                } else {
                    node
                };
                Change::History(
                    key(node, text),
                    Some(InstanceState {
                        state,
                        since,
                        instance,
                        node: Some(name.into()),
                        tags: Vec::new(),
                        entitled: Vec::new(),
                    }),
                )
            }
            [
                who @ ("caller" | "another"),
                "registered",
                text,
                "on",
                node,
                ref when @ ..,
            ] => {
                let registered_at = if when.is_empty() {
                    Timestamp::UNIX_EPOCH
                } else {
                    NOW
                };
                let (token, instance, check_settle_times) = (
                    TOKEN.filter(|_| who == "caller"),
                    instance(text),
                    BTreeMap::new(),
                );
                let at_agent = node != "k8s";
                let entry = LedgerEntry {
                    instance,
                    token,
                    at_agent,
                    check_settle_times,
                    registered_at,
                    first_registered_at: None,
                    has_listened: false,
                    unconfirmed_since: None,
                };
                Change::Ledger(key(node, text), Some(entry))
            }
            [text, "is", "queued", "on", node, ref details @ ..] => {
                let has = |word: &str| details.contains(&word);
                let follows = details.last().filter(|_| has("after")).map(|it| id(it));
                let work = if follows.is_some() {
                    Work::Instance
                } else {
                    Work::InstanceAndLinks
                };
                let work = if has("confirm") { Work::Confirm } else { work };
                let work = if has("failing") {
                    Work::FailingCheck
                } else {
                    work
                };
                let recorded_at = if has("now") { NOW } else { A_MINUTE_AGO };
                let pending = Pending {
                    instance: Some(instance(text)),
                    node_id: if has("wiped") { "old" } else { "" }.to_owned(),
                    work: if has("entry") {
                        Work::CatalogEntry
                    } else {
                        work
                    },
                    follows,
                    proof: Proof::Ledger,
                    token: TOKEN,
                    recorded_at: if has("long-ago") {
                        Timestamp::UNIX_EPOCH
                    } else {
                        recorded_at
                    },
                    acknowledged: has("200"),
                    node_was_chosen: has("chosen"),
                    sender: None,
                };
                Change::Pending(key(node, text), Some(pending))
            }
            [text, "is", "failing"] => {
                return self.add(&format!("here has {}", id(text).failing_check().as_str()));
            }
            [text, "is", "watched"] => {
                let proxy = instance(text);
                let destination = instance(proxy.family_id().as_str());
                Change::Link(key("here", text), Some(Link { proxy, destination }))
            }
            [service, "is", status @ ("passing" | "critical")] => {
                let (id, service_id, kind, output) = (
                    format!("service:{service}"),
                    service.into(),
                    "tcp".into(),
                    "ran".into(),
                );
                return self.checks.push(Check {
                    id,
                    service_id,
                    kind,
                    output,
                    status: status.into(),
                    ..Check::default()
                });
            }
            _ => return self.set(fact),
        };
        self.commit(vec![change]);
    }

    fn set(&mut self, flag: &str) {
        match flag {
            "--route-to-owner" => self.policy.route_to_owner = true,
            "--route-catalog" => self.policy.route_catalog = true,
            "--route-copies" => self.policy.route_copies = true,
            "--spare-healthy" => self.policy.spare_healthy = true,
            "--protect-owners" => self.policy.owner_lease = Some(Duration::from_secs(120)),
            "--fallback-trust any" => self.policy.trust = Trust::Any,
            "--catalog-fallback own-node" => {
                self.policy.catalog_fallback = CatalogFallback::OwnNode
            }
            "--catalog-fallback off" => self.policy.catalog_fallback = CatalogFallback::Off,
            "acls are off" => {
                (
                    self.standing.acls_are_off,
                    self.standing.accepts_unknown_ids,
                ) = (true, true)
            }
            "no fallback token" => self.standing.has_fallback_token = false,
            "several agents" => {
                (self.standing.several_agents, self.standing.own_node) = (true, None)
            }
            "the version is unknown" => self.standing.knows_version = false,
            "the token is unexamined" => self.standing.is_token_unexamined = true,
            "a list lacked it" => self.standing.has_list_of_catalog = true,
            "reloading" => self.standing.agent_is_steady = false,
            _ => {}
        }
        self.flags.insert(flag.to_owned());
    }

    fn intent(&self, start: &str) -> Intent {
        let words: Vec<&str> = start.split(' ').collect();
        let (text, node) = (words[1], if words.len() > 2 { words[3] } else { "here" });
        let (mut key, mut caller) = (key(node, text), Self::caller());
        caller.token.take_if(|_| self.is("the caller has no token"));
        caller.gone_before = self.is("the caller had gone").then_some(A_MINUTE_AGO);
        caller.is_scope_unknown = self.is("the scope is unknown");
        let mut site = match member(node) {
            Some(member) if node != "here" => NodeRoute::of_member(&member, &self.standing),
            _ => NodeRoute::this_agent(self.standing.own_node.clone(), String::new()),
        };
        let origin = match words[0] {
            "deregister" => Origin::AgentCall {
                is_forwarded: node != "here",
                also_dead: Vec::new(),
            },
            "deregister-check" => {
                key.kind = Kind::Check;
                Origin::AgentCall {
                    is_forwarded: false,
                    also_dead: Vec::new(),
                }
            }
            "catalog-deregister" => {
                site = NodeRoute::in_catalog(key.home.clone(), node.into(), NodeState::Live);
                Origin::CatalogCall
            }
            "deliver" => {
                caller.token_is_at_hand = false;
                let pending = self.tables.pending.get(&key).unwrap().clone();
                Origin::Queue {
                    pending,
                    saw_return: !self.is("the shim was down"),
                }
            }
            "miss" => {
                let (_, link) = links::watched(&self.tables, &key).next().unwrap();
                key.id = if key.id == link.proxy.id {
                    &link.destination
                } else {
                    &link.proxy
                }
                .id
                .clone();
                Origin::Orphan {
                    link: link.clone(),
                    missing: instance(text),
                }
            }
            reason @ ("not-on-agent" | "not-listening" | "replaced" | "dead-node") => {
                let sign = match reason {
                    "not-on-agent" => Sign::NotOnAgent,
                    "not-listening" => Sign::NotListening(Endpoint::default()),
                    "replaced" => Sign::Replaced(instance("new=web").into()),
                    _ => {
                        site =
                            NodeRoute::in_catalog(key.home.clone(), node.into(), NodeState::Dead);
                        Sign::DeadNode
                    }
                };
                Origin::Zombie {
                    row: instance(text).into(),
                    sign,
                }
            }
            reason => {
                let reasons = [
                    StaleReason::Selected,
                    StaleReason::Linked,
                    StaleReason::Critical,
                    StaleReason::NotOnAgent,
                ];
                let reason = reasons
                    .into_iter()
                    .find(|it| format!("{it:?}") == reason)
                    .unwrap();
                Origin::Command {
                    planned: parse(wire(&instance(text))),
                    reason,
                    sign: None,
                }
            }
        };
        let since = if let Origin::Queue { pending, .. } = &origin {
            pending.recorded_at
        } else {
            A_MINUTE_AGO
        };
        Intent {
            key,
            site,
            origin,
            caller,
            sender: None,
            since,
        }
    }

    /// What was removed and queued, and then the answer and the header, or why the repair waits.
    pub fn run(&mut self, start: &str) -> String {
        let (intent, mut facts, mut progress) =
            (self.intent(start), Facts::default(), Progress::default());
        let (mut said, mut has_given_up) = (Vec::new(), false);
        loop {
            let (policy, standing, tables) = (&self.policy, &self.standing, &self.tables);
            let situation = Situation {
                policy,
                standing,
                intent: &intent,
                facts: &facts,
                tables,
                locks: self,
                now: NOW,
            };
            let removal =
                match if has_given_up { when_giving_up } else { next }(&situation, &mut progress) {
                    Step::Lock(_) => unreachable!(),
                    Step::Read(query, _) => {
                        facts.read.insert(query.clone(), self.read(&query));
                        continue;
                    }
                    Step::Commit(changes, _) => {
                        said.extend(
                            self.commit(changes)
                                .into_iter()
                                .filter(|it| it.starts_with("queue") && !it.ends_with("None")),
                        );
                        continue;
                    }
                    Step::Forward(_) => {
                        let place = intent.site.agent.map_or_else(
                            || Place::Catalog(intent.site.node.clone().unwrap()),
                            Place::Agent,
                        );
                        let outcome = self.send(&Removal {
                            key: intent.key.clone(),
                            place,
                            credential: Credential::Callers,
                            if_unchanged: None,
                        });
                        let outcome = if self.is("the reply is lost") {
                            Err(Error::Timeout(Duration::ZERO))
                        } else {
                            outcome
                        };
                        facts.own_call = Some(match outcome {
                            Ok(()) => Ok(Verdict::Accepted),
                            Err(Error::Unaddressable) => Ok(Verdict::Unaddressable),
                            Err(error) => error.verdict().ok_or(error),
                        });
                        facts.read.retain(|query, _| query.outlasts_a_removal());
                        continue;
                    }
                    Step::Send(removal) => removal,
                    Step::Wait(_) if self.is("it gives up") && !has_given_up => {
                        has_given_up = true;
                        continue;
                    }
                    Step::Wait(pause) => {
                        break said.push(format!("waits: {}", <&str>::from(pause)));
                    }
                    Step::Done => break,
                };
            let outcome = self.send(&removal);
            let (verb, place) = match &removal.place {
                Place::Agent(agent) => ("remove", format!("at {}", node_of(*agent))),
                Place::AgentsReaper(agent) => ("fail", format!("at {}", node_of(*agent))),
                Place::Catalog(node) => ("remove", format!("from {node}")),
            };
            let lent = if removal.credential == Credential::Fallback {
                " with the fallback token"
            } else {
                ""
            };
            said.extend(
                outcome
                    .is_ok()
                    .then(|| format!("{verb} {} {place}{lent}", removal.key.id.as_str())),
            );
            facts.read.retain(|query, _| {
                query.outlasts_a_removal() || matches!(removal.place, Place::Catalog(_))
            });
            facts.sent.insert(removal, outcome);
        }
        said.extend(
            (!matches!(progress.answer, Answer::Consuls))
                .then(|| <&str>::from(&progress.answer).to_owned()),
        );
        said.extend(
            [progress.report.summary()]
                .into_iter()
                .chain(progress.difference.map(str::to_owned)),
        );
        said.extend(progress.report.was_dropped.then(|| "dropped".to_owned()));
        said.retain(|it| !it.is_empty());
        said.join("; ").replace("Some(", "").replace(')', "")
    }
}
