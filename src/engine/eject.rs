//! Takes one of the own agent's instances out of traffic, and lets it back in.
//!
//! Neither takes a lock, so no caller waits for them. A register that overtakes one leaves a
//! check that no longer applies, and the ejector's next look takes that away.

use std::net::SocketAddr;
use std::time::Duration;

use super::shared::engine::Engine;
use crate::consul::{Check, Client, Error, ServiceEntry};
use crate::model::{Endpoint, Id, Key, Kind, NodeName, Probe};
use crate::rules::ejection::{ports, verdict};
use crate::rules::reaping::out_of_sync::{NODE_ID_CLASH, has_another_node_id};
use crate::rules::restore::links;
use crate::semaphore::Requester;
use crate::store::departures::{Cause, Departure};
use crate::store::{Durability, Edit, Ejection, EjectionCause};
use crate::telemetry::{EjectionEvent, Event};

/// A call that takes longer is given up on, and made again after another look.
const TIMEOUT: Duration = Duration::from_secs(5);
/// The agent tries a closed port every second, and a second less often for each so many instances that are ejected.
const EJECTED_PER_SECOND: usize = 100;
const ENDS_BEFORE_EXPIRY: Duration = Duration::from_secs(20);

/// What has come of an attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ejected {
    Done,
    /// Consul or the port shows that it is not needed.
    LeftAlone,
    /// A dry run has logged it.
    Pretended,
    /// The look that asked for it is out of date.
    Changed,
}

/// What the log says of an ejection.
#[derive(Clone, Copy, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub(super) enum EjectionOutcome {
    Ejected,
    Readmitted,
    DryRun,
}

impl Engine {
    /// An agent syncs the shim's checks with the shim's token, so one that outlasted it could never end.
    pub fn is_token_expiring(&self) -> bool {
        self.cluster
            .fallback_token_expires_within(ENDS_BEFORE_EXPIRY)
    }

    /// Looks once more, and then adds the check, or replaces the one that the instance has.
    pub async fn eject(
        &self,
        entry: &ServiceEntry,
        cause: &EjectionCause,
        endpoints: &[Endpoint],
    ) -> Result<Ejected, Error> {
        let id = &entry.instance.id;
        let key = Key::watched(&entry.instance.id);
        let token = self.cluster.fallback_token();
        let consul = self.cluster.agent.with_token(token.clone()).within(TIMEOUT);
        let in_catalog = self.checks_in_catalog(&consul, id).await?;
        let Some((_, on_agent)) = consul
            .agent_service_with_checks(id)
            .await?
            .filter(|(found, _)| found.instance == entry.instance)
        else {
            return Ok(Ejected::Changed);
        };
        if !verdict::is_needed(cause, &on_agent, in_catalog.as_deref()) {
            return self.leave_alone(id, &on_agent).await;
        }
        // The port comes last, since an app that is starting may open it at any moment.
        if let EjectionCause::NotListening(address) = cause
            && self.prober.probe(endpoints).await != Probe::Refused
        {
            if self.is_open_in_table(address).await {
                return Ok(Ejected::Changed);
            }
            let forget =
                |tables: &_| ports::forget(tables, address.parse().ok()?, &entry.instance.name);
            self.update(|tables| forget(tables).into_iter().collect());
            return self.leave_alone(id, &on_agent).await;
        }
        if self.policy.get().dry_run {
            self.tell_of_ejection(&key, cause, EjectionOutcome::DryRun);
            return Ok(Ejected::Pretended);
        }

        let earlier = self.read(|tables| tables.record(&key).ejection.clone());
        let mut ejection = Ejection {
            cause: cause.clone(),
            since: earlier.as_ref().map_or(self.now(), |earlier| earlier.since),
            token: self.fingerprint(token.as_ref()),
            is_in_place: false,
            is_suspended: false,
        };
        self.note_ejection(&key, Some(ejection.clone()));
        if earlier.is_none_or(|earlier| earlier.cause != *cause || earlier.is_suspended) {
            self.tell_of_ejection(&key, cause, EjectionOutcome::Ejected);
        }
        self.store.save(Durability::Kill).await;
        let ejected = self.read(|tables| tables.ejected().len());
        let interval = Duration::from_secs((1 + ejected / EJECTED_PER_SECOND) as u64);
        let tcp = match cause {
            EjectionCause::NotListening(address) => Some((address.as_str(), interval)),
            _ => None,
        };
        // A check that is registered again keeps the status that it had.
        let has_passed = |check: &Check| check.is_ejection() && !check.is_critical();
        if on_agent.iter().any(has_passed) {
            self.remove_check_at_agent(&consul, &key).await?;
        }
        consul.add_ejection_check(id, &notes(cause), tcp).await?;
        ejection.is_in_place = true;
        self.note_ejection(&key, Some(ejection));
        Ok(Ejected::Done)
    }

