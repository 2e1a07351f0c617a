//! What the watcher hands to the rules.

use std::collections::BTreeMap;

use crate::consul::ServiceEntry;
use crate::model::{Id, Key, Scope};
use crate::rules::life::absence::Lists;

/// One list of this agent's services in one namespace.
pub struct AgentList<'a> {
    pub scope: &'a Scope,
    pub entries: &'a BTreeMap<Id, ServiceEntry>,
    /// What the lists so far have shown, this one included.
    pub lists: &'a Lists,
    /// ACLs have hidden nothing in it.
    pub is_whole: bool,
    /// Whether a call through the shim may have overtaken the list.
    pub is_contested: &'a dyn Fn(&Key) -> bool,
}
