//! One of the concurrent clients. It makes random calls, and keeps the model of its own families.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use super::family::{Caller, Family, MEMBERS, State};
use crate::support::*;

pub const AGENTLESS: &str = "k8s-sync";
/// Few, because an old agent retries each deregister whose token has died, at every sync.
const FAMILIES: usize = 8;
const ODD_PARTS: [&str; 6] = ["plain", "a/b", "a b+c:d", "\"q\"\\", "100%", "服务"];

pub type Tally = BTreeMap<&'static str, usize>;

pub struct World<'a> {
    pub consul: &'a Consul,
    /// The right to write every service and the agentless node.
    pub policy: Value,
    pub powerless: Token,
    /// Goes up before the shim is killed, and again once it is dead.
    pub run: AtomicUsize,
    pub calls: AtomicUsize,
}

pub struct Client<'a> {
    world: &'a World<'a>,
    shim: Api,
    random: fastrand::Rng,
    /// All but the last have been deleted.
    tokens: Vec<Token>,
    pub families: Vec<Family>,
    pub tally: Tally,
}

impl<'a> Client<'a> {
    pub fn new(world: &'a World, shim: Api, seed: u64) -> Self {
        let (random, tokens) = (
            fastrand::Rng::with_seed(seed),
            vec![world.consul.issue(world.policy.clone())],
        );
        Self {
            world,
            shim,
            random,
            tokens,
            families: Vec::new(),
            tally: Tally::new(),
        }
    }

    /// Replaces the families that are in doubt. Returns the IDs that need a replica on another node.
    pub fn renew(&mut self) -> Vec<String> {
        self.families.retain(|it| !it.frozen);
        self.families
            .iter_mut()
            .for_each(|it| drop(it.history.drain(..it.history.len().saturating_sub(12))));
        let mut shared = Vec::new();
        while self.families.len() < FAMILIES {
            let id = format!(
                "{}-{:x}",
                self.random.choice(ODD_PARTS).unwrap(),
                self.random.u64(..)
            );
            let family = Family::new(id, self.random.u8(..4) == 0);
            shared.extend(
                (!family.in_catalog).then(|| self.random.choice(&family.ids).unwrap().clone()),
            );
            self.families.push(family);
        }
        shared
    }

    /// An error is a broken promise.
    pub fn work(&mut self, calls: usize) -> Result<(), String> {
        for _ in 0..calls {
            let open: Vec<usize> = (0..FAMILIES)
                .filter(|it| !self.families[*it].frozen)
                .collect();
            let Some(index) = self.random.choice(open) else {
                break;
            };
            let (mut family, member) = (self.families[index].clone(), self.random.usize(..MEMBERS));
            let just_removed = State::Absent {
                removed_in: Some(self.world.run.load(SeqCst)),
            };
            let outcome = match self.random.u8(..100) {
                0..2 => self.replace_token(),
                2..15 if family.is_present(member) => self.trespass(&mut family, member),
                15..25 if family.is_present(member) => self.race(&mut family, member),
                25..70 if family.is_present(member) => self.deregister(&mut family, member),
                // Elsewhere than on the agent, a repeat that a crash overtakes may rightly find a replica.
                25..35 if family.states[member] == just_removed && family.in_catalog => {
                    self.deregister(&mut family, member)
                }
                _ => self.register(&mut family, member),
            };
            outcome.map_err(|problem| format!("{problem}: {family:#?}"))?;
            if family.frozen {
                // Something is down, and would otherwise freeze every family at once.
                thread::sleep(Duration::from_millis(150));
            }
            self.families[index] = family;
        }
        Ok(())
    }

    fn count(&mut self, what: &'static str) {
        *self.tally.entry(what).or_default() += 1;
        self.world.calls.fetch_add(1, SeqCst);
    }

    fn note(&mut self, what: &'static str) {
        *self.tally.entry(what).or_default() += 1;
    }

    fn caller(&self, token: usize) -> Caller {
        Caller {
            token,
            is_dead: token + 1 < self.tokens.len(),
            run: self.world.run.load(SeqCst),
        }
    }

    fn replace_token(&mut self) -> Result<(), String> {
        self.count("token deletions");
        self.world.consul.revoke(self.tokens.last().unwrap());
        self.tokens
            .push(self.world.consul.issue(self.world.policy.clone()));
        Ok(())
    }

    fn registration(&self, family: &Family, member: usize) -> Message {
        let (path, body) = match family.in_catalog {
            true => (
                "/v1/catalog/register",
                catalog_entry(AGENTLESS, family.body(member)),
            ),
            false => ("/v1/agent/service/register", family.body(member)),
        };
        self.shim
            .token(self.tokens.last().unwrap())
            .request("PUT", path)
            .with_body(body.to_string())
    }

    fn deregistration(&mut self, family: &Family, member: usize, api: &Api) -> Message {
        let body = json!({ "Node": AGENTLESS, "ServiceID": family.ids[member] });
        match family.in_catalog && self.random.bool() {
            true => api
                .request("PUT", "/v1/catalog/deregister")
                .with_body(body.to_string()),
            false => api.deregistration(&family.ids[member]),
        }
    }

