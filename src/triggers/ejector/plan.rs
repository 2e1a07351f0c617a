//! Compares what should be ejected with what is, going by one look at the ports and one at the checks.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::time::Instant;

use super::checks::AgentChecks;
use crate::clock::Moment;
use crate::consul::{Check, ServiceEntry};
use crate::model::{Id, Key};
use crate::rules::ejection::ports::{self, PortState};
use crate::rules::ejection::verdict::{self, Facts};
use crate::rules::life::absence::SETTLES_IN;
use crate::rules::life::settling;
use crate::rules::reaping::suspects::case_twins;
use crate::rules::restore::links;
use crate::rules::{AgentStatus, Policy};
use crate::safeguard::Safeguard;
use crate::store::{Change, Edit, EjectionCause, Fingerprint, Presence, Record, Tables};
use crate::triggers::ports::Ports;

/// For this long after the shim has given up on removing its check, that call explains a check that is missing.
const LATE_READMIT_WITHIN: Duration = Duration::from_secs(60);

pub(super) struct Looks<'a> {
    pub ports: &'a Ports,
    pub checks: &'a AgentChecks,
    /// The instances beyond the host's table whose ports have refused the reaper's probes.
    pub refusing: &'a BTreeSet<Id>,
    /// Whether the list of checks is from after the last attempt for this instance.
    pub has_current_checks: &'a dyn Fn(&Id) -> bool,
    /// Since which list of checks each ejected instance has lacked its check.
    pub lacking_since: &'a BTreeMap<Id, Instant>,
    pub policy: &'a Policy,
    pub is_token_expiring: bool,
    pub status: &'a AgentStatus,
    pub token: Option<Fingerprint>,
    pub now: Moment,
}

#[derive(Default)]
pub(super) struct Plan {
    /// By instance, why it is to be ejected, or `None` if it is to be let back in.
    pub steps: BTreeMap<Id, Option<EjectionCause>>,
    pub changes: Vec<Change>,
    /// For the next plan.
    pub lacking_since: BTreeMap<Id, Instant>,
}

