//! One restore: its port, its turn and its locks, a last look, and the register.

use std::net::SocketAddr;
use std::time::Duration;

use tokio::time::timeout;

use super::order::{NotRestored, RestoreOrder};
use crate::consul::{Check, Client, Error, NodeState, Replay};
use crate::engine::eject::notes;
use crate::engine::shared::engine::Engine;
use crate::engine::shared::locks::KeyGuard;
use crate::model::{Key, NodeKey, Probe};
use crate::rules::life::endpoints::Machine;
use crate::rules::records::presence;
use crate::rules::restore::occasion::{self, Obstacle};
use crate::rules::{Agent, NodeRoute};
use crate::semaphore::{FairPermit, Requester};
use crate::store::{Definition, EjectionCause, Occasion};

/// A restore keeps its locks until it is answered.
pub(super) const TIMEOUT: Duration = Duration::from_secs(5);

impl Engine {
    /// Ends once Consul has accepted the register. It may be given up on at any point, since its intent is on disk.
    pub async fn restore(&self, order: &RestoreOrder) -> Result<(), NotRestored> {
        let outcome = Box::pin(self.put_back(order)).await;
        self.note_what_held_it(&order.key, &outcome);
        self.tell_of_restore(order, &outcome);
        outcome
    }

    async fn put_back(&self, order: &RestoreOrder) -> Result<(), NotRestored> {
        let definition = self.definition_for(order)?;
        let closed_port = self.look_at_port(order, &definition).await?;
        let route = self.route_for(order, &definition).await?;
        let (_turn, guard) = self.take_turn_to_restore(order, &definition).await?;
        self.give_way_to_a_rest(order)?;

        let definition = self.definition_for(order)?;
        self.confirm_absence(order, &route, &definition).await?;
        let sidecar = self.sidecar_to_restore(order, &route, &definition).await?;
        let is_held = self.policy.get().dry_run;
        match order.occasion {
            // Its ejection would end at once.
            Occasion::Command if is_held && closed_port.is_some() => {
                return Err(NotRestored::NotListening);
            }
            Occasion::Command => {}
            _ if is_held => return Err(NotRestored::DryRun),
            // Its caller is waiting.
            Occasion::Heartbeat => {}
            _ if self.pause_news.is_awaited() => return Err(NotRestored::Busy),
            _ => {}
        }

        let ejection = closed_port.map(|address| {
            (
                notes(&EjectionCause::NotListening(address.clone())),
                address,
            )
        });
        let service = Replay {
            ejection: ejection
                .as_ref()
                .map(|(notes, address)| (&**notes, &**address)),
            ..replay(&definition, &[])?
        };
        let nested = sidecar
            .as_ref()
            .map(|sidecar| replay(sidecar, &[]))
            .transpose()?;
        let keys: Vec<Key> = sidecar
            .iter()
            .chain([&definition])
            .map(|it| order.key.neighbour(&it.instance.id))
            .collect();

        let unanswered_before = self.note_restore_is_sent(order).await;
        guard.mark_registered(
            &keys,
            definition
                .instance
                .destination
                .iter()
                .map(|it| order.key.neighbour(&it.id)),
        );
        let consul = self.writer_for(order, &route);
        let outcome = match route.agent {
            Some(_) => {
                self.register_at_agent(order, &consul, &service, nested.as_ref())
                    .await
            }
            None => consul.register_in_catalog(&service).await,
        };
        if !outcome.as_ref().is_err_and(Error::may_have_arrived) {
            self.note_restore_is_answered(&order.key, unanswered_before);
        }
        outcome?;
        self.note_restored(order, &keys, ejection.map(|(_, address)| address))
            .await;
        Ok(())
    }

    /// The agent may have turned slow while the restore waited for its turn.
    pub(super) fn give_way_to_a_rest(&self, order: &RestoreOrder) -> Result<(), NotRestored> {
        match order.is_paced() && self.pace.is_resting() {
            true => Err(NotRestored::Busy),
            false => Ok(()),
        }
    }

