//! Everything that the shim remembers, as plain data. The rules read it, and only a [`Change`] alters it.

use std::collections::BTreeSet;

use jiff::SignedDuration;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::change::{Change, Edit};
use super::definitions::Definitions;
use super::encoded::{Contents, META, Write};
use super::pause::Pause;
use super::ports::OpenPort;
use super::records::{LastAgent, Lease, Presence, QueuedRemoval, Record, SeenAt};
use super::table::{Row, Table, Unencoded};
use crate::clock::Moment;
use crate::model::{Id, Instance, Key, Kind, NodeKey, Scope};

const LAST_AGENT: &str = "last-agent";
const CLOCK_LEAD: &str = "clock-lead";
const PAUSE: &str = "pause";

#[derive(Clone, Copy, Default)]
pub struct Limits {
    /// Also bounds links, leases, ports and present instances, of which there is at most one for each instance.
    pub ledger: usize,
    pub pending: usize,
    /// Bounds the memory of what has left this agent, and separately that of other nodes.
    pub recent: usize,
    pub definition_bytes: usize,
}

/// The limit that kept a change out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Full {
    Definitions,
    Ledger,
    Leases,
    Links,
    Pending,
    Ports,
    Recent,
}

/// How many records have each part.
#[derive(Clone, Copy, Default)]
struct Counts {
    states: usize,
    ledger: usize,
    links: usize,
}

pub struct Tables {
    /// A proxy is indexed under its destination. A service is also indexed under the checks
    /// that were registered inside it, and while it may be there, under its name taken as an ID.
    pub records: Table<Record>,
    pub definitions: Definitions,
    pub leases: Table<Lease>,
    /// By [`Key::of_port`].
    pub ports: Table<OpenPort>,
    pub last_agent: Option<LastAgent>,
    /// See [`crate::clock::Clock::lead`].
    pub clock_lead: SignedDuration,
    pub pause: Option<Pause>,
    has_meta_changed: bool,
    limits: Limits,
    counts: Counts,
    /// What has left other nodes, and this agent, oldest first.
    departed: [BTreeSet<(Moment, Key)>; 2],
    queued: BTreeSet<(Moment, Key)>,
    ejected: BTreeSet<(Moment, Key)>,
    suspended_ejections: BTreeSet<(Moment, Key)>,
}

static NO_RECORD: Record = Record {
    instance: None,
    tags: Vec::new(),
    state: None,
    ledger: None,
    removal: None,
    is_watched_link: false,
    local_service: None,
    ejection: None,
    unanswered: Vec::new(),
    unanswered_readmit: None,
};

impl Row for Record {
    fn index_keys(&self, own: &Key) -> Vec<Key> {
        let Some(instance) = self.instance.as_ref().filter(|_| own.kind == Kind::Service) else {
            return Vec::new();
        };
        let may_be_there = self.presence().is_some_and(Presence::may_be_there);
        let name = Id::new(&instance.name).filter(|_| may_be_there);
        let services = name.into_iter().chain([instance.family_id().clone()]);
        let checks = self
            .ledger
            .iter()
            .flat_map(|entry| entry.check_settle_times.keys());
        services
            .filter(|id| *id != own.id)
            .map(|id| own.neighbour(&id))
            .chain(checks.filter_map(|check| Some(own.check(&Id::new(check)?))))
            .collect()
    }
}

impl Row for Lease {}

impl Row for OpenPort {}

impl Tables {
    pub fn new(limits: Limits) -> Self {
        Self {
            records: Table::new("records"),
            definitions: Definitions::new(),
            leases: Table::new("leases"),
            ports: Table::new("ports"),
            last_agent: None,
            clock_lead: SignedDuration::ZERO,
            pause: None,
            has_meta_changed: false,
            limits,
            counts: Counts::default(),
            departed: Default::default(),
            queued: BTreeSet::new(),
            ejected: BTreeSet::new(),
            suspended_ejections: BTreeSet::new(),
        }
    }

