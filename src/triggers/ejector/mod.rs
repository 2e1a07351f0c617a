//! Keeps the own agent's dead instances out of traffic. At each change it works out which
//! checks should be there, and has the engine add those that are not and take away the rest.

mod checks;
mod plan;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use self::checks::{AgentChecks, LatestChecks};
use self::plan::Looks;
use super::ports::{LatestPorts, Ports};
use crate::clock::Moment;
use crate::consul::Error;
use crate::engine::{Ejected, Engine};
use crate::model::{Id, Key, NodeKey};
use crate::store::EjectionCause;
use crate::telemetry::EjectedRow;

/// Half of the shim's own writes at its agent, so that a host's reboot holds up no removal.
const AT_ONCE: usize = 16;
/// Time alone can change a verdict.
const PLAN_EVERY: Duration = Duration::from_secs(2);
/// Attempts that end within this time share the next plan.
const PLAN_AFTER_ATTEMPT: Duration = Duration::from_millis(100);
const RETRY_AFTER: Duration = Duration::from_secs(1);
const WARN_AFTER: Duration = Duration::from_secs(10);
/// What the catalog does not serve is asked about again after this at the latest, or as soon as its checks change.
const LEFT_ALONE_FOR: Duration = Duration::from_secs(60);

/// The instances beyond the host's table that have listened, and now refuse the reaper's probes.
pub(super) type Refusing = watch::Sender<BTreeSet<Id>>;

#[derive(Clone, PartialEq)]
struct Step {
    id: Id,
    /// `None` lets it back in.
    cause: Option<EjectionCause>,
    is_critical: bool,
}

struct LastAttempt {
    step: Step,
    /// Of the first of a run of attempts at this step.
    first_ended_at: Instant,
    ended_at: Instant,
    outcome: Result<Ejected, Error>,
}

struct Ejector {
    engine: Arc<Engine>,
    ports: LatestPorts,
    checks: LatestChecks,
    refusing: watch::Receiver<BTreeSet<Id>>,
    due: VecDeque<Step>,
    running: JoinSet<LastAttempt>,
    /// The instances that `running` is about.
    busy: BTreeSet<Id>,
    attempts: BTreeMap<Id, LastAttempt>,
    lacking_since: BTreeMap<Id, Instant>,
    /// Consul is failing, and the other steps would only fail too.
    rest_until: Instant,
    /// Since when there has been trouble, and whether that has been logged.
    troubled: Option<(Instant, bool)>,
}

/// Oldest first.
pub fn ejected_instances(engine: &Engine) -> Vec<EjectedRow> {
    let node = engine.name_of(&NodeKey::ThisAgent);
    let now = engine.now();
    engine.read(|tables| {
        let describe = |(since, key): &(Moment, Key)| {
            let record = tables.record(key);
            Some(EjectedRow {
                reason: <&str>::from(&record.ejection.as_ref()?.cause).into(),
                node: node.to_string(),
                id: key.id.as_str().to_owned(),
                service: record.instance.as_ref()?.name.clone(),
                seconds: since.age(now).as_secs(),
            })
        };
        tables.ejected().filter_map(describe).collect()
    })
}

pub(super) async fn run(
    engine: Arc<Engine>,
    ports: LatestPorts,
    refusing: watch::Receiver<BTreeSet<Id>>,
) {
    let (latest_checks, checks) = watch::channel(None);
    let ejector = Ejector {
        engine: engine.clone(),
        ports: ports.clone(),
        checks,
        refusing,
        due: VecDeque::new(),
        running: JoinSet::new(),
        busy: BTreeSet::new(),
        attempts: BTreeMap::new(),
        lacking_since: BTreeMap::new(),
        rest_until: Instant::now(),
        troubled: None,
    };
    tokio::join!(biased; checks::run(&engine, ports, latest_checks), ejector.run());
}

impl Ejector {
    async fn run(mut self) {
        let mut next_plan = Instant::now();
        loop {
            let has_news = tokio::select! {
                biased;
                Ok(()) = self.ports.changed() => true,
                Ok(()) = self.checks.changed() => true,
                Ok(()) = self.refusing.changed() => true,
                () = sleep_until(next_plan) => true,
                Some(Ok(attempt)) = self.running.join_next() => {
                    self.note(attempt);
                    false
                }
            };
            if has_news {
                next_plan = self.plan();
            } else {
                next_plan = next_plan.min(Instant::now() + PLAN_AFTER_ATTEMPT);
            }
            self.start_what_is_due();
        }
    }

