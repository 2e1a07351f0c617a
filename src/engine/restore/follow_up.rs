//! What may have to follow a restore: a look at the catalog, a late landing, or a change of token.

use super::order::{NotRestored, RestoreOrder};
use super::put_back::{TIMEOUT, replay};
use crate::consul::{Check, Error, Token};
use crate::engine::shared::engine::Engine;
use crate::model::Key;
use crate::rules::Agent;
use crate::rules::reaping::out_of_sync::{NODE_ID_CLASH, has_another_node_id};
use crate::rules::restore::occasion::{self, Obstacle, Step};
use crate::rules::restore::{absence, definitions};
use crate::store::{Definition, Durability, Occasion, Proof, QueuedRemoval, RestoreStage, Stage};

impl Engine {
    pub fn next_restore_step(&self, key: &Key) -> Option<Step> {
        let status = self.agent_status_in(&key.scope);
        let token = self.cluster.fallback_token();
        let token = self.fingerprint(token.as_ref());
        self.read(|tables| occasion::next_step(tables, key, &status, token, self.now()))
    }

    /// For a step that [`Self::next_restore_step`] has just given.
    pub async fn take_restore_step(&self, key: &Key, step: Step) -> Result<(), NotRestored> {
        let earlier = self
            .definition(key)?
            .restore
            .map(|restore| restore.occasion);
        let order = RestoreOrder {
            key: key.clone(),
            occasion: match step {
                Step::Restore(occasion) => occasion,
                _ => earlier.ok_or(NotRestored::NotDue)?,
            },
            token: self.cluster.fallback_token(),
            sender: None,
        };
        let registers = matches!(step, Step::Restore(_) | Step::RegisterAgain);
        let _alone_while_slow = match registers && order.is_paced() {
            true => self.pace.wait().await,
            false => None,
        };
        match step {
            Step::Restore(_) => self.restore(&order).await,
            Step::Record => self.record_landed(&order).await,
            Step::TakeBack => self.take_back(key).await,
            Step::Verify => Ok(self.verify_restore(&order).await?),
            Step::RegisterAgain => Box::pin(self.register_again(&order)).await,
        }
    }

    /// Does for one instance what the watcher's next list would, for a caller that cannot wait for that.
    pub async fn explain_absence(&self, key: &Key, token: Option<&Token>) -> Result<(), Error> {
        let unexplained = || {
            self.definition(key)
                .ok()
                .filter(|definition| definition.absence.is_none())
        };
        let (Some(_), cursor) = (unexplained(), self.cursor()) else {
            return Ok(());
        };
        let reader = self.reader(token, Agent::Upstream, &key.scope);
        if reader.agent_service(&key.id).await?.is_some() {
            return Ok(());
        }
        if !self.knows_agents_node_id() {
            self.identify(token, TIMEOUT).await?;
        }
        if self.is_loaded(Agent::Upstream, key).await
            && !cursor.saw_activity(key)
            && let Some(definition) = unexplained()
        {
            let changes =
                self.read(|tables| absence::explain(tables, key, &definition, false, self.now()));
            // Only a list can show that an agent with a fixed node ID has been wiped.
            if !changes.iter().any(absence::is_put_down_to_outside) {
                self.apply(changes);
            }
        }
        self.list_is_due.notify_one();
        Ok(())
    }

    /// An agent answers 200 even if it cannot tell the catalog.
    pub async fn verify_restore(&self, order: &RestoreOrder) -> Result<(), Error> {
        let key = &order.key;
        let catalog = self
            .reader_for(order, Agent::Upstream)
            .unhurried_if(order.occasion != Occasion::Command);
        let nodes = catalog
            .catalog_node(&self.name_of(&key.node), Some(&key.id))
            .await?;
        let node = nodes
            .items
            .first()
            .filter(|node| node.entry(&key.id).is_some());
        let node = node.ok_or_else(|| {
            Error::Unusable("the agent has the instance, and the catalog lacks it".to_owned())
        })?;
        if key.is_on_this_agent() && has_another_node_id(node, &self.own_route().node_id) {
            return Err(Error::Unusable(NODE_ID_CLASH.to_owned()));
        }
        self.edit_restore(key, |restore| {
            if restore.stage == RestoreStage::Accepted {
                restore.stage = RestoreStage::Verified;
            }
        });
        Ok(())
    }

