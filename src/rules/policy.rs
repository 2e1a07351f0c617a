//! The operator's settings, and what the shim knows of its place in the cluster.

use std::time::Duration;

use globset::GlobSet;

use crate::model::{Instance, Key, NodeName};

/// How long the shim remembers that an ID was on this node, and keeps a queued
/// removal. Consul forgets a dead member after the same time.
pub const RETENTION: Duration = Duration::from_secs(72 * 60 * 60);

#[derive(Clone, Debug, Default)]
pub struct Policy {
    pub fan_out: FanOut,
    pub catalog_fallback: CatalogFallback,
    pub spare_healthy: bool,
    pub route_to_owner: bool,
    pub route_catalog: bool,
    pub route_copies: bool,
    pub orphan_grace: Duration,
    pub ejects: bool,
    pub restores: bool,
    pub reaping: Reaping,
    pub trust: Trust,
    /// The service names that may be rescued. Empty allows all.
    pub rescued_services: GlobSet,
    /// `None` without owner protection.
    pub owner_lease: Option<Duration>,
    /// By the operator's setting, or by a pause.
    pub dry_run: bool,
    pub is_set_to_dry_run: bool,
}

impl Policy {
    pub fn is_paused(&self) -> bool {
        self.dry_run && !self.is_set_to_dry_run
    }

    pub fn paused_if(&self, is_paused: bool) -> Self {
        Self {
            dry_run: self.is_set_to_dry_run || is_paused,
            ..self.clone()
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Reaping {
    pub dead_after: Option<Duration>,
    pub replaced_after: Option<Duration>,
    pub dead_nodes_after: Option<Duration>,
    /// Empty takes all.
    pub services: GlobSet,
    pub except: GlobSet,
}

impl Reaping {
    pub fn is_on(&self) -> bool {
        self.dead_after
            .or(self.replaced_after)
            .or(self.dead_nodes_after)
            .is_some()
    }

    pub fn covers(&self, instance: &Instance) -> bool {
        (self.services.is_empty() || is_named_in(&self.services, instance))
            && !self.excepts(instance)
    }

    pub fn excepts(&self, instance: &Instance) -> bool {
        is_named_in(&self.except, instance)
    }
}

/// A proxy also goes by its destination's name, so that the two stay or go together.
fn is_named_in(names: &GlobSet, instance: &Instance) -> bool {
    let mut destination = instance.destination.iter();
    names.is_match(&instance.name) || destination.any(|named| names.is_match(&named.name))
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum FanOut {
    /// A destination takes its proxies, and a last proxy takes its destination
    #[default]
    Both,
    /// Only a destination takes its proxies
    Proxies,
    /// Nothing takes anything with it
    Off,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum CatalogFallback {
    /// On the agent's own node, and then on every other
    #[default]
    All,
    /// Only on the agent's own node
    OwnNode,
    /// Nowhere
    Off,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Trust {
    /// Only for an instance that the same token registered through the shim
    #[default]
    Registrant,
    /// For any instance on the agent's own node, and so for any made-up token
    Any,
}

/// What the shim knows without asking Consul.
#[derive(Clone, Debug, Default)]
pub struct AgentStatus {
    /// `None` while the name is unknown, and if the upstream is several agents.
    pub own_node: Option<NodeName>,
    pub several_agents: bool,
    pub acls_are_off: bool,
    pub knows_version: bool,
    /// The agent answers 200 for an ID that it does not have, as it does before 1.11 with ACLs off.
    pub accepts_unknown_ids: bool,
    pub has_fallback_token: bool,
    /// ACLs are on, and Consul has yet to say what the fallback token may do.
    pub is_token_unexamined: bool,
    /// The shim's own lookups can be trusted to show everything.
    pub sees_all: bool,
    /// The watcher has listed the agent with nothing hidden, so the records have its services.
    pub lists_are_whole: bool,
    /// The watcher's latest lists show no sign of a reload.
    pub agent_is_steady: bool,
    /// The agent has said that it is in a reload, or that its last one has failed.
    pub agent_is_unloaded: bool,
    /// In the watcher's latest list.
    pub services_on_agent: usize,
}

impl AgentStatus {
    /// Whether the watcher would have seen an instance with this key.
    pub fn would_know_of(&self, key: &Key) -> bool {
        key.is_watched() && self.lists_are_whole
    }
}