    pub(super) async fn register_at_agent(
        &self,
        order: &RestoreOrder,
        consul: &Client,
        service: &Replay<'_>,
        sidecar: Option<&Replay<'_>>,
    ) -> Result<(), Error> {
        let register = consul.register_at_agent(service, sidecar);
        match order.is_paced() {
            true => self.pace.time(register).await,
            false => register.await,
        }
    }

    fn definition_for(
        &self,
        RestoreOrder { key, occasion, .. }: &RestoreOrder,
    ) -> Result<Definition, NotRestored> {
        self.read(|tables| {
            let definition = tables.definitions.get(key).ok_or(Obstacle::NoDefinition)?;
            if !occasion::holds(tables, key, definition, *occasion, self.now()) {
                return Err(match definition.absence {
                    Some(_) => NotRestored::NotDue,
                    None => NotRestored::AlreadyThere,
                });
            }
            match occasion::obstacle(tables, key, definition) {
                Some(obstacle) => Err(obstacle.into()),
                None => Ok(definition.clone()),
            }
        })
    }

    /// Gives the address and port if that was open and has closed, so that the instance has to start ejected.
    async fn look_at_port(
        &self,
        order: &RestoreOrder,
        definition: &Definition,
    ) -> Result<Option<String>, NotRestored> {
        let key = &order.key;
        let instance = &definition.instance;
        let policy = self.policy.get();
        let ejects = policy.ejects && key.is_watched() && !policy.reaping.excepts(instance);
        if !definition.is_at_agent() || !ejects && !order.occasion.goes_by_the_port() {
            return Ok(None);
        }
        let identity = self.cluster.identity().unwrap_or_default();
        let machine = Machine::of(&identity.address, true, self.agent_is_on_this_host());
        let endpoints = self.read(|tables| {
            let of_proxies = tables
                .proxies_of(key)
                .filter_map(|(_, proxy)| proxy.local_service.as_ref());
            machine.alive_at(instance, of_proxies)
        });
        let probe = match order.occasion.goes_by_the_port() {
            true => self.prober.probe_in_a_crowd(&endpoints).await,
            false => self.prober.probe(&endpoints).await,
        };
        let sockets = self.prober.sockets_at(&endpoints).await;
        self.read(|tables| {
            let is_taken = sockets
                .iter()
                .any(|socket| occasion::is_port_taken(tables, *socket, &instance.name));
            // An app that has returned under a new ID has no need of its old one.
            let has_heir = || {
                order.occasion == Occasion::AppReturned
                    && presence::has_heir(tables, key, instance, machine)
            };
            if order.occasion.goes_by_the_port()
                && (probe != Probe::Accepted || is_taken || has_heir())
            {
                return Err(NotRestored::NotListening);
            }
            let was_open = |socket: &&SocketAddr| {
                tables
                    .ports
                    .get(&Key::of_port(**socket))
                    .is_some_and(|port| port.was_open_for(&instance.name))
            };
            let closed = sockets
                .iter()
                .find(was_open)
                .filter(|_| ejects && probe == Probe::Refused);
            Ok(closed.map(ToString::to_string))
        })
    }

    pub(super) async fn route_for(
        &self,
        order: &RestoreOrder,
        definition: &Definition,
    ) -> Result<NodeRoute, NotRestored> {
        let no_agent = |why: &str| NotRestored::NoAgent(why.to_owned());
        let name = match &order.key.node {
            NodeKey::ThisAgent if self.cluster.several_agents().is_some() => {
                return Err(no_agent("the upstream is several agents"));
            }
            node if !definition.is_at_agent() => {
                return Ok(NodeRoute::in_catalog(
                    node.clone(),
                    self.name_of(node),
                    NodeState::Agentless,
                ));
            }
            NodeKey::ThisAgent => return Ok(self.own_route()),
            NodeKey::Node(name) => name,
        };
        let members = match self.cluster.sees_all() {
            true => self.cluster.members().await?,
            false => self
                .reader_for(order, Agent::Upstream)
                .members()
                .await?
                .into(),
        };
        let member = members
            .named(name)
            .ok_or_else(|| no_agent("its node is not in the member list"))?;
        let route = NodeRoute::of_member(member, &self.agent_status());
        let agent = route.agent.ok_or_else(|| no_agent("its agent is dead"))?;
        match self.reader_for(order, agent).identity_of_this_start().await {
            Ok(identity) if identity.node != *name => Err(no_agent(
                "another agent answers at its node's address; see --agent-port",
            )),
            Err(error) if !error.is_withheld() => Err(error.into()),
            _ => Ok(route),
        }
    }

