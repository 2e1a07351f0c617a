//! Why the reaper, `sweep` or `purge` picks an instance.

use strum::{IntoStaticStr, VariantNames};

use crate::consul::ServiceEntry;
use crate::model::{Endpoint, Instance};

/// Each holds what has to be checked again before the instance goes.
/// An instance that is several of these is counted as the first.
#[derive(Clone, Debug, IntoStaticStr, VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum Finding {
    NotOnAgent,
    NotListening(Vec<Endpoint>),
    /// By this instance.
    Replaced(Box<ServiceEntry>),
    /// The catalog lacks it, or does not agree with its agent on its health.
    OutOfSync,
    Critical,
    /// With this newer instance.
    SharedPort(Box<ServiceEntry>),
    DeadNode,
    /// The watcher has seen it together with these links, which have all gone.
    Orphan(Vec<Instance>),
    /// It was ejected when its link was deregistered, and has died since.
    PartnerGone,
    /// The catalog lacks its destination.
    OrphanedProxy,
    Selected,
    Linked,
}

impl Finding {
    /// The names of those that the metrics count.
    pub const COUNTED: &[&str] = Self::VARIANTS.split_at(7).0;

    pub fn name(&self) -> &'static str {
        self.into()
    }

    pub fn rank(&self) -> Option<usize> {
        Self::VARIANTS.iter().position(|name| *name == self.name())
    }

    /// Whether it goes by a closed port or a newer instance, and so takes its proxies along.
    pub fn is_zombie(&self) -> bool {
        matches!(self, Self::NotListening(_) | Self::Replaced(_))
    }

    /// Whether only its catalog entry is to go.
    pub fn is_about_an_entry(&self) -> bool {
        matches!(self, Self::NotOnAgent | Self::DeadNode)
    }
}
