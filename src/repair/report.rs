//! What a repair did, what it left and why, and what the caller is told.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::consul::{self, Reply};
use crate::model::{Id, Key};
use crate::telemetry::Repair;

/// Declared in the order in which the header lists them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Action {
    Linked,
    Catalog,
    FallbackToken,
    Routed,
    AlreadyRemoved,
    Queued,
    Partial,
}

/// Why something was left. `docs/repairs.md` explains each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reason {
    NotFound,
    Ambiguous,
    LiveNode,
    PartialView,
    LookupFailed,
    OwnNodeUnknown,
    Unaddressable,
    Reserved,
    LinkRefused,
    RowRefused,
    Changed,
    Healthy,
    OwnerProtected,
    WrongAgent,
    NoToken,
    FallbackTokenFile,
    FallbackTokenRefused,
    FallbackTrust,
    FallbackService,
    NotRegistrant,
    ImplicitNamespace,
    NoProof,
    QueueFull,
    StoreFailed,
    Expired,
    DryRun,
}

impl Action {
    fn word(self) -> &'static str {
        match self {
            Self::Linked => "linked",
            Self::Catalog => "catalog",
            Self::FallbackToken => "fallback-token",
            Self::Routed => "routed",
            Self::AlreadyRemoved => "already-removed",
            Self::Queued => "queued",
            Self::Partial => "partial",
        }
    }
}

impl Reason {
    pub fn word(self) -> &'static str {
        match self {
            Self::NotFound => "not-found",
            Self::Ambiguous => "ambiguous",
            Self::LiveNode => "live-node",
            Self::PartialView => "partial-view",
            Self::LookupFailed => "lookup-failed",
            Self::OwnNodeUnknown => "own-node-unknown",
            Self::Unaddressable => "unaddressable",
            Self::Reserved => "reserved",
            Self::LinkRefused => "link-refused",
            Self::RowRefused => "row-refused",
            Self::Changed => "changed",
            Self::Healthy => "healthy",
            Self::OwnerProtected => "owner-protected",
            Self::WrongAgent => "wrong-agent",
            Self::NoToken => "no-token",
            Self::FallbackTokenFile => "fallback-token-file",
            Self::FallbackTokenRefused => "fallback-token-refused",
            Self::FallbackTrust => "fallback-trust",
            Self::FallbackService => "fallback-service",
            Self::NotRegistrant => "not-registrant",
            Self::ImplicitNamespace => "implicit-namespace",
            Self::NoProof => "no-proof",
            Self::QueueFull => "queue-full",
            Self::StoreFailed => "store-failed",
            Self::Expired => "expired",
            Self::DryRun => "dry-run",
        }
    }

    /// The setting that would have allowed it.
    fn remedy(self) -> Option<&'static str> {
        match self {
            Self::FallbackTokenFile => Some("set --fallback-token-file"),
            Self::FallbackTrust => Some("--fallback-trust any would allow it"),
            Self::FallbackService => Some("add the service's name to --fallback-service"),
            Self::LiveNode => Some("--route-to-owner would deregister it at its agent"),
            Self::QueueFull => Some("raise --max-pending"),
            Self::FallbackTokenRefused | Self::OwnNodeUnknown => Some("run consul-shim doctor"),
            _ => None,
        }
    }
}

/// What the caller is told. The proxy turns it into a response.
#[derive(Debug)]
pub enum Answer {
    Consul(Box<Reply>),
    Failed(consul::Error),
    /// Success, in the form that the endpoint gives it.
    Gone,
    /// The member is dead, and the removal could not be promised.
    MemberDead,
    /// Another caller's lease has this long to run.
    Protected(Duration),
    /// Earlier calls about the same instance have not finished.
    Busy,
}

impl From<Reply> for Answer {
    fn from(reply: Reply) -> Self {
        Self::Consul(Box::new(reply))
    }
}

impl From<Result<Reply, consul::Error>> for Answer {
    fn from(outcome: Result<Reply, consul::Error>) -> Self {
        outcome.map_or_else(Self::Failed, Self::from)
    }
}

#[derive(Debug)]
pub struct Outcome {
    pub answer: Answer,
    /// The value of `X-Consul-Shim`, which names no node or instance. Empty for no header.
    pub summary: String,
}

impl Outcome {
    pub fn skipped(answer: Answer, reason: Reason) -> Self {
        let report = Report { skipped: [reason].into(), ..Report::default() };
        Self { answer, summary: report.summary() }
    }
}

impl From<Answer> for Outcome {
    fn from(answer: Answer) -> Self {
        Self { answer, summary: String::new() }
    }
}

#[derive(Debug, Default)]
pub struct Report {
    pub actions: BTreeSet<Action>,
    pub skipped: BTreeSet<Reason>,
    /// What the shim itself removed, or in a dry run would have.
    pub removed: Vec<Key>,
    pub error: Option<String>,
}

impl Report {
    pub fn summary(&self) -> String {
        let simulated = self.skipped.contains(&Reason::DryRun);
        let actions = self.actions.iter().filter(|_| !simulated).map(|it| it.word().to_owned());
        let skipped = self.skipped.iter().map(|it| format!("skipped={}", it.word()));
        actions.chain(skipped).collect::<Vec<_>>().join(", ")
    }

    pub fn outcome(&self) -> &'static str {
        let did = |action: Action| self.actions.contains(&action);
        match () {
            () if self.skipped.contains(&Reason::DryRun) => "dry-run",
            () if did(Action::Partial) => "partial",
            () if did(Action::Queued) => "queued",
            () if !self.actions.is_empty() || !self.removed.is_empty() => "repaired",
            () if !self.skipped.is_empty() => "skipped",
            () => "unneeded",
        }
    }

    pub fn describe(&self, kind: &'static str, subject: &Key, took: Duration) -> Repair {
        let name = |id: &Id| id.as_str().to_owned();
        Repair {
            at: jiff::Timestamp::now(),
            kind,
            outcome: self.outcome(),
            node: self.removed.first().unwrap_or(subject).node.to_string(),
            id: name(&subject.id),
            datacenter: subject.scope.datacenter.clone(),
            partition: subject.scope.partition.clone(),
            namespace: subject.scope.namespace.clone(),
            actions: self.actions.iter().map(|it| it.word()).collect(),
            skipped: self.skipped.iter().map(|it| it.word()).collect(),
            removed: self.removed.iter().map(|key| name(&key.id)).collect(),
            remedy: self.skipped.iter().find_map(|it| it.remedy()),
            error: self.error.clone(),
            seconds: took.as_secs_f64(),
        }
    }
}
