//! What a repair did, and what it left and why.

use std::collections::BTreeSet;

use strum::IntoStaticStr;

use super::intent::Origin;
use super::policy::Policy;
use crate::consul::Error;
use crate::model::{Id, Key, NodeName};

/// Declared in the order in which the header lists them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum Action {
    Linked,
    Catalog,
    FallbackToken,
    Routed,
    Retried,
    AlreadyRemoved,
    Queued,
    Ejected,
    Restored,
    Partial,
}

/// Why something was left. `docs/repairs.md` explains each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, IntoStaticStr)]
#[cfg_attr(test, derive(strum::EnumIter))]
#[strum(serialize_all = "kebab-case")]
pub enum Reason {
    NotFound,
    WasHere,
    NameNotId,
    Reloading,
    SeveralAgents,
    CatalogFallback,
    Ambiguous,
    LiveNode,
    PartialView,
    LookupFailed,
    OwnNodeUnknown,
    Unaddressable,
    Reserved,
    LinkRefused,
    CopyLeft,
    #[strum(serialize = "row-refused")]
    EntryRefused,
    Changed,
    Healthy,
    NoDefinition,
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

impl Reason {
    /// What would have allowed it.
    pub fn remedy(self, origin: &Origin, policy: &Policy) -> Option<&'static str> {
        match self {
            Self::LiveNode if matches!(origin, Origin::CatalogCall) && policy.route_catalog => {
                Some("the node's agent restores the instance; deregister it there")
            }
            Self::LiveNode if matches!(origin, Origin::CatalogCall) => Some(
                "the node's agent restores the instance; deregister it there, or set --route-catalog",
            ),
            Self::FallbackTokenFile => Some("set --fallback-token-file"),
            Self::FallbackTrust => Some("--fallback-trust any would allow it"),
            Self::FallbackService => Some("add the service's name to --fallback-service"),
            Self::LiveNode => Some(
                "--route-to-owner would deregister it at its agent, even if it is another replica with the same ID",
            ),
            Self::NameNotId => Some("deregister it by its ID"),
            Self::Reloading => {
                Some("if the agent's last reload has failed, mend its configuration and reload it")
            }
            Self::QueueFull => Some("raise --max-pending"),
            Self::FallbackTokenRefused | Self::OwnNodeUnknown | Self::SeveralAgents => {
                Some("run consul-shim doctor")
            }
            _ => None,
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Report {
    pub actions: BTreeSet<Action>,
    pub skipped: BTreeSet<Reason>,
    /// What the shim itself removed, or in a dry run would have.
    pub removed: Vec<Key>,
    /// The real IDs, if the caller gave a service's name.
    pub ids_with_that_name: BTreeSet<Id>,
    /// The nodes on which a copy stays.
    pub copies_left: Vec<NodeName>,
    /// A queued removal was given up, although its caller had got 200.
    pub was_dropped: bool,
    pub error: Option<String>,
}

impl Report {
    pub fn note_failed_lookup(&mut self, error: &Error) {
        self.skipped.insert(match error {
            Error::Unaddressable => Reason::Unaddressable,
            _ if error.is_denial() => Reason::PartialView,
            _ => Reason::LookupFailed,
        });
        self.error = Some(error.to_string());
    }

    /// The value of `X-Consul-Shim`, which names no node or instance. Empty for no header.
    pub fn summary(&self) -> String {
        let is_simulated = self.skipped.contains(&Reason::DryRun);
        let actions = self
            .actions
            .iter()
            .filter(|_| !is_simulated)
            .map(|it| <&str>::from(it).to_owned());
        let skipped = self
            .skipped
            .iter()
            .map(|it| format!("skipped={}", <&str>::from(it)));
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
}

#[cfg(test)]
mod tests {
    use strum::IntoEnumIterator;

    use super::*;

    #[test]
    fn the_manual_explains_every_reason() {
        for word in Reason::iter().map(<&str>::from) {
            assert!(
                include_str!("../../docs/repairs.md").contains(&format!("| `{word}` |")),
                "{word}"
            );
        }
    }
}
