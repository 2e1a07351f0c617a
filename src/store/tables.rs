//! Everything that the shim remembers, as plain data. The rules read it, and only a [`Change`] alters it.

use std::collections::BTreeSet;

use jiff::Timestamp;

use super::records::{InstanceState, LastAgent, Lease, LedgerEntry, Link, Pending, State};
use super::table::{Full, Record, Table, Unencoded};
use super::write::{Contents, META, Write};
use crate::model::{Id, Key, Kind, NodeKey, Scope};

const LAST_AGENT: &str = "last-agent";

#[derive(Clone, Copy, Default)]
pub struct Limits {
    /// Also bounds links, leases and present instances, of which there is at most one for each instance.
    pub ledger: usize,
    pub pending: usize,
    /// Bounds the history of what has left this agent, and separately that of other nodes.
    pub recent: usize,
}

/// Sets a record, or with `None` removes it.
#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    Ledger(Key, Option<LedgerEntry>),
    Pending(Key, Option<Pending>),
    Link(Key, Option<Link>),
    Lease(Key, Option<Lease>),
    History(Key, Option<InstanceState>),
    LastAgent(Option<LastAgent>),
}

pub struct Tables {
    /// Indexed under the checks that were registered inside each service, and under a proxy's destination.
    pub ledger: Table<LedgerEntry>,
    /// A proxy's is indexed under its destination.
    pub pending: Table<Pending>,
    /// Indexed under each link's destination.
    pub links: Table<Link>,
    pub leases: Table<Lease>,
    /// An instance that may be there is indexed under its destination, and under its name taken as an ID.
    pub history: Table<InstanceState>,
    pub last_agent: Option<LastAgent>,
    last_agent_changed: bool,
    /// The history of what has left other nodes, and this agent, oldest first.
    departed: [BTreeSet<(Timestamp, Key)>; 2],
    max_departed: usize,
    pending_by_age: BTreeSet<(Timestamp, Key)>,
}

impl Record for LedgerEntry {
    fn index_keys(&self, own: &Key) -> Vec<Key> {
        let checks = self
            .check_settle_times
            .keys()
            .filter(|_| own.kind == Kind::Service);
        let checks = checks.filter_map(|check| {
            Some(Key {
                kind: Kind::Check,
                id: Id::new(check)?,
                ..own.clone()
            })
        });
        checks
            .chain(
                self.instance
                    .destination
                    .iter()
                    .map(|it| own.neighbour(&it.id)),
            )
            .collect()
    }
}

impl Record for Pending {
    fn index_keys(&self, own: &Key) -> Vec<Key> {
        self.instance
            .iter()
            .flat_map(|it| &it.destination)
            .map(|it| own.neighbour(&it.id))
            .collect()
    }
}

impl Record for Link {
    fn index_keys(&self, own: &Key) -> Vec<Key> {
        vec![own.neighbour(&self.destination.id)]
    }
}

impl Record for InstanceState {
    fn index_keys(&self, own: &Key) -> Vec<Key> {
        let may_be_there = matches!(self.state, State::Present | State::MaybeRemoved);
        let Some(instance) = self.instance.as_ref().filter(|_| may_be_there) else {
            return Vec::new();
        };
        let ids = Id::new(&instance.name)
            .into_iter()
            .chain([instance.family_id().clone()]);
        ids.filter(|id| *id != own.id)
            .map(|id| own.neighbour(&id))
            .collect()
    }
}

impl Record for Lease {}

impl Tables {
    pub fn new(limits: Limits) -> Self {
        let mut tables = Self {
            ledger: Table::new("ledger"),
            pending: Table::new("pending"),
            links: Table::new("links"),
            leases: Table::new("leases"),
            history: Table::new("history"),
            last_agent: None,
            last_agent_changed: false,
            departed: Default::default(),
            max_departed: 0,
            pending_by_age: BTreeSet::new(),
        };
        tables.set_limits(limits);
        tables
    }

    pub fn set_limits(&mut self, limits: Limits) {
        self.ledger.set_limit(limits.ledger);
        self.pending.set_limit(limits.pending);
        self.links.set_limit(limits.ledger);
        self.leases.set_limit(limits.ledger);
        self.history.set_limit(
            limits
                .ledger
                .saturating_add(limits.recent.saturating_mul(2)),
        );
        self.max_departed = limits.recent;
    }

    pub(super) fn load(contents: &mut Contents, limits: Limits) -> serde_json::Result<Self> {
        let mut tables = Self::new(limits);
        let last_agent = contents
            .get(META)
            .and_then(|meta| meta.get(LAST_AGENT.as_bytes()));
        tables.last_agent = last_agent
            .map(|row| serde_json::from_slice(row))
            .transpose()?;
        let mut rows = |name: &str| contents.remove(name).unwrap_or_default().into_values();
        tables.ledger.load(rows("ledger"))?;
        tables.pending.load(rows("pending"))?;
        tables.links.load(rows("links"))?;
        tables.leases.load(rows("leases"))?;
        tables.history.load(rows("history"))?;
        for (key, record) in tables
            .history
            .iter()
            .filter(|(_, it)| it.state != State::Present)
        {
            tables.departed[usize::from(key.home == NodeKey::ThisAgent)]
                .insert((record.since, key.clone()));
        }
        tables.pending_by_age = tables
            .pending
            .iter()
            .map(|(key, it)| (it.recorded_at, key.clone()))
            .collect();
        Ok(tables)
    }