    /// Returns when the next plan is due.
    fn plan(&mut self) -> Instant {
        let ports = self.ports.borrow().clone();
        let checks = self.checks.borrow().clone();
        self.due.clear();
        self.report(self.trouble(ports.as_deref(), checks.as_deref()));
        let mut next_plan = Instant::now() + PLAN_EVERY;
        let (Some(ports), Some(checks)) = (ports, checks) else {
            return next_plan;
        };
        let engine = &self.engine;
        let policy = self.engine.policy.get();
        let has_current_checks = |id: &Id| {
            let ended_at = self.attempts.get(id).map(|attempt| attempt.ended_at);
            // A repair may be ejecting it just now.
            let is_contested = ports
                .instances
                .listed
                .cursor
                .saw_activity(&Key::watched(id));
            checks.asked_at > ended_at && !self.busy.contains(id) && !is_contested
        };
        let looks = Looks {
            ports: &ports,
            checks: &checks,
            refusing: &self.refusing.borrow().clone(),
            has_current_checks: &has_current_checks,
            lacking_since: &self.lacking_since,
            policy: &policy,
            is_token_expiring: engine.is_token_expiring(),
            status: &engine.agent_status(),
            token: engine.fingerprint(engine.cluster.fallback_token().as_ref()),
            now: engine.now(),
        };
        let plan = engine.read(|tables| looks.plan(tables));
        engine.update(|_| plan.changes);
        self.lacking_since = plan.lacking_since;
        self.attempts.retain(|id, attempt| {
            let is_repeated = plan.steps.get(id) == Some(&attempt.step.cause);
            if !is_repeated && attempt.outcome.is_ok() {
                // Its cause has ended, so the next one is new, and waits for nothing.
                attempt.outcome = Ok(Ejected::Done);
            }
            is_repeated || checks.asked_at <= Some(attempt.ended_at)
        });
        for (id, cause) in plan
            .steps
            .into_iter()
            .filter(|(id, _)| !self.busy.contains(id))
        {
            let is_critical = checks.critical_for(&id).is_some();
            let step = Step {
                id,
                cause,
                is_critical,
            };
            let earlier = self
                .attempts
                .get(&step.id)
                .filter(|attempt| attempt.step == step);
            let not_before = match earlier.map(|attempt| (&attempt.outcome, attempt.ended_at)) {
                Some((Ok(Ejected::Pretended), _)) if policy.dry_run => continue,
                Some((Ok(Ejected::LeftAlone), at)) if is_critical => at + LEFT_ALONE_FOR,
                // Its agent is about to tell the catalog that it passes, or else cannot.
                Some((Ok(Ejected::LeftAlone), at)) => {
                    let tried_for = earlier.map(|attempt| at - attempt.first_ended_at);
                    at + tried_for
                        .unwrap_or_default()
                        .clamp(RETRY_AFTER, LEFT_ALONE_FOR)
                }
                Some((Ok(Ejected::Changed) | Err(_), at)) => at + RETRY_AFTER,
                _ => Instant::now(),
            };
            match not_before.max(self.rest_until) {
                later if later > Instant::now() => next_plan = next_plan.min(later),
                // A live instance that is out of traffic is the greater harm.
                _ if step.cause.is_none() => self.due.push_front(step),
                _ => self.due.push_back(step),
            }
        }
        next_plan
    }

    fn start_what_is_due(&mut self) {
        while self.running.len() < AT_ONCE
            && let Some(ports) = self.ports.borrow().clone()
            && let Some(step) = self.due.pop_front()
        {
            self.busy.insert(step.id.clone());
            let engine = self.engine.clone();
            self.running.spawn(async move {
                let outcome = attempt(&engine, &ports, &step).await;
                LastAttempt {
                    step,
                    first_ended_at: Instant::now(),
                    ended_at: Instant::now(),
                    outcome,
                }
            });
        }
    }

    fn note(&mut self, mut attempt: LastAttempt) {
        let earlier = self.attempts.get(&attempt.step.id);
        if let Some(earlier) = earlier.filter(|earlier| {
            earlier.step == attempt.step
                && earlier.outcome.as_ref().ok() == attempt.outcome.as_ref().ok()
        }) {
            attempt.first_ended_at = earlier.first_ended_at;
        }
        if attempt.outcome.as_ref().is_err_and(Error::is_transient) {
            self.rest_until = Instant::now() + RETRY_AFTER;
            self.due.clear();
        }
        self.busy.remove(&attempt.step.id);
        self.attempts.insert(attempt.step.id.clone(), attempt);
    }

    /// A restart of the shim or its agent is trouble for a moment, which is not worth a warning.
    fn report(&mut self, trouble: Option<String>) {
        match (&trouble, &mut self.troubled) {
            (None, troubled) => {
                if let Some((_, true)) = troubled.take() {
                    tracing::info!("the shim can eject again");
                }
            }
            (Some(cause), Some((since, is_logged @ false))) if since.elapsed() >= WARN_AFTER => {
                tracing::warn!(cause, "the shim cannot eject dead instances");
                *is_logged = true;
            }
            (Some(_), troubled) => drop(troubled.get_or_insert((Instant::now(), false))),
        }
        self.engine.suspects.set_ejector_trouble(trouble);
    }

    /// What keeps a dead instance in traffic, or a live one out.
    fn trouble(&self, ports: Option<&Ports>, checks: Option<&AgentChecks>) -> Option<String> {
        let failed = |attempt: &LastAttempt| attempt.outcome.as_ref().err().map(Error::to_string);
        let cannot_look = self
            .engine
            .cannot_see_own_agent()
            .or_else(|| match (ports, checks) {
                (Some(ports), Some(checks)) => checks.failure.clone().or(ports.blind.clone()),
                _ => Some("the agent's services have not been listed".to_owned()),
            });
        let expiry = || {
            self.engine
                .is_token_expiring()
                .then(|| "the fallback token is expiring".to_owned())
        };
        let cannot_look = cannot_look
            .or_else(expiry)
            .filter(|_| self.engine.policy.get().ejects);
        cannot_look.or_else(|| self.attempts.values().find_map(failed))
    }
}

async fn attempt(
    engine: &Engine,
    ports: &Ports,
    Step { id, cause, .. }: &Step,
) -> Result<Ejected, Error> {
    let Some(cause) = cause else {
        return engine.readmit(id).await;
    };
    let Some(entry) = ports.instances.listed.entries.get(id) else {
        return Ok(Ejected::Changed);
    };
    let reachable = ports.instances.with_port.get(id);
    engine
        .eject(
            entry,
            cause,
            reachable.map_or(&[], |reachable| &reachable.endpoints),
        )
        .await
}