    /// Takes the check away at the agent, and makes sure that the catalog has lost it too.
    pub async fn readmit(&self, id: &Id) -> Result<Ejected, Error> {
        let key = Key::watched(id);
        let check = id.ejection_check();
        let consul = self.cluster.as_the_shim().within(TIMEOUT);
        let ejection = self.read(|tables| tables.record(&key).ejection.clone());
        if let Some(ejection) = &ejection {
            let leaving = Ejection {
                is_in_place: false,
                ..*ejection.clone()
            };
            self.note_ejection(&key, Some(leaving));
        }
        self.remove_check_at_agent(&consul, &key).await?;
        // An agent deletes a check's entry with the token that registered it, which may be dead by now.
        let node = self.node_to_eject_on()?;
        if !consul
            .catalog_checks(&node, Some(check.as_str()))
            .await?
            .is_empty()
        {
            let turns = self.agents.catalog_removals();
            let turn = turns.take(Requester::Shim, 1, TIMEOUT).await;
            let _turn = turn.ok_or(Error::Timeout(TIMEOUT))?;
            consul
                .deregister_in_catalog(&node, Kind::Check, &check)
                .await?
                .confirms_absence()?;
        }
        if let Some(ejection) = ejection.as_ref().filter(|it| !it.is_suspended) {
            self.tell_of_ejection(&key, &ejection.cause, EjectionOutcome::Readmitted);
        }
        let is_held_off = (self.policy.get().dry_run || self.is_token_expiring())
            && self.read(|tables| links::waits_for_partner(tables, &key));
        let suspended = ejection.filter(|_| is_held_off).map(|ejection| Ejection {
            is_in_place: false,
            is_suspended: true,
            ..*ejection
        });
        self.note_ejection(&key, suspended);
        Ok(Ejected::Done)
    }

    /// A repair has added the check with its caller's token. The ejector registers it again with the shim's own.
    pub(super) async fn note_partner_gone(&self, key: &Key) {
        let cause = EjectionCause::PartnerGone;
        let earlier = self.read(|tables| tables.record(key).ejection_in_force().cloned());
        if earlier.is_none_or(|earlier| earlier.cause != cause) {
            self.tell_of_ejection(key, &cause, EjectionOutcome::Ejected);
        }
        self.note_ejection(
            key,
            Some(Ejection {
                cause,
                since: self.now(),
                token: None,
                is_in_place: true,
                is_suspended: false,
            }),
        );
        self.store.save(Durability::Kill).await;
    }

    /// A call with no answer stays on record, since it may yet take away the check of a later ejection.
    async fn remove_check_at_agent(&self, consul: &Client, key: &Key) -> Result<(), Error> {
        let earlier = self.read(|tables| tables.record(key).unanswered_readmit);
        self.apply(vec![Edit::UnansweredReadmit(Some(self.now())).of(key)]);
        let check = key.id.ejection_check();
        let reply = consul.deregister_at_agent(Kind::Check, &check).await;
        if !reply.as_ref().is_err_and(Error::may_have_arrived) {
            self.apply(vec![Edit::UnansweredReadmit(earlier).of(key)]);
        }
        reply?.confirms_absence()
    }

