//! Sets an engine up for a case, starts one repair, and tells what came of it.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use http::Request;
use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::json;
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, sleep};

use super::consul::{Consul, FALLBACK_TOKEN, OwnCall, member, wire};
use super::facts::*;
use super::scene::{self, LIMITS, MINUTE, instance, key};
use super::wiring::{EveryPort, client};
use crate::cluster::Cluster;
use crate::consul::{Grants, NodeState, ServiceEntry, Token};
use crate::engine::repair::Repair;
use crate::engine::{Answer, CallersRequest, Engine, EngineOptions, Wait};
use crate::host::Prober;
use crate::live;
use crate::model::{Endpoint, Key, Probe, Scope};
use crate::rules::records::watched_links;
use crate::rules::{Agent, Caller, Finding, Intent, NodeRoute, Origin};
use crate::store::{Presence, QueuedRemoval, SimulatedDisk};
use crate::telemetry::{Journal, Metrics};

pub type Case<'a> = (&'a [Fact], Start, &'a str);

#[track_caller]
pub fn check(cases: &[Case<'_>]) {
    let wrong = cases.iter().filter_map(|(facts, start, expected)| {
        let said = run(facts, *start).said;
        (said != *expected).then(|| {
            format!("{facts:?}, {start:?}\n  expected {expected:?}\n       got {said:?}\n")
        })
    });
    let wrong = String::from_iter(wrong);
    assert!(wrong.is_empty(), "\n{wrong}");
}

pub struct Ran {
    pub said: String,
    /// What the record of the named ID says in the end.
    pub presence: Option<Presence>,
    pub queued: Vec<QueuedRemoval>,
}

pub fn run(facts: &[Fact], start: Start) -> Ran {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build();
    runtime
        .unwrap()
        .block_on(async { Stage::new(facts).await.play(start).await })
}

struct Stage {
    facts: Vec<Fact>,
    consul: Arc<Mutex<Consul>>,
    engine: Arc<Engine>,
    token: Option<Token>,
    caller: Caller,
}

impl Stage {
    async fn new(facts: &[Fact]) -> Self {
        let (consul, this) = (
            Arc::new(Mutex::new(Consul::new(facts))),
            Arc::new(OnceLock::new()),
        );
        let wires = (facts.to_vec(), consul.clone(), this.clone());
        let dial = move |address: IpAddr| client(address, &wires.0, &wires.1, &wires.2);
        let has_fallback_token = !facts.contains(&NoFallbackToken) && !facts.contains(&AclsAreOff);
        let fallback_token = Token::new(FALLBACK_TOKEN.as_bytes()).filter(|_| has_fallback_token);
        let cluster = Cluster::new(
            dial(Ipv4Addr::LOCALHOST.into()),
            Box::new(dial),
            watch::channel(fallback_token).1,
            None,
        );
        let probe = match (facts.contains(&PortAccepts), facts.contains(&PortIsSilent)) {
            (true, _) => Probe::Accepted,
            (_, true) => Probe::Silent,
            _ => Probe::Refused,
        };
        let began = Instant::now();
        let options = EngineOptions {
            policy: live::Live::new(Arc::new(scene::policy(facts))),
            prober: Prober::new(EveryPort(probe), 1000),
            lock_timeout: live::Live::new(Duration::from_secs(10)),
            wall_clock: Arc::new(move || Timestamp::constant(1_800_000_000, 0) + began.elapsed()),
        };
        let journal = Arc::new(Journal::new(Arc::new(Metrics::new())));
        let engine = Engine::new(
            Arc::new(cluster),
            SimulatedDisk::default().open(LIMITS, || ()),
            journal,
            options,
        );
        this.get_or_init(|| Arc::downgrade(&engine));

        let token = Token::new(b"callers").filter(|_| !facts.contains(&CallerHasNoToken));
        let mut stage = Self {
            facts: facts.to_vec(),
            consul,
            caller: engine.caller(token.as_ref(), &[]),
            engine,
            token,
        };
        stage.get_to_know_the_cluster().await;
        let now = stage.engine.now();
        scene::record(facts, &mut stage.engine.store.tables(), stage.caller, now);
        stage.caller.gone_before = facts.contains(&CallerHadGone).then_some(now - MINUTE);
        stage.caller.is_scope_unknown = facts.contains(&ScopeIsUnknown);
        stage.consul.lock().has_begun = true;
        stage
    }

    async fn get_to_know_the_cluster(&self) {
        let engine = &self.engine;
        engine.identify(None, MINUTE).await.unwrap();
        let grants = Grants {
            agent_read: true,
            node_read: true,
            service_read: true,
            service_write: true,
            every_namespace: true,
            is_estimated: false,
        };
        engine
            .cluster
            .set_fallback_grants(Some(grants).filter(|_| !self.facts.contains(&TokenIsUnexamined)));
        let live = self.route(Live);
        for _ in 0..30 {
            sleep(Duration::from_secs(2)).await;
            engine.list_upstream(&Scope::default()).await.unwrap();
            engine
                .sighting(
                    live.agent.unwrap(),
                    &live.key,
                    &Scope::default(),
                    &instance("web").id,
                )
                .await
                .unwrap();
        }
        if self.facts.contains(&AListLackedIt) {
            self.consul.lock().is_in_a_storm = true;
            let (catalog, unknown) = (engine.client(Agent::Upstream), instance("unknown").id);
            join_all((0..20).map(|_| engine.catalog_ids.lately_lacked(&catalog, &unknown, 0)))
                .await;
            self.consul.lock().is_in_a_storm = false;
        }
    }

    fn route(&self, node: Node) -> NodeRoute {
        match node {
            Here => self.engine.own_route(),
            K8s => NodeRoute::in_catalog(key(K8s, "any").node, "k8s".into(), NodeState::Dead),
            _ => NodeRoute::of_member(
                &serde_json::from_value(member(node)).unwrap(),
                &self.engine.agent_status(),
            ),
        }
    }

    fn intent(&self, node: Node, text: &str, origin: Origin) -> Intent {
        let is_call = matches!(origin, Origin::AgentCall { .. } | Origin::CatalogCall);
        Intent {
            key: key(node, text),
            route: self.route(node),
            origin,
            caller: if is_call {
                self.caller
            } else {
                Caller::default()
            },
            sender: None,
            since: self.engine.now() - if is_call { Duration::ZERO } else { MINUTE },
        }
    }

    async fn play(&self, start: Start) -> Ran {
        let queued_before = self.queued();
        let at_agent = |node: Node| Origin::AgentCall {
            is_forwarded: node != Here,
            also_dead: Vec::new(),
        };
        let suspect = |node: Node, text: &str, finding: Finding| {
            self.intent(node, text, Origin::Suspect(entry(text), finding))
        };
        let in_catalog = |intent: Intent, node: Node, state: NodeState| Intent {
            route: NodeRoute::in_catalog(intent.key.node.clone(), node.name().into(), state),
            ..intent
        };
        let (named, ending) = match start {
            Deregister(node, text) => {
                self.call(self.intent(node, text, at_agent(node)), "agent/service")
                    .await
            }
            DeregisterCheck(text) => {
                let intent = self.intent(Here, text, at_agent(Here));
                self.call(
                    Intent {
                        key: intent.key.check(&intent.key.id),
                        ..intent
                    },
                    "agent/check",
                )
                .await
            }
            DeregisterInCatalog(node, text) => {
                self.call(
                    in_catalog(
                        self.intent(node, text, Origin::CatalogCall),
                        node,
                        NodeState::Live,
                    ),
                    "catalog",
                )
                .await
            }
            Deliver(node, text) => {
                let removal = self
                    .engine
                    .read(|tables| tables.removal(&key(node, text)).unwrap().clone());
                let (since, saw_return) = (removal.recorded_at, !self.facts.contains(&ShimWasDown));
                let intent = self.intent(
                    node,
                    text,
                    Origin::Queue {
                        removal,
                        saw_return,
                    },
                );
                self.attempt(Intent {
                    since,
                    caller: self.caller,
                    ..intent
                })
                .await
            }
            Miss(text) => {
                let orphan = self.engine.read(|tables| {
                    watched_links::partners(tables, &key(Here, text))[0]
                        .0
                        .clone()
                });
                let origin =
                    Origin::Suspect(orphan.clone().into(), Finding::Orphan(vec![instance(text)]));
                self.attempt(self.intent(Here, orphan.id.as_str(), origin))
                    .await
            }
            ReapNotListening(text) => {
                let endpoint = Endpoint {
                    host: "192.0.2.1".into(),
                    port: 80,
                    ..Endpoint::default()
                };
                self.attempt(suspect(Here, text, Finding::NotListening(vec![endpoint])))
                    .await
            }
            ReapReplaced(text) => {
                self.attempt(suspect(
                    Here,
                    text,
                    Finding::Replaced(entry("new=web").into()),
                ))
                .await
            }
            ReapNotOnAgent(text) => self.attempt(suspect(Here, text, Finding::NotOnAgent)).await,
            ReapDeadNode(node, text) => {
                self.attempt(in_catalog(
                    suspect(node, text, Finding::DeadNode),
                    node,
                    NodeState::Dead,
                ))
                .await
            }
            PurgeSelected(text) => self.command(text, Finding::Selected).await,
            PurgeLinked(text) => self.command(text, Finding::Linked).await,
            SweepCritical(text) => self.command(text, Finding::Critical).await,
            SweepNotOnAgent(text) => self.command(text, Finding::NotOnAgent).await,
        };
        let mut said = self.consul.lock().removals.clone();
        for (key, removal) in self
            .queued()
            .into_iter()
            .filter(|queued| !queued_before.contains(queued))
        {
            let links = if removal.takes_links {
                " with links"
            } else {
                ""
            };
            said.push(format!(
                "queue {} {:?}{links}",
                key.id.as_str(),
                removal.stage
            ));
        }
        said.extend(ending.into_iter().filter(|word| !word.is_empty()));
        let (queued, presence) = (
            self.queued(),
            self.engine.read(|tables| tables.record(&named).presence()),
        );
        self.consul.lock().removals.clear();
        sleep(Duration::from_secs(10)).await;
        said.extend(
            self.consul
                .lock()
                .removals
                .iter()
                .map(|removal| format!("later {removal}")),
        );
        Ran {
            said: said.join("; "),
            queued: queued.into_iter().map(|(_, removal)| removal).collect(),
            presence,
        }
    }

    fn queued(&self) -> Vec<(Key, QueuedRemoval)> {
        let mut queued: Vec<_> = self.engine.read(|tables| {
            tables
                .queued()
                .map(|(_, key)| (key.clone(), tables.removal(key).unwrap().clone()))
                .collect()
        });
        queued.sort_by(|(one, _), (other, _)| one.cmp(other));
        queued
    }

    /// It ends with the reply, whatever the repair has left to do.
    async fn call(&self, intent: Intent, endpoint: &str) -> (Key, Vec<String>) {
        let (key, id) = (intent.key.clone(), intent.key.id.as_str());
        let (request, agent) = match intent.origin {
            Origin::CatalogCall => (
                Request::put("/v1/catalog/deregister"),
                Some(Agent::Upstream),
            ),
            _ => (
                Request::put(format!("/v1/{endpoint}/deregister/{id}")),
                intent.route.agent,
            ),
        };
        let body = json!({ "Node": intent.route.name, "ServiceID": id }).to_string();
        let request = request.extension(OwnCall).body(Bytes::from(body)).unwrap();
        let (request, engine) = (
            CallersRequest {
                request,
                token: self.token.clone(),
                agent,
            },
            self.engine.clone(),
        );
        let (responder, answered) = oneshot::channel();
        tokio::spawn(async move { engine.deregister(intent, request, responder).await });
        let outcome = answered.await.unwrap();
        let answer = match outcome.answer {
            Answer::PassThrough(reply) if reply.0.extensions().get::<OwnCall>().is_some() => {
                String::new()
            }
            Answer::Failed(_)
                if agent.is_some()
                    && self
                        .facts
                        .iter()
                        .any(|fact| matches!(fact, AgentIsAway | ReplyIsLost)) =>
            {
                String::new()
            }
            Answer::PassThrough(_) | Answer::Failed(_) => "Failed".to_owned(),
            Answer::Protected(_) => "Protected".to_owned(),
            other => format!("{other:?}"),
        };
        (key, vec![answer, outcome.summary])
    }

    async fn attempt(&self, intent: Intent) -> (Key, Vec<String>) {
        let key = intent.key.clone();
        let mut ending = Vec::from_iter(self.engine.attempt(intent).await.err().map(waits));
        if let Some(repair) = self.engine.journal.recent().pop() {
            let skipped = repair
                .skipped
                .iter()
                .map(|reason| format!("skipped={reason}"));
            ending.push(
                Vec::from_iter(
                    repair
                        .actions
                        .iter()
                        .map(ToString::to_string)
                        .chain(skipped),
                )
                .join(", "),
            );
            ending.extend(repair.dropped.then(|| "dropped".to_owned()));
        }
        (key, ending)
    }

    async fn command(&self, text: &str, finding: Finding) -> (Key, Vec<String>) {
        let repair = Repair::new(
            &self.engine,
            self.intent(Here, text, Origin::Command),
            self.token.clone(),
        );
        let planned = entry(text);
        let outcome = repair
            .attempt(|| repair.carry_out(&planned, &finding))
            .await;
        (
            key(Here, text),
            vec![outcome.map_or_else(waits, |decision| format!("{decision:?}").replace('"', ""))],
        )
    }
}

fn entry(text: &str) -> ServiceEntry {
    serde_json::from_value(wire(&instance(text))).unwrap()
}

fn waits(wait: Wait) -> String {
    format!("waits: {}", format!("{wait:?}").split('(').next().unwrap())
}