    /// The status and the shim's summary. The status is 0 if the shim was down.
    fn send(shim: &Api, request: &Message) -> (u16, String) {
        shim.try_send(request).map_or((0, String::new()), |it| {
            (it.status(), it.summary().to_owned())
        })
    }

    fn register(&mut self, family: &mut Family, member: usize) -> Result<(), String> {
        self.count("registers");
        let Caller { token, run, .. } = self.caller(self.tokens.len() - 1);
        let (status, summary) = Self::send(&self.shim, &self.registration(family, member));
        family.bring_links_back(member, summary == "restored");
        if summary == "restored" {
            self.note("restored");
        }
        family.history.push(format!(
            "run {run}: register {member} with token {token}: {status} {summary}"
        ));
        match status {
            200 => family.states[member] = State::Present { token, run },
            _ if family.is_present(member) => family.frozen = true,
            _ => family.doubt(member),
        }
        Ok(())
    }

    fn deregister(&mut self, family: &mut Family, member: usize) -> Result<(), String> {
        self.count("deregisters");
        let caller = match family.states[member] {
            State::Present { token, .. } if self.random.bool() => self.caller(token),
            _ => self.caller(self.tokens.len() - 1),
        };
        let request =
            self.deregistration(family, member, &self.shim.token(&self.tokens[caller.token]));
        let (status, summary) = Self::send(&self.shim, &request);
        family.history.push(format!(
            "run {}: deregister {member} with token {}: {status} {summary}",
            caller.run, caller.token
        ));
        for word in [
            "linked",
            "catalog",
            "fallback-token",
            "already-removed",
            "queued",
        ] {
            if summary.split(", ").any(|it| it == word) {
                self.note(word);
            }
        }
        // The call may have reached the next run of the shim.
        let caller = self.caller(caller.token);
        match status {
            200 => family.removed(
                caller,
                member,
                !summary.contains("partial") && !summary.contains("skipped"),
            ),
            403 if summary.contains("fallback-trust")
                && family.may_remove(caller, member) == Some(true) =>
            {
                return Err("the registrant was not rescued".into());
            }
            403 if caller.is_dead && !summary.contains("partial") => {}
            _ => {
                family.maybe_removed(member);
                if summary.contains("queued") {
                    family.states[member] = State::Absent { removed_in: None };
                    if self.random.bool() && !caller.is_dead {
                        // A client that wants it after all.
                        family.doubt(member);
                        return self.register(family, member);
                    }
                }
            }
        }
        Ok(())
    }

    /// A deregister with no right to it, which leaves the model as it is.
    fn trespass(&mut self, family: &mut Family, member: usize) -> Result<(), String> {
        self.count("unauthorised calls");
        let token = self
            .random
            .choice(["", "made-up", &self.world.powerless.secret])
            .unwrap();
        let request = self.deregistration(family, member, &self.shim.token(token));
        let (status, summary) = Self::send(&self.shim, &request);
        family.history.push(format!(
            "trespass on {member} with {token:?}: {status} {summary}"
        ));
        if status == 200 || summary.contains("queued") {
            Err("an unauthorised call succeeded".into())
        } else {
            Ok(())
        }
    }

    /// A deregister, and at the same moment a call about a linked member. The outcome must be that of one order or the other.
    fn race(&mut self, family: &mut Family, member: usize) -> Result<(), String> {
        self.count("racing calls");
        self.count("racing calls");
        let (caller, other) = (
            self.caller(self.tokens.len() - 1),
            (member + self.random.usize(1..MEMBERS)) % MEMBERS,
        );
        let removes = family.is_present(other);
        let api = self.shim.token(&self.tokens[caller.token]);
        let first = self.deregistration(family, member, &api);
        let second = if removes {
            self.deregistration(family, other, &api)
        } else {
            self.registration(family, other)
        };
        let (first, second) = thread::scope(|scope| {
            let first = scope.spawn(|| Self::send(&api.keep_alive(), &first));
            let second = Self::send(&api, &second);
            (first.join().unwrap(), second)
        });
        family.history.push(format!(
            "run {}: deregister {member}: {first:?}, racing {other}: {second:?}",
            caller.run
        ));
        let is_clean = |(status, summary): &(u16, String)| {
            *status == 200 && !summary.contains("partial") && !summary.contains("skipped")
        };
        if !is_clean(&first) || !is_clean(&second) {
            (0..MEMBERS).for_each(|member| family.doubt(member));
            return Ok(());
        }
        let apply_second = |it: &mut Family| match removes {
            true => it.removed(caller, other, true),
            false => {
                it.bring_links_back(other, false);
                it.states[other] = State::Present {
                    token: caller.token,
                    run: caller.run,
                }
            }
        };
        let mut reversed = family.clone();
        family.removed(caller, member, true);
        apply_second(family);
        apply_second(&mut reversed);
        reversed.removed(caller, member, true);
        family.or(&reversed);
        Ok(())
    }
}
