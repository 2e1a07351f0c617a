//! The kinds of call that the shim makes on its own account. Each has its own limit, so that slow ones hold up no others.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use http::Method;
use strum::{EnumCount, IntoStaticStr, VariantArray};

/// The agent answers it from its own cache of tokens.
pub const AUTHORIZE: &str = "/v1/internal/acl/authorize";

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, EnumCount, IntoStaticStr, VariantArray,
)]
#[strum(serialize_all = "kebab-case")]
pub enum Lane {
    /// One service, the members, who the agent is, or what a token may do.
    AgentLookup,
    /// The agent goes through all its services or checks, whatever the filter.
    AgentList,
    /// The agent does these one at a time, and callers' own calls wait behind them.
    AgentRemoval,
    /// Whatever the agent passes on to the servers.
    Servers,
}

impl Lane {
    pub fn of(method: &Method, target: &str) -> Self {
        match target.strip_prefix("/v1/agent/") {
            None if target.starts_with(AUTHORIZE) => Self::AgentLookup,
            None => Self::Servers,
            Some(_) if method != Method::GET => Self::AgentRemoval,
            Some(rest) if rest.starts_with("services") || rest.starts_with("checks") => {
                Self::AgentList
            }
            Some(_) => Self::AgentLookup,
        }
    }

    /// The most calls that run at once, at one agent. Removals from the catalog are counted apart.
    pub const fn limit(self) -> usize {
        match self {
            Self::AgentLookup | Self::Servers => 16,
            Self::AgentList => 4,
            Self::AgentRemoval => 32,
        }
    }
}

/// Whether the call writes to an agent or the catalog. The shim's own writes all belong to a removal.
pub fn is_removal(method: &Method, path: &str) -> bool {
    method != Method::GET && !path.starts_with(AUTHORIZE)
}

/// How many calls have been sent in each lane, to all agents.
#[derive(Default)]
pub struct CallCounts([AtomicU64; Lane::COUNT]);

impl CallCounts {
    pub(super) fn add(&self, lane: Lane) {
        self.0[lane as usize].fetch_add(1, Relaxed);
    }

    pub fn by_lane(&self) -> Vec<(&'static str, u64)> {
        Lane::VARIANTS
            .iter()
            .map(|lane| (lane.into(), self.0[*lane as usize].load(Relaxed)))
            .collect()
    }
}