    /// A check that is there from an earlier cause goes.
    async fn leave_alone(&self, id: &Id, on_agent: &[Check]) -> Result<Ejected, Error> {
        let is_on_record = self.read(|tables| tables.record(&Key::watched(id)).ejection.is_some());
        if is_on_record || on_agent.iter().any(Check::is_ejection) {
            self.readmit(id).await?;
        }
        Ok(Ejected::LeftAlone)
    }

    /// `None` if the catalog lacks the instance.
    async fn checks_in_catalog(
        &self,
        consul: &Client,
        id: &Id,
    ) -> Result<Option<Vec<Check>>, Error> {
        let node = self.node_to_eject_on()?;
        let (entries, checks) = tokio::try_join!(
            biased;
            consul.catalog_node(&node, Some(id)),
            consul.catalog_service_checks(&node, id)
        )?;
        let listed = entries.items.first();
        if listed.is_some_and(|listed| has_another_node_id(listed, &self.own_route().node_id)) {
            return Err(Error::Unusable(NODE_ID_CLASH.to_owned()));
        }
        Ok(listed.and_then(|listed| listed.entry(id)).map(|_| checks))
    }

    async fn is_open_in_table(&self, address: &str) -> bool {
        let table = self.prober.listeners().await;
        let address = address.parse::<SocketAddr>();
        table.is_ok_and(|table| address.is_ok_and(|address| table.is_open(address)))
    }

    fn node_to_eject_on(&self) -> Result<NodeName, Error> {
        let unknown = || Error::Unusable("the agent has not said who it is".to_owned());
        self.cluster.own_node().ok_or_else(unknown)
    }

    fn note_ejection(&self, key: &Key, ejection: Option<Ejection>) {
        self.apply(vec![Edit::Ejection(ejection.map(Box::new)).of(key)]);
    }

    pub(super) fn tell_of_ejection(
        &self,
        key: &Key,
        cause: &EjectionCause,
        outcome: EjectionOutcome,
    ) {
        let record = self.read(|tables| tables.record(key).clone());
        let at = self.clock.wall();
        let node = self.name_of(&key.node);
        let reason = <&str>::from(cause);
        let in_history = match outcome {
            EjectionOutcome::Ejected => Some(Cause::Ejected),
            EjectionOutcome::Readmitted => Some(Cause::Readmitted),
            EjectionOutcome::DryRun => None,
        };
        if let Some(cause) = in_history {
            let entry = Departure {
                details: vec![reason.to_owned()],
                ..Departure::new(at, &node, cause)
            };
            self.journal
                .record(entry.of(key, record.instance.as_ref(), &record.tags).into());
        }
        self.journal.record(Event::Ejection(EjectionEvent {
            at,
            outcome: <&str>::from(outcome).into(),
            reason: reason.into(),
            node: node.to_string(),
            id: key.id.as_str().to_owned(),
            service: record
                .instance
                .map(|instance| instance.name)
                .unwrap_or_default(),
        }));
    }
}

/// What an operator reads beside the check in Consul.
pub(super) fn notes(cause: &EjectionCause) -> String {
    match cause {
        EjectionCause::NotListening(address) => format!(
            "not-listening: {address} was open, and now refuses connections. This check goes when the port is open again."
        ),
        EjectionCause::PortTaken => "port-taken: its port closed, and another service has it now. \
            This check goes when the instance is registered again, or that service leaves."
            .to_owned(),
        EjectionCause::PartnerGone => "partner-gone: its sidecar or its destination was deregistered. \
            This check goes when that is registered again. Deregister this check to let it in without."
            .to_owned(),
        EjectionCause::OutOfSync => "out-of-sync: its agent says that it is critical, and cannot tell the catalog. \
            The token that registered it is probably dead. This check goes when its own checks pass."
            .to_owned(),
    }
}