    /// Lowering a limit loses nothing that is recorded.
    pub fn set_limits(&mut self, limits: Limits) {
        self.limits = limits;
    }

    /// An empty one if the shim knows nothing of that key.
    pub fn record(&self, key: &Key) -> &Record {
        self.records.get(key).unwrap_or(&NO_RECORD)
    }

    pub fn removal(&self, key: &Key) -> Option<&QueuedRemoval> {
        self.record(key).removal.as_deref()
    }

    /// The records of the proxies that name this key's ID.
    pub fn proxies_of<'t>(
        &'t self,
        key: &Key,
    ) -> impl Iterator<Item = (&'t Key, &'t Record)> + use<'t> {
        let id = key.id.clone();
        self.records.indexed_under(key).filter(move |(_, record)| {
            let instance = record.instance.as_ref();
            instance.is_some_and(|proxy| *proxy.family_id() == id)
        })
    }

    /// What has left this agent, or else other nodes, oldest first.
    pub fn departed(
        &self,
        from_this_agent: bool,
    ) -> impl DoubleEndedIterator<Item = &(Moment, Key)> {
        self.departed[usize::from(from_this_agent)].iter()
    }

    /// The keys of the queued removals, oldest first.
    pub fn queued(&self) -> impl ExactSizeIterator<Item = &(Moment, Key)> {
        self.queued.iter()
    }

    /// The instances that are ejected, or may be, oldest first.
    pub fn ejected(&self) -> impl ExactSizeIterator<Item = &(Moment, Key)> {
        self.ejected.iter()
    }

    /// Those too whose ejection is suspended.
    pub fn with_an_ejection(&self) -> impl Iterator<Item = &Key> {
        let all = self.ejected.iter().chain(&self.suspended_ejections);
        all.map(|(_, key)| key)
    }

    pub fn has_room_to_queue(&self, key: &Key) -> bool {
        self.queued.len() < self.limits.pending || self.removal(key).is_some()
    }

    pub fn ledger_entries(&self) -> usize {
        self.counts.ledger
    }

    /// The scopes of each table in turn, found without a scan.
    pub fn scopes(&self) -> impl Iterator<Item = &Scope> {
        self.records
            .scopes()
            .chain(self.definitions.scopes())
            .chain(self.leases.scopes())
    }

    /// The latest time in any record.
    pub fn latest_moment(&self) -> Moment {
        let of_records = self.records.iter().flat_map(|(_, record)| {
            [
                record.state.as_ref().map(|state| state.since),
                record.ledger.as_ref().map(|entry| entry.registered_at),
                record.removal.as_ref().map(|removal| removal.recorded_at),
            ]
        });
        of_records.flatten().max().unwrap_or_default()
    }

    /// Returns the limits that have kept a change out.
    pub fn apply(&mut self, changes: Vec<Change>) -> Vec<Full> {
        let mut refusals = Vec::new();
        let mut edited = Vec::new();
        for change in changes {
            match change {
                Change::Record(key, edit) => {
                    refusals.extend(self.edit(&key, edit));
                    edited.push(key);
                }
                Change::Definition(key, definition) => {
                    let new = definition.map(|it| *it);
                    let limit = self.limits.definition_bytes;
                    if !self.definitions.set(&key, new, limit) {
                        refusals.push(Full::Definitions);
                    }
                }
                Change::Lease(key, Some(_))
                    if self.leases.len() >= self.limits.ledger
                        && self.leases.get(&key).is_none() =>
                {
                    refusals.push(Full::Leases);
                }
                Change::Lease(key, lease) => self.leases.set(key, lease),
                Change::Port(key, Some(_))
                    if self.ports.len() >= self.limits.ledger && self.ports.get(&key).is_none() =>
                {
                    refusals.push(Full::Ports);
                }
                Change::Port(key, port) => self.ports.set(key, port),
                Change::LastAgent(agent) => {
                    self.has_meta_changed |= self.last_agent.as_ref() != Some(&agent);
                    self.last_agent = Some(agent);
                }
                Change::ClockLead(lead) => {
                    self.has_meta_changed = true;
                    self.clock_lead = lead;
                }
                Change::Pause(pause) => {
                    self.has_meta_changed = true;
                    self.pause = pause;
                }
            }
        }
        for key in edited {
            if self.record(&key).is_empty() {
                self.records.set(key, None);
            }
        }
        refusals
    }

    /// The changes that queue a removal of `instance`, which may be unknown.
    pub fn to_queue(
        &self,
        key: &Key,
        instance: Option<&Instance>,
        removal: QueuedRemoval,
    ) -> Vec<Change> {
        let known = self.record(key).instance.as_ref();
        let is_another = |meant: &&Instance| {
            known.is_some_and(|it| !it.describes(meant) && !meant.describes(it))
        };
        let removal = QueuedRemoval {
            other_instance: instance.filter(is_another).cloned(),
            ..removal
        };
        let first_sighting = instance.filter(|_| known.is_none()).cloned();
        let edits = first_sighting.map(|instance| Edit::Instance(instance, SeenAt::Catalog));
        edits
            .into_iter()
            .chain([Edit::Removal(Some(removal.into()))])
            .map(|edit| edit.of(key))
            .collect()
    }

    /// For tables that were read from a disk which had stopped taking writes.
    pub(super) fn doubt_queued_removals(&mut self) {
        let doubted = self.queued().filter_map(|(_, key)| {
            let removal = QueuedRemoval {
                may_be_cancelled: true,
                ..self.removal(key)?.clone()
            };
            Some(Edit::Removal(Some(removal.into())).of(key))
        });
        self.apply(doubted.collect());
    }

    fn edit(&mut self, key: &Key, edit: Edit) -> Option<Full> {
        let mut record = self.record(key).clone();
        let mut overflow = None;
        let Limits { ledger, recent, .. } = self.limits;
        match edit {
            Edit::Instance(found, seen_at) => {
                if record.note_instance(record.best_of(&found, seen_at).clone()) {
                    self.end_links_to(key);
                }
            }
            Edit::Tags(tags) => record.tags = tags,
            Edit::LocalService(local) => record.local_service = local,
            Edit::Ejection(ejection) => record.ejection = ejection,
            Edit::Unanswered(removals) => record.unanswered = removals,
            Edit::UnansweredReadmit(sent_at) => record.unanswered_readmit = sent_at,
            Edit::State(Some(_))
                if record.state.is_none()
                    && self.counts.states >= ledger.saturating_add(recent.saturating_mul(2)) =>
            {
                return Some(Full::Recent);
            }
            Edit::State(state) => {
                let was_departed = departed_at(&record).is_some();
                record.state = state;
                if !was_departed && departed_at(&record).is_some() {
                    overflow = self.make_room_among_departed(key);
                }
            }
            Edit::Ledger(Some(_)) if record.ledger.is_none() && self.counts.ledger >= ledger => {
                return Some(Full::Ledger);
            }
            Edit::Ledger(entry) => record.ledger = entry,
            Edit::Removal(Some(_)) if !self.has_room_to_queue(key) => return Some(Full::Pending),
            Edit::Removal(removal) => record.removal = removal,
            Edit::WatchLink(true) if !record.is_watched_link && self.counts.links >= ledger => {
                return Some(Full::Links);
            }
            Edit::WatchLink(is_watched) => record.is_watched_link = is_watched,
            Edit::Whole(whole) => record = *whole,
        }
        self.count(key, false);
        self.records.set(key.clone(), Some(record));
        self.count(key, true);
        overflow
    }

    /// A link is between two instances, and does not pass to a new one under the destination's ID.
    fn end_links_to(&mut self, destination: &Key) {
        let proxies = self.proxies_of(destination);
        let ends = proxies.map(|(key, _)| Edit::WatchLink(false).of(key));
        self.apply(ends.collect());
    }

    /// Unlike the other limits, this one forgets the oldest, and takes the new one.
    fn make_room_among_departed(&mut self, key: &Key) -> Option<Full> {
        let departed = &self.departed[usize::from(key.node == NodeKey::ThisAgent)];
        let (_, oldest) = departed
            .first()
            .filter(|_| departed.len() >= self.limits.recent)?;
        self.apply(vec![Edit::State(None).of(oldest)]);
        Some(Full::Recent)
    }

    /// Adds a record to the counts and the lists by age, or takes it out of them.
    fn count(&mut self, key: &Key, is_added: bool) {
        let Some(record) = self.records.get(key) else {
            return;
        };
        for (count, has_part) in [
            (&mut self.counts.states, record.state.is_some()),
            (&mut self.counts.ledger, record.ledger.is_some()),
            (&mut self.counts.links, record.is_watched_link),
        ] {
            let step = usize::from(has_part);
            *count = if is_added {
                *count + step
            } else {
                *count - step
            };
        }
        let departed = &mut self.departed[usize::from(key.node == NodeKey::ThisAgent)];
        let queued_at = record.removal.as_ref().map(|removal| removal.recorded_at);
        let ejections = match record.ejection_in_force() {
            Some(_) => &mut self.ejected,
            None => &mut self.suspended_ejections,
        };
        let ejected_at = record.ejection.as_ref().map(|ejection| ejection.since);
        for (list, since) in [
            (departed, departed_at(record)),
            (&mut self.queued, queued_at),
            (ejections, ejected_at),
        ] {
            match since.map(|since| (since, key.clone())) {
                Some(place) if is_added => list.insert(place),
                Some(place) => list.remove(&place),
                None => false,
            };
        }
    }

    pub(super) fn load(contents: &mut Contents, limits: Limits) -> serde_json::Result<Self> {
        let mut tables = Self::new(limits);
        tables.last_agent = read_meta(contents, LAST_AGENT)?;
        tables.clock_lead = read_meta(contents, CLOCK_LEAD)?.unwrap_or_default();
        tables.pause = read_meta(contents, PAUSE)?;
        tables.records.load(contents)?;
        tables.definitions.load(contents)?;
        tables.leases.load(contents)?;
        tables.ports.load(contents)?;
        let keys: Vec<Key> = tables.records.iter().map(|(key, _)| key.clone()).collect();
        for key in keys {
            tables.count(&key, true);
        }
        Ok(tables)
    }

    pub(super) fn take_changes(&mut self) -> [Unencoded; 5] {
        let has_changed = std::mem::take(&mut self.has_meta_changed);
        let meta =
            has_changed.then(|| (self.last_agent.clone(), self.clock_lead, self.pause.clone()));
        let encode_meta = move || match meta {
            Some((agent, lead, pause)) => Ok(vec![
                write_meta(LAST_AGENT, agent)?,
                write_meta(CLOCK_LEAD, Some(lead))?,
                write_meta(PAUSE, pause)?,
            ]),
            None => Ok(Vec::new()),
        };
        [
            self.records.take_changes(),
            self.definitions.take_changes(),
            self.leases.take_changes(),
            self.ports.take_changes(),
            Box::new(encode_meta),
        ]
    }
}

fn departed_at(record: &Record) -> Option<Moment> {
    let state = record.state.as_ref()?;
    (state.presence != Presence::Present).then_some(state.since)
}

fn read_meta<T: DeserializeOwned>(contents: &Contents, key: &str) -> serde_json::Result<Option<T>> {
    let row = contents.get(META).and_then(|meta| meta.get(key.as_bytes()));
    row.map(|row| serde_json::from_slice(row)).transpose()
}

fn write_meta(key: &str, value: Option<impl Serialize>) -> serde_json::Result<Write> {
    Ok(Write {
        table: META.into(),
        key: key.to_owned(),
        row: value.as_ref().map(serde_json::to_string).transpose()?,
    })
}