    fn definition(&self, key: &Key) -> Result<Definition, Obstacle> {
        self.read(|tables| tables.definitions.get(key).cloned())
            .ok_or(Obstacle::NoDefinition)
    }

    async fn record_landed(&self, order: &RestoreOrder) -> Result<(), NotRestored> {
        let _alone = self
            .take_turn_to_restore(order, &self.definition(&order.key)?)
            .await?;
        if self.next_restore_step(&order.key) == Some(Step::Record) {
            self.note_restored(order, std::slice::from_ref(&order.key), None)
                .await;
            self.tell_of_restore(order, &Ok(()));
        }
        Ok(())
    }

    /// The shim has undone a caller's deregister, so this is the rest of that.
    async fn take_back(&self, key: &Key) -> Result<(), NotRestored> {
        let proof = match self.cluster.acls_are_off() {
            true => Proof::AclsOff,
            false => Proof::Accepted,
        };
        let removal = QueuedRemoval {
            was_begun: true,
            ..QueuedRemoval::new(Stage::Unsent, proof, self.now())
        };
        let instance = self.definition(key)?.instance;
        self.update(|tables| tables.to_queue(key, Some(&instance), removal));
        self.edit_definition(key, |definition| definition.restore = None);
        self.store.save(Durability::PowerLoss).await;
        Ok(())
    }

    /// Its checks keep their status, so that it goes on taking traffic.
    async fn register_again(&self, order: &RestoreOrder) -> Result<(), NotRestored> {
        let key = &order.key;
        let route = self.route_for(order, &self.definition(key)?).await?;
        let _alone = self
            .take_turn_to_restore(order, &self.definition(key)?)
            .await?;
        self.give_way_to_a_rest(order)?;
        if self.next_restore_step(key) != Some(Step::RegisterAgain) || self.policy.get().dry_run {
            return Err(NotRestored::NotDue);
        }
        if let Some(agent) = route.agent {
            let (service, checks) = self
                .as_running(order, agent, self.definition(key)?)
                .await?
                .ok_or(NotRestored::NotDue)?;
            let sidecar = self.read(|tables| {
                occasion::sidecar_of(tables, key, &service, Occasion::AgentRestarted).cloned()
            });
            let sidecar = match sidecar {
                Some(sidecar) => self.as_running(order, agent, sidecar).await?,
                None => None,
            };
            if !self.is_loaded(agent, key).await {
                return Err(NotRestored::Unloaded);
            }
            let nested = sidecar
                .as_ref()
                .map(|(sidecar, checks)| replay(sidecar, checks))
                .transpose()?;
            let consul = self.writer_for(order, &route);
            self.register_at_agent(order, &consul, &replay(&service, &checks)?, nested.as_ref())
                .await?;
        }
        let token = self.borrowed_token(order);
        self.edit_restore(key, |restore| restore.borrowed_token = token);
        Ok(())
    }

    /// The definition with its maintenance as of now, and its checks. `None` unless the agent has that instance.
    async fn as_running(
        &self,
        order: &RestoreOrder,
        agent: Agent,
        definition: Definition,
    ) -> Result<Option<(Definition, Vec<Check>)>, Error> {
        let found = self
            .reader_for(order, agent)
            .agent_service_with_checks(&definition.instance.id)
            .await?;
        let found = found.filter(|(entry, _)| definition.instance.describes(&entry.instance));
        Ok(found.map(|(_, checks)| {
            let updated = definitions::after_checks(&definition, checks.iter(), self.now());
            (updated.unwrap_or(definition), checks)
        }))
    }
}
