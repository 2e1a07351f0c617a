//! What it takes to register one instance again. Its fields are kept as they came, since newer
//! versions of Consul add some. These types are part of the state format.

use std::fmt;
use std::ops::Not;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::model::Id;

/// Where an instance is registered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Place {
    Agent,
    /// At an agent, inside its parent's register.
    NestedSidecar,
    Catalog,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Body {
    /// What a catalog register says of the node.
    #[serde(skip_serializing_if = "Fields::is_empty")]
    pub node: Fields,
    /// Without its tags, its checks and its sidecar, which can each change apart from it.
    pub service: Fields,
    #[serde(skip_serializing_if = "Not::not")]
    pub is_connect_native: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub checks: Vec<CheckBody>,
    #[serde(skip)]
    pub has_token: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CheckBody {
    pub id: Id,
    pub fields: Fields,
    /// How long after a restart it needs to reach its true state.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub settle_time: Option<Duration>,
    /// Its `DeregisterCriticalServiceAfter`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reap_after: Option<Duration>,
    #[serde(skip)]
    pub may_hold_a_secret: bool,
}

/// The members of a JSON object, each followed by a comma. `Debug` shows none of them.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fields(pub Box<str>);

impl Fields {
    fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl fmt::Debug for Fields {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "({} bytes)", self.0.len())
    }
}

impl Body {
    pub fn may_hold_a_secret(&self) -> bool {
        self.has_token || self.checks.iter().any(|check| check.may_hold_a_secret)
    }

    pub fn has_check(&self, id: &str) -> bool {
        self.checks.iter().any(|check| check.id.as_str() == id)
    }

    /// A check with the same ID gives way.
    pub fn add_check(&mut self, new: CheckBody) {
        match self.checks.iter_mut().find(|check| check.id == new.id) {
            Some(earlier) => *earlier = new,
            None => self.checks.push(new),
        }
    }

    /// In bytes.
    pub fn text_length(&self) -> usize {
        let of_check = |check: &CheckBody| check.id.as_str().len() + check.fields.0.len();
        self.node.0.len() + self.service.0.len() + self.checks.iter().map(of_check).sum::<usize>()
    }
}