    pub(super) async fn take_turn_to_restore(
        &self,
        RestoreOrder { key, sender, .. }: &RestoreOrder,
        definition: &Definition,
    ) -> Result<(FairPermit, KeyGuard), NotRestored> {
        let requester = sender
            .as_ref()
            .map_or(Requester::Shim, |sender| sender.address.into());
        let patience = self.lock_timeout.get();
        let turn = self
            .agents
            .restores()
            .take(requester, 1, patience)
            .await
            .ok_or(NotRestored::Busy)?;
        let family = [
            &key.id,
            &key.id.nested_sidecar(),
            definition.instance.family_id(),
        ]
        .map(|id| key.neighbour(id));
        let guard = timeout(patience, self.locks.lock(family))
            .await
            .map_err(|_| NotRestored::Busy)?;
        Ok((turn, guard))
    }

    /// Nothing is restored over an existing ID, which a reload may only be hiding.
    async fn confirm_absence(
        &self,
        order: &RestoreOrder,
        route: &NodeRoute,
        definition: &Definition,
    ) -> Result<(), NotRestored> {
        let key = &order.key;
        let id = &order.key.id;
        let found = match route.agent {
            Some(agent) => self.reader_for(order, agent).agent_service(id).await?,
            None => {
                let catalog = self.reader_for(order, Agent::Upstream);
                catalog.catalog_entry(&self.name_of(&key.node), id).await?
            }
        };
        match (found, route.agent) {
            (Some(entry), _) => {
                self.note_it_is_there(key, definition, &entry);
                Err(NotRestored::AlreadyThere)
            }
            (None, Some(agent)) if !self.is_loaded(agent, key).await => Err(NotRestored::Unloaded),
            (None, _) => Ok(()),
        }
    }

    async fn sidecar_to_restore(
        &self,
        order: &RestoreOrder,
        route: &NodeRoute,
        parent: &Definition,
    ) -> Result<Option<Definition>, Error> {
        let sidecar = self.read(|tables| {
            occasion::sidecar_of(tables, &order.key, parent, order.occasion).cloned()
        });
        let Some((sidecar, agent)) = sidecar.zip(route.agent) else {
            return Ok(None);
        };
        let existing = self
            .reader_for(order, agent)
            .agent_service(&sidecar.instance.id)
            .await?;
        Ok(existing.is_none().then_some(sidecar))
    }

    pub(super) fn reader_for(&self, order: &RestoreOrder, agent: Agent) -> Client {
        self.reader(order.token.as_ref(), agent, &order.key.scope)
            .within(TIMEOUT)
    }

    pub(super) fn writer_for(&self, order: &RestoreOrder, route: &NodeRoute) -> Client {
        let agent = route.agent.unwrap_or(Agent::Upstream);
        self.client_with(order.token.clone(), agent, &order.key.scope)
            .within(TIMEOUT)
    }
}

pub(super) fn replay<'a>(
    definition: &'a Definition,
    running_checks: &'a [Check],
) -> Result<Replay<'a>, Obstacle> {
    Ok(Replay {
        instance: &definition.instance,
        tags: &definition.tags,
        body: definition.body.as_ref().ok_or(Obstacle::NoBody)?,
        only_checks: definition.checks_on_agent.as_deref(),
        maintenance: definition.maintenance.as_deref(),
        ejection: None,
        running_checks,
    })
}
