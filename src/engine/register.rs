//! A register is forwarded as it came, with its instances locked, and then noted.

use bytes::Bytes;
use http::Request;
use tokio::time::timeout;

use super::answer::Answer;
use super::deregister::CallersRequest;
use super::shared::engine::Engine;
use crate::consul::{Error, ServiceEntry, Token, Verdict};
use crate::engine::shared::agents::CROWDED;
use crate::model::{Key, Kind};
use crate::rules::deregister::abandoned::was_known_before;
use crate::rules::records::register::{self, Register, RegisterOutcome};
use crate::rules::{Agent, NodeRoute};
use crate::store::{Change, Durability, Edit};

impl Engine {
    /// Sends a caller's request as it is.
    pub async fn forward(&self, route: &NodeRoute, request: Request<Bytes>) -> Answer {
        match route.agent {
            Some(agent) => self.client(agent).relay(request).await.into(),
            None => Answer::MemberDead,
        }
    }

    /// `complete` fills in what can only be read once Consul has accepted the call.
    pub async fn register<F: Future<Output = Register>>(
        &self,
        route: &NodeRoute,
        CallersRequest { request, token, .. }: CallersRequest,
        mut register: Register,
        complete: impl FnOnce(Register) -> F,
    ) -> Answer {
        let agent = route.agent.filter(|_| register.at_agent);
        if agent.is_some_and(|it| self.agents.callers(it).is_full()) {
            // Repairs do not wait in this line, and must not take the destination meanwhile.
            self.locks.expect_proxy(register.destinations());
        }
        let turn = match self.admit(agent, register.address.into()).await {
            Ok(turn) => turn,
            Err(refusal) => return refusal,
        };
        let locking = self
            .locks
            .lock(register.keys().cloned().chain(register.destinations()));
        let Ok(guard) = timeout(self.lock_timeout.get(), locking).await else {
            return Answer::Busy;
        };
        if self.is_too_late(route, &register, &token).await {
            let id = register.keys().next().map(|key| key.id.as_str());
            tracing::warn!(
                id,
                "a register whose caller had gone was dropped, as it might change a newer instance"
            );
            return Answer::TooLate;
        }
        self.save_register(self.read(|tables| register::before(tables, &register)))
            .await;
        // The agent must not reap the new instance. A failure here is mended after the call.
        let spared = self
            .remove_failing_checks(agent, &register, &token, None)
            .await
            .unwrap_or_default();
        let mut answer = self.forward(route, request).await;
        drop(turn);
        let outcome = match &answer {
            Answer::PassThrough(reply) if reply.verdict() == Verdict::Accepted => {
                RegisterOutcome::Accepted
            }
            Answer::Failed(error) if error.may_have_arrived() => RegisterOutcome::Unknown,
            _ => RegisterOutcome::Failed,
        };
        if outcome != RegisterOutcome::Failed {
            guard.mark_registered(register.keys(), register.destinations());
        } else if let Some(agent) = agent {
            for key in &spared {
                // The old instance must still go. If this fails too, the queued removal is dropped with a warning.
                let consul = self.client_with(token.clone(), agent, &key.scope);
                let _or_logged = consul.add_failing_check(&key.id).await;
            }
        }
        if outcome == RegisterOutcome::Accepted {
            register = complete(register).await;
            // A reload hides checks, and holds up a register until it is over.
            if let Err(error) = self
                .remove_failing_checks(agent, &register, &token, self.cluster.fallback_token())
                .await
            {
                answer = Answer::Failed(error);
            }
        }
        let policy = self.policy.get();
        let status = self.agent_status();
        // A deregister that was abandoned along with this register must still be able to undo it.
        let made_at = register.caller.gone_before.unwrap_or_else(|| self.now());
        let changes = self
            .read(|tables| register::after(&policy, &status, tables, &register, outcome, made_at));
        if register.at_agent && self.needs_a_list_soon(&register, &changes) {
            self.list_is_due.notify_one();
        }
        self.save_register(changes).await;
        answer
    }