impl Looks<'_> {
    pub fn plan(&self, tables: &Tables) -> Plan {
        let listed = &self.ports.instances.listed.entries;
        let mut plan = Plan::default();
        let on_record: BTreeSet<&Id> = tables.with_an_ejection().map(|key| &key.id).collect();
        let is_in_question = |id: &Id| {
            !matches!(
                self.ports.state_of(id),
                PortState::Open | PortState::NeverOpen
            ) || on_record.contains(id)
                || self.refusing.contains(id)
                || self
                    .checks
                    .of(id)
                    .iter()
                    .any(|check| check.is_critical() || check.is_ejection())
        };
        let twins = LazyCell::new(|| case_twins(listed.keys()));
        for (id, entry) in listed.iter().filter(|(id, _)| is_in_question(id)) {
            // The catalog has one entry for IDs that differ only in case, which a live one may need.
            let may_eject = self.policy.ejects
                && !self.policy.reaping.excepts(&entry.instance)
                && !twins.contains(&id.folded());
            let cause = may_eject.then(|| self.cause(tables, entry)).flatten();
            self.compare(tables, entry, cause, &mut plan);
        }
        // An agent removes a service's checks with it.
        for key in tables
            .with_an_ejection()
            .filter(|key| !listed.contains_key(&key.id))
        {
            // A repair may have ejected it since the list, when a reload brought it back.
            let is_contested = self.ports.instances.listed.cursor.saw_activity(key);
            if !is_contested
                && !tables
                    .record(key)
                    .presence()
                    .is_some_and(Presence::may_be_there)
            {
                plan.changes.push(Edit::Ejection(None).of(key));
            }
        }
        plan
    }

    fn cause(&self, tables: &Tables, entry: &ServiceEntry) -> Option<EjectionCause> {
        let id = &entry.instance.id;
        let key = Key::watched(&entry.instance.id);
        let record = tables.record(&key);
        let checks = self.checks.of(id);
        if links::waits_for_partner(tables, &key) {
            return Some(EjectionCause::PartnerGone);
        }
        let first_registered = record
            .ledger
            .as_ref()
            .and_then(|entry| entry.first_registered_at);
        let first_listed = record.state.as_ref().map(|state| state.since);
        verdict::cause(&Facts {
            port: &self
                .probed(id, record)
                .unwrap_or_else(|| self.ports.state_of(id).clone()),
            checks,
            settle_times: &settling::settle_times(tables, &key, checks),
            registered_at: first_registered.or(first_listed).unwrap_or(self.now),
            critical_for: self
                .checks
                .critical_for(id)
                .filter(|_| !self.status.acls_are_off),
            current: record
                .ejection
                .as_ref()
                .map(|ejection| &ejection.cause)
                .filter(|cause| **cause != EjectionCause::PartnerGone),
            now: self.now,
        })
    }

    /// Beyond the host's table the reaper's probes start an ejection, and the agent's own end it.
    fn probed(&self, id: &Id, record: &Record) -> Option<PortState> {
        let is_probed = self.policy.reaping.dead_after.is_some()
            && *self.ports.state_of(id) == PortState::NeverOpen;
        let reachable = self
            .ports
            .instances
            .with_port
            .get(id)
            .filter(|_| is_probed)?;
        let address = reachable.endpoints.first()?.to_string();
        let since = match &record.ejection {
            Some(ejection) if ejection.cause == EjectionCause::NotListening(address.clone()) => {
                ejection.since
            }
            _ => self.refusing.contains(id).then_some(self.now)?,
        };
        Some(PortState::Closed { address, since })
    }

    /// An operator has taken it away, or a register around the shim has replaced all checks.
    /// One list proves nothing, since a reload brings the checks back after their services.
    fn has_lost_its_check(&self, id: &Id, plan: &mut Plan) -> bool {
        let Some(asked_at) = self.checks.asked_at else {
            return false;
        };
        let since = self.lacking_since.get(id).copied().unwrap_or(asked_at);
        plan.lacking_since.insert(id.clone(), since);
        asked_at - since >= SETTLES_IN
    }

    fn compare(
        &self,
        tables: &Tables,
        entry: &ServiceEntry,
        cause: Option<EjectionCause>,
        plan: &mut Plan,
    ) {
        let id = &entry.instance.id;
        let key = Key::watched(id);
        let record = tables.record(&key);
        let ejection = record.ejection_in_force();
        let is_suspended = record.ejection.is_some() && ejection.is_none();
        if is_suspended && cause != Some(EjectionCause::PartnerGone) {
            plan.changes.push(Edit::Ejection(None).of(&key));
        }
        let is_current = (self.has_current_checks)(id);
        let check: Option<&Check> = self.checks.of(id).iter().find(|check| check.is_ejection());
        let is_ejected = ejection.is_some() || is_current && check.is_some();
        // A dry run ends what an earlier run has begun, since nothing else would.
        let is_held_off = self.is_token_expiring || self.policy.dry_run && is_ejected;
        let cause = cause.filter(|_| !is_held_off);
        let Some(cause) = cause else {
            plan.steps
                .extend((is_ejected && Safeguard::Readmit.is_on()).then(|| (id.clone(), None)));
            return;
        };
        let is_recorded = ejection.is_some_and(|ejection| {
            // The agent syncs a check with the token that registered it, so a new token registers it again.
            ejection.cause == cause && ejection.is_in_place && ejection.token == self.token
        });
        let taken_at = self
            .ports
            .taken_at
            .get(id)
            .filter(|_| cause == EjectionCause::PortTaken);
        let may_be_own_doing = record
            .unanswered_readmit
            .is_some_and(|sent_at| sent_at.age(self.now) < LATE_READMIT_WITHIN);
        let ends_with_its_check =
            (taken_at.is_some() || cause == EjectionCause::PartnerGone) && !may_be_own_doing;
        match check {
            _ if is_recorded && !is_current => {}
            Some(check) if is_recorded && check.is_critical() => {}
            // It may only be unloaded.
            None if is_recorded && !self.status.agent_is_steady => {}
            None if is_recorded && ends_with_its_check => {
                if !self.has_lost_its_check(id, plan) {
                    return;
                }
                match taken_at {
                    Some(address) => plan.changes.extend(ports::reinstate(
                        tables,
                        *address,
                        &entry.instance.name,
                    )),
                    None => drop(plan.steps.insert(id.clone(), None)),
                }
            }
            _ => drop(plan.steps.insert(id.clone(), Some(cause))),
        }
    }
}
