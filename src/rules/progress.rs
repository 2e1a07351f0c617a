//! How far one repair has come. Only the rules change it.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;

use super::intent::NodeRoute;
use super::report::{Action, Reason, Report};
use super::situation::Situation;
use super::step::Flow;
use crate::consul::{Error, Verdict};
use crate::model::{Instance, Key, NodeName};
use crate::store::{InstanceState, State};

#[derive(Debug, Default)]
pub struct Progress {
    pub answer: Answer,
    pub report: Report,
    /// It is settled what the intent is about, be that nothing.
    pub is_located: bool,
    /// What is being removed. The instance that the intent is about comes first.
    pub targets: Vec<Target>,
    /// The instance that the caller means, where that is known and is no target.
    pub meant: Option<Instance>,
    /// Its copies on other nodes. `None` until they have been searched for.
    pub copies: Option<Vec<OtherCopy>>,
    /// What was there just before the caller's own call.
    pub look: Option<Look>,
    /// The history of the intent's key, with that look and without that call.
    pub history_before: Option<InstanceState>,
    /// The history says "maybe removed" because of that call.
    pub has_noted_call: bool,
    /// Set if this continues a removal that was made then. What was registered later is not its link.
    pub repeats: Option<Timestamp>,
    pub has_listed_agent: bool,
    pub has_listed_catalog: bool,
    /// A link stays that another try might take.
    pub has_left_a_link: bool,
    /// Each removal that the repair has tried to queue, with whether it is in the table.
    pub queued: BTreeMap<Key, bool>,
    /// For a command: how the instance differs from what its plan saw.
    pub difference: Option<&'static str>,
    pub is_finished: bool,
}

/// Each copy is removed as an instance of its own, with its own links.
#[derive(Debug)]
pub struct OtherCopy {
    pub node: NodeName,
    pub progress: Progress,
}

/// What the caller is told.
#[derive(Clone, Debug, Default)]
#[cfg_attr(test, derive(strum::IntoStaticStr))]
pub enum Answer {
    /// Whatever came of its own call.
    #[default]
    Consuls,
    /// Success, in the form that the endpoint gives it.
    Gone,
    /// What came of a call that the shim made in its place.
    Failed(Error),
    /// The member is dead, and the removal could not be promised.
    MemberDead,
    /// Another caller's lease has this long to run.
    Protected(Duration),
    /// The caller had gone before the shim started, and its call might now hit another instance.
    TooLate,
}

#[derive(Clone, Debug)]
pub enum Look {
    Found {
        instance: Instance,
        nested_sidecar: Option<Instance>,
    },
    Absent,
    Failed(Error),
}

/// One instance or check that is to go.
#[derive(Clone, Debug)]
pub struct Target {
    pub key: Key,
    pub site: NodeRoute,
    pub instance: Instance,
    pub stage: Stage,
    /// The instance whose removal takes this one along.
    pub follows: Option<Instance>,
    /// The round of facts in which its agent was last asked about it.
    pub seen_in: Option<u32>,
    pub evidence: Evidence,
    /// A dead node's agent is to be told when it returns.
    pub tell_on_return: bool,
    /// To put back if it stays.
    pub history_before: Option<InstanceState>,
    /// What the history has been told.
    pub recorded: Option<State>,
    /// It has its entry among the departures.
    pub departure_logged: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// To be removed at its agent.
    OnAgent,
    /// To be removed from the catalog: its agent answered 404, or there is none to ask.
    InCatalog,
    /// It has been given a failing check, and its agent will reap it.
    Failing,
    /// Its agent has let it go, and its catalog entry may remain.
    LeftAgent,
    /// It is out of the catalog, and its agent has not heard.
    LeftCatalog,
    /// Neither the agent nor the catalog showed it, and neither accepted anything.
    NotSeen,
    Gone,
    Stays,
}

/// Why the shim believes that a target has left its agent or the catalog.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Evidence {
    /// Consul accepted its removal, which proves the caller's right to it.
    Accepted,
    /// It is a nested sidecar that is missing now that its parent has gone.
    WentWithParent,
    /// It went some other way.
    Vanished,
    Nothing,
}

impl Target {
    pub fn new(s: &Situation, site: &NodeRoute, instance: &Instance, stage: Stage) -> Self {
        let key = Key::new(
            &s.intent.key.scope,
            &site.home,
            s.intent.key.kind,
            &instance.id,
        );
        Self {
            history_before: s.tables.history.get(&key).cloned(),
            key,
            site: site.clone(),
            instance: instance.clone(),
            stage,
            follows: None,
            seen_in: Some(s.facts.round),
            evidence: Evidence::Nothing,
            tell_on_return: false,
            recorded: None,
            departure_logged: false,
        }
    }

    pub fn because(self, evidence: Evidence) -> Self {
        Self { evidence, ..self }
    }

    /// Whether its links may follow.
    pub fn has_left(&self) -> bool {
        !matches!(self.stage, Stage::OnAgent | Stage::InCatalog | Stage::Stays)
    }
}

impl Progress {
    pub fn did(&mut self, action: Action) {
        self.report.actions.insert(action);
    }

    pub fn skip(&mut self, reason: Reason) {
        self.report.skipped.insert(reason);
    }

    pub fn lookup_failed(&mut self, error: &Error) {
        self.skip(match error {
            Error::Unaddressable => Reason::Unaddressable,
            _ if error.is_denial() => Reason::PartialView,
            _ => Reason::LookupFailed,
        });
        self.report.error = Some(error.to_string());
    }

    /// Decides that this is what the intent is about.
    pub fn remove(&mut self, target: Target) -> Flow {
        self.targets.push(target);
        self.remove_nothing()
    }

    pub fn leave(&mut self, reason: Reason) -> Flow {
        self.skip(reason);
        self.remove_nothing()
    }

    pub fn remove_nothing(&mut self) -> Flow {
        self.is_located = true;
        Ok(())
    }

    /// Consul's own 200 is passed on as it came.
    pub fn acknowledge(&mut self, s: &Situation) {
        let is_accepted = s.facts.own_verdict() == Some(Verdict::Accepted);
        self.answer = if is_accepted {
            Answer::Consuls
        } else {
            Answer::Gone
        };
    }

    pub fn already_removed(&mut self, s: &Situation) {
        self.did(Action::AlreadyRemoved);
        self.acknowledge(s);
    }

    /// The instance that the intent is about, once it has gone far enough for its links to follow.
    pub fn removed_subject(&self) -> Option<&Target> {
        self.targets.first().filter(|it| it.has_left())
    }
}
