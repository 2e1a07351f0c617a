//! Who an agent says it is.

use std::collections::BTreeSet;
use std::sync::Arc;

use ipnet::IpNet;

use crate::model::Id;
use crate::model::{DEFAULT, NodeName, Scope};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Identity {
    pub node: NodeName,
    /// Changes when the agent's data directory is wiped.
    pub node_id: String,
    /// The node's, which is that of every instance that states none. Empty if it is unknown.
    pub address: String,
    pub datacenter: String,
    /// Only Consul Enterprise has partitions, from 1.11.
    pub partition: Option<String>,
    pub version: String,
    pub enterprise: bool,
    pub acls: bool,
    /// With `discard_check_output`, nothing shows that a check has run.
    pub discards_check_output: bool,
    /// `Some(0)` is no limit; `None` is an agent that does not say.
    pub connection_limit: Option<usize>,
    /// Its `allow_write_http_from`, where empty allows every address. `None` is an agent that does not say.
    pub allows_writes_from: Option<Vec<IpNet>>,
    /// It listens on the very address that was dialled, so no load balancer is in between.
    pub is_dialled_directly: bool,
    /// The services that its configuration files had when it started.
    pub ids_in_files: Arc<BTreeSet<Id>>,
}

impl Identity {
    /// What the shim's own calls must state, since Consul Enterprise would otherwise take it from their token.
    pub fn implied_scope(&self) -> Scope {
        match self.enterprise {
            true => Scope {
                partition: self.partition.as_deref().map(Into::into),
                ..Scope::of_namespace(DEFAULT)
            },
            false => Scope::default(),
        }
    }

    /// The major and minor version, which are zero if they are unknown.
    pub fn release(&self) -> (u32, u32) {
        (self.version_part(0), self.version_part(1))
    }

    /// Whether "filtered by ACLs" is said of a whole list, and not only of what matched its filter.
    pub fn reports_anything_hidden(&self) -> bool {
        match (self.release(), self.version_part(2)) {
            ((1, 15), 16..) | ((1, 18), 6..) | ((1, 19), 4..) => self.enterprise,
            version => version >= ((1, 20), 2),
        }
    }

    fn version_part(&self, place: usize) -> u32 {
        self.version
            .split(['.', '-', '+'])
            .nth(place)
            .and_then(|it| it.parse().ok())
            .unwrap_or(0)
    }
}
