//! Settings that change what the shim owes its callers, and the judges of what each adds.

use std::time::Duration;

use bytes::Bytes;
use http::{Method, Request};
use serde_json::Value;

use super::calls::readable;
use super::ledger::Call;
use super::network::CallNumber;
use super::world::World;

/// Short enough to run out within a storm.
pub const OWNER_LEASE: Duration = Duration::from_secs(4);

/// A seed has one of these at the most, since each would hide much of what the others do.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Setting {
    DryRun,
    ProtectOwners,
    RouteCatalog,
    RouteCopies,
    NoFallbackToken,
    /// Some clients have IDs that no path can hold.
    OddIds,
}

impl Setting {
    pub const ALL: [Self; 6] = [
        Self::DryRun,
        Self::ProtectOwners,
        Self::RouteCatalog,
        Self::RouteCopies,
        Self::NoFallbackToken,
        Self::OddIds,
    ];

    /// The divisor is a prime that picks no other part of the world, so each setting meets every kind of world.
    pub fn of_seed(seed: u64) -> Option<Self> {
        Self::ALL.get(seed as usize % 13).copied()
    }
}

impl World {
    pub fn runs_with(&self, setting: Setting) -> bool {
        self.setup.setting == Some(setting)
    }

    /// The shim is sending this, for a caller or by itself.
    pub fn judge_by_settings(&mut self, request: &Request<Bytes>) {
        let is_own_write =
            request.method() == Method::PUT && request.extensions().get::<CallNumber>().is_none();
        if self.runs_with(Setting::DryRun) && is_own_write {
            self.break_promise("app-", format!("a dry run sends {}", readable(request)));
        }
        if self.runs_with(Setting::ProtectOwners)
            && request.uri().path() == "/v1/catalog/deregister"
        {
            let body: Value = serde_json::from_slice(request.body()).unwrap();
            let (node, id) = (
                body["Node"].as_str().unwrap(),
                body["ServiceID"].as_str().unwrap_or_default(),
            );
            if self.is_leased_against_all_who_ask(node, id) {
                self.break_promise(
                    &id[..6],
                    format!("{id} is removed during another caller's lease"),
                );
            }
        }
    }

    /// Whether a caller may get 409: another has tried to register that ID within the time of a lease.
    pub fn may_be_leased(&self, refused: &Call) -> bool {
        let is_rivals = |it: &Call| {
            it.order.id == refused.order.id && it.order.owner() != refused.order.owner()
        };
        let is_recent = |it: &Call| it.ended.is_none_or(|at| at + OWNER_LEASE >= refused.began);
        self.runs_with(Setting::ProtectOwners)
            && self
                .catalog_registers()
                .any(|it| is_rivals(it) && is_recent(it))
    }

    fn is_leased_against_all_who_ask(&self, node: &str, id: &str) -> bool {
        let Some(serial) = self.consul.entry(node, id).map(|it| it.service.serial) else {
            return false;
        };
        let holds_lease = |it: &&Call| {
            it.status == 200
                && !self.ledger.is_forgotten(it)
                && it.changed.contains(&serial)
                && it.began + OWNER_LEASE > self.consul.now
        };
        let has_asked = |holder: &Call| {
            let mut deregisters = self
                .ledger
                .calls
                .iter()
                .filter(|it| !it.order.is_register());
            deregisters.any(|it| {
                it.order.family == holder.order.family && it.order.owner() == holder.order.owner()
            })
        };
        self.catalog_registers()
            .find(holds_lease)
            .is_some_and(|holder| !has_asked(holder))
    }

    fn catalog_registers(&self) -> impl Iterator<Item = &Call> {
        self.ledger
            .calls
            .iter()
            .filter(|it| it.order.path == "/v1/catalog/register")
    }
}
