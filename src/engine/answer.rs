//! What the caller of a register or deregister is told. The proxy turns it into a response.

use std::time::Duration;

use tokio::sync::oneshot;

use crate::consul::{Error, Reply, Verdict};
use crate::rules::{Reason, Report};

#[derive(Clone, Debug)]
pub enum Answer {
    /// Consul's own reply.
    PassThrough(Box<Reply>),
    Failed(Error),
    /// Success, in the form that the endpoint gives it.
    Gone,
    /// The member is dead, and the removal could not be promised.
    MemberDead,
    /// Another caller's lease has this long to run.
    Protected(Duration),
    /// Earlier calls about the same instance have not finished.
    Busy,
    /// The agent has answered none of the calls that are ahead in line.
    NoTurn,
    /// The caller had gone before the shim started, and its call might now hit another instance.
    TooLate,
    /// The shim has refused the call for a reason that the caller may not learn.
    Denied,
}

#[derive(Debug)]
pub struct Outcome {
    pub answer: Answer,
    /// The value of `X-Consul-Shim`, which names no node or instance. Empty for no header.
    pub summary: String,
}

pub type Responder = oneshot::Sender<Outcome>;

impl Answer {
    pub fn is_success(&self) -> bool {
        match self {
            Self::PassThrough(reply) => reply.verdict() == Verdict::Accepted,
            other => matches!(other, Self::Gone),
        }
    }
}

impl From<Result<Reply, Error>> for Answer {
    fn from(outcome: Result<Reply, Error>) -> Self {
        match outcome {
            Ok(reply) => Self::PassThrough(reply.into()),
            Err(Error::Refused(reply)) => Self::PassThrough(reply),
            Err(error) => Self::Failed(error),
        }
    }
}

impl From<Answer> for Outcome {
    fn from(answer: Answer) -> Self {
        Self {
            answer,
            summary: String::new(),
        }
    }
}

impl Outcome {
    pub fn skipped(answer: Answer, reason: Reason) -> Self {
        let report = Report {
            skipped: [reason].into(),
            ..Report::default()
        };
        Self {
            answer,
            summary: report.summary(),
        }
    }
}