    /// The watcher's list shows the links to watch, the ports to watch, and that an ejection is out of date.
    fn needs_a_list_soon(&self, register: &Register, changes: &[Change]) -> bool {
        let changes_a_link =
            |change: &Change| matches!(change, Change::Record(_, Edit::WatchLink(_)));
        let is_ejected = |key: &Key| self.read(|tables| tables.record(key).ejection.is_some());
        let has_ejected_proxy = |key: &Key| {
            self.read(|tables| {
                tables
                    .proxies_of(key)
                    .any(|(_, proxy)| proxy.ejection.is_some())
            })
        };
        let has_new_port = |change: &Change| match change {
            Change::Record(key, Edit::Instance(new, _)) => {
                new.port != 0
                    && self.read(|tables| {
                        !tables.record(key).is_present() || !tables.record(key).is_of(new)
                    })
            }
            _ => false,
        };
        register.destinations().next().is_some()
            || changes.iter().any(changes_a_link)
            || register.keys().any(is_ejected)
            || register.keys().any(has_ejected_proxy)
            || self.agents.upstream().services <= CROWDED && changes.iter().any(has_new_port)
    }

    /// A register whose caller had gone before the shim started must not replace an instance that came after it.
    /// One of checks alone might be about any instance.
    async fn is_too_late(
        &self,
        route: &NodeRoute,
        register: &Register,
        token: &Option<Token>,
    ) -> bool {
        let (Some(started_at), Some(agent)) = (register.caller.gone_before, route.agent) else {
            return false;
        };

        let services: Vec<&Key> = register
            .keys()
            .filter(|it| it.kind == Kind::Service)
            .collect();
        for key in &services {
            let reader = self.reader(token.as_ref(), agent, &key.scope);
            let found = if register.at_agent {
                reader.agent_service(&key.id).await
            } else {
                reader
                    .catalog_entry(&self.name_of(&key.node), &key.id)
                    .await
            };
            let was_known = |entry: ServiceEntry| {
                self.read(|tables| {
                    was_known_before(tables.record(key), &entry.instance, started_at)
                })
            };
            if !found.is_ok_and(|entry| entry.is_none_or(was_known)) {
                return true;
            }
        }
        services.is_empty()
    }

    /// A register keeps an instance's other checks, the one that the shim or `purge` has given it among them.
    /// `spare_token` is tried if the caller's may not remove that, as with a nested sidecar that has its own.
    /// Returns the instances that had such a check.
    async fn remove_failing_checks(
        &self,
        agent: Option<Agent>,
        register: &Register,
        token: &Option<Token>,
        spare_token: Option<Token>,
    ) -> Result<Vec<Key>, Error> {
        let Some(agent) = agent else {
            return Ok(Vec::new());
        };
        let mut spared = Vec::new();
        let services = register
            .keys()
            .filter(|it| it.kind == Kind::Service && it.id.may_be_unaddressable());
        for key in services {
            let check = key.id.failing_check();
            let reader = self.reader(token.as_ref(), agent, &key.scope);
            if reader.agent_check(&check).await?.is_some() {
                let writer = reader.with_any_token(token.iter().chain(&spare_token).cloned());
                writer
                    .deregister_at_agent(Kind::Check, &check)
                    .await?
                    .confirms_absence()?;
                spared.push(key.clone());
            }
        }
        Ok(spared)
    }

    /// A cancellation that was lost would remove a live instance, so it waits for the disk.
    async fn save_register(&self, changes: Vec<Change>) {
        let mut durability = if changes.is_empty() {
            Durability::Later
        } else {
            Durability::Kill
        };
        for change in &changes {
            if let Change::Record(key, Edit::Removal(left)) = change {
                durability = Durability::PowerLoss;
                let node = self.name_of(&key.node);
                let id = key.id.as_str();
                if left.is_none() {
                    tracing::info!(
                        node = node.as_str(),
                        id,
                        "a register cancelled a pending removal"
                    );
                }
            }
        }
        self.update(|_| changes);
        self.store.save(durability).await;
    }
}
