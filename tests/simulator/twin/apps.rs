//! The apps of the shim's host: their processes, and the calls that they make one after another.

use std::collections::VecDeque;

use bytes::Bytes;
use fastrand::Rng;
use http::Request;
use serde_json::{Value, json};

use super::judge::{Facts, Name};
use super::script::Deed;
use crate::simulator::world::{AGENTS, World};

pub const EXTERNAL: &str = "external";

/// How something gets to its agent.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Way {
    /// In the play that has one.
    ThroughShim,
    Direct,
    InAFile,
}

#[derive(Clone, Debug)]
pub struct Call {
    pub way: Way,
    path: String,
    body: String,
    /// `None` is the newest.
    token: Option<String>,
    pub gives_up: bool,
}

/// An instance, as the script has left it.
#[derive(Clone, Debug)]
pub struct Member {
    pub id: String,
    pub way: Way,
    pub body: Value,
    pub port: u64,
    pub is_running: bool,
    hangs: bool,
    /// By the app's own count of its calls.
    registered_at: u32,
    deregistered_at: u32,

    token: Option<String>,
}

pub struct App {
    pub service: Member,
    pub sidecar: Option<Member>,
    squatter: Member,
    /// An agentless node has its ID for another service. This says whether a caller may have meant that.
    pub namesake_is_removed: Option<bool>,
    calls_made: u32,
    squats: u32,
    pub calls: VecDeque<Call>,
    pub is_waiting_for_answer: bool,
    /// A tick.
    pub next_call_at: u32,
}

impl Call {
    pub fn registers(&self, member: &Member) -> bool {
        serde_json::from_str::<Value>(&self.body).is_ok_and(|body| body == member.body)
    }

    pub fn deregisters(&self) -> Option<&str> {
        self.path.strip_prefix("/v1/agent/service/deregister/")
    }

    pub fn request(&self, world: &World) -> Request<Bytes> {
        let token = self.token.as_ref().or(world.tokens.last()).unwrap();
        Request::put(&self.path)
            .header("x-consul-token", token)
            .body(self.body.clone().into())
            .unwrap()
    }
}

impl Member {
    fn new(id: String, way: Way, port: u64, more: Value) -> Self {
        let mut body = json!({ "ID": id, "Name": id, "Port": port });
        body.as_object_mut()
            .unwrap()
            .extend(more.as_object().unwrap().clone());
        let registered_at = u32::from(way == Way::InAFile);
        Self {
            id,
            way,
            body,
            port,
            is_running: false,
            hangs: false,
            registered_at,
            deregistered_at: 0,

            token: None,
        }
    }

    pub fn is_removed(&self) -> bool {
        self.deregistered_at > self.registered_at
    }

    pub fn is_alive(&self) -> bool {
        self.is_running && !self.hangs
    }

    /// It sends them for as long as it runs, even if an operator has deregistered it.
    pub fn sends_heartbeats(&self) -> bool {
        self.is_alive() && self.way == Way::ThroughShim && self.body["Check"]["TTL"].is_string()
    }

    fn run(&mut self, world: &mut World, is_running: bool) {
        if self.is_running || is_running {
            world.listen(AGENTS[0], self.port, is_running);
        }
        (self.is_running, self.hangs) = (is_running, false);
    }

    fn facts(&self, link: Option<&Self>, has_acls: bool) -> Facts {
        // The shim cannot see a register that goes around it, and cannot undo a removal without a token that may.
        let is_for_good =
            |link: &Self| has_acls || self.way != Way::ThroughShim || link.is_removed();
        let since = if self.way == Way::ThroughShim {
            self.registered_at
        } else {
            0
        };
        let is_gone = |link: &Self| link.deregistered_at > since && is_for_good(link);
        Facts {
            is_alive: Some(self.is_running).filter(|_| !self.hangs),
            is_removed: self.is_removed(),
            is_link_removed: link.is_some_and(is_gone),

            registered_at: self.registered_at,
        }
    }
}

impl App {
    pub fn new(number: usize, random: &mut Rng) -> Self {
        let (id, port) = (format!("app-{number:02}"), 1000 + 10 * number as u64);
        let check = |random: &mut Rng, may_be_a_ttl: bool| {
            let mut check = match random.u8(..3) {
                0 => return json!({}),
                1 if may_be_a_ttl => json!({ "TTL": "4s" }),
                _ => json!({ "TCP": "", "Interval": "2s" }),
            };
            if random.bool() {
                check["DeregisterCriticalServiceAfter"] = json!("60s");
            }
            json!({ "Check": check })
        };
        let way = random
            .choice([
                Way::InAFile,
                Way::Direct,
                Way::ThroughShim,
                Way::ThroughShim,
                Way::ThroughShim,
            ])
            .unwrap();
        let mut service = Member::new(
            id.clone(),
            way,
            port,
            check(random, way == Way::ThroughShim),
        );
        let mut proxy = check(random, false);
        let sidecar = match random.u8(..4) {
            0 => None,
            1 if way != Way::InAFile => {
                service.body["Connect"] = json!({ "SidecarService": { "Port": port + 1, "Check": { "TCP": "", "Interval": "2s" } } });
                Some(Member::new(
                    format!("{id}-sidecar-proxy"),
                    way,
                    port + 1,
                    proxy,
                ))
            }
            _ => {
                proxy["Kind"] = json!("connect-proxy");
                proxy["Proxy"] =
                    json!({ "DestinationServiceID": id, "DestinationServiceName": id });
                let way = if random.u8(..4) == 0 {
                    Way::Direct
                } else {
                    Way::ThroughShim
                };
                Some(Member::new(format!("{id}-proxy"), way, port + 1, proxy))
            }
        };
        Self {
            squatter: Member::new(format!("{id}-squatter"), Way::ThroughShim, port, json!({})),
            namesake_is_removed: (way == Way::ThroughShim && random.bool()).then_some(false),
            service,
            sidecar,
            calls_made: 1,
            squats: 0,
            calls: VecDeque::new(),
            is_waiting_for_answer: false,
            next_call_at: 0,
        }
    }