    /// A full history forgets its oldest record to make room. Any other full table refuses the new one.
    pub fn apply(&mut self, change: Change) -> Result<(), Full> {
        match change {
            Change::Ledger(key, entry) => self.ledger.set(key, entry),
            Change::Pending(key, pending) => self.set_pending(key, pending),
            Change::Link(key, link) => self.links.set(key, link),
            Change::Lease(key, lease) => self.leases.set(key, lease),
            Change::History(key, record) => self.set_history(key, record),
            Change::LastAgent(agent) => {
                self.last_agent_changed |= self.last_agent != agent;
                self.last_agent = agent;
                Ok(())
            }
        }
    }

    /// The history of what has left this agent, or else other nodes, oldest first.
    pub fn departed(&self, from_this_agent: bool) -> impl Iterator<Item = &(Timestamp, Key)> {
        self.departed[usize::from(from_this_agent)].iter()
    }

    /// Queued removals, oldest first.
    pub fn pending_by_age(&self) -> impl Iterator<Item = &(Timestamp, Key)> {
        self.pending_by_age.iter()
    }

    /// The changes that move this datacenter's records from one node to another, whose own records stand.
    pub fn moves(&self, from: &NodeKey, to: &NodeKey) -> Vec<Change> {
        self.rekeyed(&|key| {
            if key.home == *from && key.scope.is_local() {
                key.on(to)
            } else {
                key.clone()
            }
        })
    }

    /// The scopes of each table in turn, found without a scan.
    pub fn scopes(&self) -> impl Iterator<Item = &Scope> {
        let Self {
            ledger,
            pending,
            links,
            leases,
            history,
            ..
        } = self;
        ledger
            .scopes()
            .chain(pending.scopes())
            .chain(links.scopes())
            .chain(leases.scopes())
            .chain(history.scopes())
    }

    /// The changes that give each record its new key, unless that has one already.
    pub fn rekeyed(&self, new_key: &dyn Fn(&Key) -> Key) -> Vec<Change> {
        fn of<V: Record>(
            table: &Table<V>,
            new_key: &dyn Fn(&Key) -> Key,
            set: fn(Key, Option<V>) -> Change,
        ) -> Vec<Change> {
            let rows = table
                .iter()
                .map(|(key, value)| (key, new_key(key), value))
                .filter(|(old, new, _)| *old != new);
            let moved = |(old, new, value): (&Key, Key, &V)| {
                let kept = table.get(&new).unwrap_or(value).clone();
                [set(old.clone(), None), set(new, Some(kept))]
            };
            rows.flat_map(moved).collect()
        }
        [
            of(&self.ledger, new_key, Change::Ledger),
            of(&self.pending, new_key, Change::Pending),
            of(&self.links, new_key, Change::Link),
            of(&self.leases, new_key, Change::Lease),
            of(&self.history, new_key, Change::History),
        ]
        .concat()
    }

    pub(super) fn take_changes(&mut self) -> [Unencoded; 6] {
        let agent = std::mem::take(&mut self.last_agent_changed).then(|| self.last_agent.clone());
        let encode_agent = |agent: Option<LastAgent>| {
            let row = agent.as_ref().map(serde_json::to_string).transpose()?;
            Ok(Write {
                table: META.into(),
                key: LAST_AGENT.to_owned(),
                row,
            })
        };
        [
            self.ledger.take_changes(),
            self.pending.take_changes(),
            self.links.take_changes(),
            self.leases.take_changes(),
            self.history.take_changes(),
            Box::new(move || agent.into_iter().map(encode_agent).collect()),
        ]
    }

    fn set_pending(&mut self, key: Key, pending: Option<Pending>) -> Result<(), Full> {
        let place = |pending: &Pending| (pending.recorded_at, key.clone());
        let (before, after) = (
            self.pending.get(&key).map(place),
            pending.as_ref().map(place),
        );
        self.pending.set(key, pending)?;
        before.map(|place| self.pending_by_age.remove(&place));
        self.pending_by_age.extend(after);
        Ok(())
    }

    fn set_history(&mut self, key: Key, record: Option<InstanceState>) -> Result<(), Full> {
        let place = |record: &InstanceState| {
            (record.state != State::Present).then(|| (record.since, key.clone()))
        };
        let (before, after) = (
            self.history.get(&key).and_then(place),
            record.as_ref().and_then(place),
        );
        let departed = &mut self.departed[usize::from(key.home == NodeKey::ThisAgent)];
        let mut outcome = Ok(());
        if let (None, Some(_)) = (&before, &after)
            && departed.len() >= self.max_departed
            && let Some((_, oldest)) = departed.pop_first()
        {
            self.history.set(oldest, None)?;
            outcome = Err(Full("recent"));
        }
        self.history.set(key, record).map_err(|_| Full("recent"))?;
        before.map(|place| departed.remove(&place));
        departed.extend(after);
        outcome
    }
}
