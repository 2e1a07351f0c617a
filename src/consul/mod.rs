//! Consul's API: typed calls, wire types, and what each reply means in each
//! version. Nothing here knows why it is asked.

mod api;
mod client;
mod escape;
mod gojson;
mod identity;
mod reply;
mod request;
mod shared_reads;
mod stack;
mod token;
mod wire;
pub mod write;

use std::time::Duration;

pub use api::acl::{Access, Expiry, Grants, Question, Resource};
pub use api::agent::PathReading;
pub use api::kv::KvEntry;
pub use api::members::{Member, Members};
pub use api::register::Replay;
pub use api::txn::{Conflict, MAX_TXN_OPERATIONS, Removal};
pub use client::Client;
pub use identity::Identity;
pub use reply::{Reply, Verdict};
pub use request::{
    StatedScope, TOKEN_HEADER, is_endless, is_parked, replaces_checks, scope_of, token_of,
};
#[cfg(test)]
pub use stack::Transport;
pub use stack::{CallCounts, CallOptions, Lane, OVERLOAD_BACKOFF, over_pool};
pub use token::Token;
pub use wire::{Check, Listing, NODE_MAINTENANCE, Node, NodeState, ServiceEntry};

use crate::upstream;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Transport(#[from] upstream::Error),
    #[error("Consul did not answer within {0:?}")]
    Timeout(Duration),
    #[error("Consul answered {0}")]
    Refused(Box<Reply>),
    #[error("the agent's block_endpoints covers {0}")]
    Blocked(String),
    #[error("Consul's reply is unusable: {0}")]
    Unusable(String),
    #[error("Consul's API cannot address this ID")]
    Unaddressable,
    #[error("the entry has changed or gone since it was read")]
    Changed,
}

impl Error {
    /// Whether the same call could succeed later.
    pub fn is_transient(&self) -> bool {
        match self {
            Self::Transport(_) | Self::Timeout(_) => true,
            Self::Refused(reply) => reply.verdict() == Verdict::Trouble,
            Self::Blocked(_) | Self::Unusable(_) | Self::Unaddressable | Self::Changed => false,
        }
    }

    /// Whether the agent itself could not be reached, or fell silent.
    pub fn is_unreachable(&self) -> bool {
        match self {
            Self::Transport(error) => !matches!(error, upstream::Error::Full { .. }),
            Self::Timeout(_) => true,
            Self::Refused(_)
            | Self::Blocked(_)
            | Self::Unusable(_)
            | Self::Unaddressable
            | Self::Changed => false,
        }
    }

    /// With what to do about it, for a call to another member's agent.
    pub fn with_advice(&self) -> String {
        match self {
            Self::Transport(upstream::Error::Connect { .. }) => format!(
                "{self}; an agent listens only on loopback unless its client_addr says otherwise, and then this has \
                 to run on its host; if it listens on another port, set --agent-port"
            ),
            Self::Transport(upstream::Error::Tls { .. }) => {
                format!("{self}; see --upstream-server-name")
            }
            _ => self.to_string(),
        }
    }

    /// Whether the call may have taken effect although it failed.
    pub fn may_have_arrived(&self) -> bool {
        use upstream::Error::Broken;
        matches!(
            self,
            Self::Timeout(_) | Self::Unusable(_) | Self::Transport(Broken { .. })
        )
    }

    /// Whether Consul objected to the token.
    pub fn is_denial(&self) -> bool {
        matches!(self.verdict(), Some(Verdict::DeadToken | Verdict::Denied))
    }

    /// Whether Consul keeps the answer back, from this token or from everybody.
    pub fn is_withheld(&self) -> bool {
        self.is_denial() || matches!(self, Self::Blocked(_))
    }

    /// What Consul's reply meant, if there was one.
    pub fn verdict(&self) -> Option<Verdict> {
        if let Self::Refused(reply) = self {
            Some(reply.verdict())
        } else {
            None
        }
    }
}

impl Reply {
    /// For the reply to a deregister: it has gone, or was not there.
    pub fn confirms_absence(self) -> Result<(), Error> {
        match self.verdict() {
            Verdict::Accepted | Verdict::Unknown => Ok(()),
            _ => Err(self.into()),
        }
    }
}

impl From<Reply> for Error {
    fn from(reply: Reply) -> Self {
        match reply.verdict() {
            Verdict::Unaddressable => Self::Unaddressable,
            _ => Self::Refused(Box::new(reply)),
        }
    }
}