    pub fn is_nested(&self) -> bool {
        self.service.body["Connect"].is_object()
    }

    /// The shim cannot tell the squatter from a second name of the app's own process.
    pub fn shares_its_port(&self) -> bool {
        self.squatter.is_running && (self.squats > 1 || self.service.way != Way::ThroughShim)
    }

    /// The squatter has the port, and has yet to be registered.
    pub fn awaits_a_squatter(&self) -> bool {
        self.calls.iter().any(|call| call.registers(&self.squatter))
    }

    pub fn members(&self) -> impl Iterator<Item = &Member> {
        self.sidecar.iter().chain([&self.service, &self.squatter])
    }

    pub fn act(&mut self, deed: Deed, world: &mut World) {
        match deed {
            Deed::Start => self.start(world),
            Deed::StartSidecar if self.is_nested() => self.start(world),
            Deed::Restart => {
                self.service.run(world, false);
                self.deregister(|app| &mut app.service, None, false);
                self.start(world);
            }
            Deed::Stop {
                gives_up,
                uses_old_token,
            } => {
                self.service.run(world, false);
                let token = self.service.token.clone().filter(|_| uses_old_token);
                self.deregister(|app| &mut app.service, token, gives_up);
                self.namesake_is_removed = self.namesake_is_removed.map(|_| true);
            }
            Deed::Withdraw if self.service.registered_at > 0 => {
                self.deregister(|app| &mut app.service, None, false)
            }
            Deed::Kill => self.service.run(world, false),
            Deed::Resume if self.service.registered_at > self.service.deregistered_at => {
                self.take_the_port(world)
            }
            Deed::Hang if self.service.is_running => {
                self.service.hangs = true;
                world.consul.agents[0].hung.insert(self.service.port);
            }
            // In the model, a TTL passes for as long as its port is open.
            Deed::Squat
                if !self.service.is_running && self.service.body["Check"]["TTL"].is_null() =>
            {
                self.squats += u32::from(!self.squatter.is_running);
                self.squatter.run(world, true);
                self.register(|app| &mut app.squatter, world);
            }
            Deed::StartSidecar | Deed::StopSidecar | Deed::KillSidecar
                if self.sidecar.is_some() =>
            {
                self.sidecar()
                    .run(world, matches!(deed, Deed::StartSidecar));
                match deed {
                    Deed::StartSidecar => self.register(Self::sidecar, world),
                    Deed::StopSidecar => self.deregister(Self::sidecar, None, false),
                    _ => {}
                }
            }
            _ => {}
        }
    }

    fn sidecar(&mut self) -> &mut Member {
        self.sidecar.as_mut().unwrap()
    }

    fn start(&mut self, world: &mut World) {
        self.take_the_port(world);
        self.register(|app| &mut app.service, world);
        if self.is_nested() {
            self.sidecar().run(world, true);
            self.sidecar().registered_at = self.calls_made;
        }
    }

    pub fn take_the_port(&mut self, world: &mut World) {
        if self.squatter.is_running {
            self.squatter.run(world, false);
            self.deregister(|app| &mut app.squatter, None, false);
        }
        self.service.run(world, true);
    }

    fn register(&mut self, member: fn(&mut Self) -> &mut Member, world: &World) {
        let path = "/v1/agent/service/register".to_owned();
        let (way, body) = (member(self).way, member(self).body.to_string());
        if way != Way::InAFile {
            self.calls_made += 1;
            member(self).registered_at = self.calls_made;
            member(self).token = world.tokens.last().cloned();
            self.calls.push_back(Call {
                way,
                path,
                body,
                token: None,
                gives_up: false,
            });
        }
    }

    fn deregister(
        &mut self,
        member: fn(&mut Self) -> &mut Member,
        token: Option<String>,
        gives_up: bool,
    ) {
        let (way, path) = (
            member(self).way,
            format!("/v1/agent/service/deregister/{}", member(self).id),
        );
        if way != Way::InAFile {
            self.calls_made += 1;
            member(self).deregistered_at = self.calls_made;
            self.calls.push_back(Call {
                way,
                path,
                body: String::new(),
                token,
                gives_up,
            });
        }
    }

    /// An operator's call at the agent itself.
    pub fn withdraw_around_the_shim(&mut self) {
        self.deregister(|app| &mut app.service, None, false);
        if let Some(call) = self.calls.back_mut() {
            call.way = Way::Direct;
        }
    }

    pub fn facts(&self, has_acls: bool) -> Vec<(Name, Facts)> {
        let here =
            |member: &Member, link| ((AGENTS[0], member.id.clone()), member.facts(link, has_acls));
        let namesake = |is_link_removed| Facts {
            is_alive: Some(true),
            is_link_removed,
            ..Facts::default()
        };
        [
            here(&self.service, self.sidecar.as_ref()),
            here(&self.squatter, None),
        ]
        .into_iter()
        .chain(
            self.sidecar
                .iter()
                .map(|sidecar| here(sidecar, Some(&self.service))),
        )
        .chain(
            self.namesake_is_removed
                .map(|it| ((EXTERNAL, self.service.id.clone()), namesake(it))),
        )
        .collect()
    }
}
