//! The caller's own call: what the shim saw before it, and what Consul's answer then means.

use crate::clock::Moment;
use crate::consul::{Error, Verdict};
use crate::model::Instance;
use crate::rules::policy::AgentStatus;
use crate::store::{Presence, Record};

/// What was there just before the call. Consul's answer does not always say whether it knew the ID, and never what it was.
#[derive(Clone, Debug)]
pub enum Look {
    Found {
        instance: Instance,
        nested_sidecar: Option<Instance>,
    },
    Absent,
    Failed(Error),
    NotTaken,
}

#[derive(Clone, Debug)]
pub struct OwnCall {
    pub look: Look,
    /// The ID's record, with the look and without the call.
    pub earlier: Record,
    /// Set if the call repeats a removal that was made then.
    pub repeats: Option<Moment>,
    /// `None` if the call was not sent.
    pub outcome: Option<Result<Verdict, Error>>,
}

/// What an agent's answer says of the ID.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum AgentSays {
    /// It has turned the call down, and the shim must not go around that.
    No,
    Removed(Instance),
    /// It has the instance, and could not take the call.
    Kept(Instance),
    /// It could not take the call, and the look failed.
    NothingOfIt,
    /// It seems not to have the ID.
    Unknown,
}

/// Whether the call might remove something. If so, that must be on disk before the call is sent:
/// should the reply be lost or the shim be killed, a repeat must not reach another node.
pub fn may_remove(look: &Look, earlier: &Record, lists_are_whole: bool) -> bool {
    match look {
        Look::Found { .. } => true,
        Look::Absent => earlier.is_present(),
        Look::Failed(_) => earlier.is_present() || earlier.state.is_none() && !lists_are_whole,
        Look::NotTaken => false,
    }
}

impl OwnCall {
    pub fn verdict(&self) -> Option<Verdict> {
        self.outcome.as_ref()?.as_ref().ok().copied()
    }

    pub fn was_accepted(&self) -> bool {
        self.verdict() == Some(Verdict::Accepted)
    }

    pub fn was_turned_down(&self) -> bool {
        matches!(
            self.verdict(),
            Some(Verdict::Denied | Verdict::Trouble | Verdict::Rejected)
        )
    }

    /// Whether the error is the answer that the call has had already.
    pub fn is_refusal(&self, error: &Error) -> bool {
        self.verdict() == Some(Verdict::DeadToken) && error.verdict() == self.verdict()
    }

    pub fn may_have_taken_effect(&self) -> bool {
        match &self.outcome {
            Some(Ok(verdict)) => matches!(verdict, Verdict::Accepted | Verdict::Trouble),
            Some(Err(error)) => error.may_have_arrived(),
            None => false,
        }
    }

    /// The instance as the look found it, or else the best memory of one that was not known to have gone.
    pub fn last_seen(&self) -> Option<&Instance> {
        match &self.look {
            Look::Found { instance, .. } => Some(instance),
            _ => self.earlier.last_seen(),
        }
    }

    /// Whether it repeats a removal that the agent is known to have carried out.
    pub fn repeats_a_removal(&self) -> bool {
        self.repeats.is_some() && self.earlier.presence().is_some_and(Presence::is_removed)
    }

    pub fn agent_says(&self, status: &AgentStatus) -> AgentSays {
        use Verdict::{Accepted, DeadToken, Denied, Rejected, Trouble, Unaddressable, Unknown};
        match (self.verdict(), &self.look) {
            (None | Some(Denied | Trouble | Rejected), _) => AgentSays::No,
            (Some(Accepted), Look::Absent) if status.accepts_unknown_ids => AgentSays::Unknown,
            (Some(Accepted), Look::Failed(_))
                if status.accepts_unknown_ids && status.agent_is_unloaded =>
            {
                AgentSays::Unknown
            }
            (Some(Accepted), _) => self
                .last_seen()
                .cloned()
                .map_or(AgentSays::Unknown, AgentSays::Removed),
            (Some(Unknown), _) | (Some(DeadToken | Unaddressable), Look::Absent) => {
                AgentSays::Unknown
            }
            (Some(DeadToken | Unaddressable), Look::Found { instance, .. }) => {
                AgentSays::Kept(instance.clone())
            }
            (Some(DeadToken | Unaddressable), Look::Failed(_) | Look::NotTaken) => {
                AgentSays::NothingOfIt
            }
        }
    }
}
