//! Reads the host's table of listening sockets several times a second, and tells the ejector
//! and the reaper what it says of each of the own agent's instances. It dials nothing.

mod addresses;
mod instances;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use self::addresses::Addresses;
use self::instances::{Instances, Reachable};
use super::watcher::WatchersList;
use crate::clock::Moment;
use crate::engine::Engine;
use crate::host::Sockets;
use crate::model::{Id, Key, Listener};
use crate::rules::ejection::ports::{self, Look, PortState, Registered};
use crate::store::{Change, Tables};

/// Between two reads of the table: 60 times as long as the last took, within these bounds.
const PAUSE: Range<Duration> = Duration::from_millis(200)..Duration::from_millis(500);
const FORGET_EVERY: Duration = Duration::from_secs(60 * 60);

/// `None` until the agent has been listed.
pub(super) type LatestPorts = watch::Receiver<Option<Arc<Ports>>>;

pub(super) struct Ports {
    pub instances: Arc<Instances>,
    /// An instance that is not here has never been seen open.
    states: BTreeMap<Id, PortState>,
    /// The address and port of each that is [`PortState::Taken`].
    pub taken_at: BTreeMap<Id, SocketAddr>,
    /// Why the table says nothing of the agent's instances, if it does not.
    pub blind: Option<String>,
}

impl Ports {
    pub fn state_of(&self, id: &Id) -> &PortState {
        self.states.get(id).unwrap_or(&PortState::NeverOpen)
    }

    pub fn any_is_closed(&self) -> bool {
        let mut states = self.states.values();
        states.any(|state| matches!(state, PortState::Closed { .. } | PortState::Taken))
    }
}

pub(super) struct PortWatcher {
    engine: Arc<Engine>,
    list: WatchersList,
    latest: watch::Sender<Option<Arc<Ports>>>,
    addresses: Addresses,
    instances: Option<Arc<Instances>>,
    table: Result<Arc<Sockets>, String>,
    read_at: Option<Moment>,
    /// Whatever has been open since the list before. An app can die before any list has shown it.
    open_since_list: Sockets,
    /// Time alone can change a state.
    has_handover: bool,
    forgot_at: Option<Instant>,
}

impl PortWatcher {
    pub fn new(engine: Arc<Engine>, mut list: WatchersList) -> Self {
        list.mark_changed();
        Self {
            engine,
            list,
            latest: watch::Sender::default(),
            addresses: Addresses::default(),
            instances: None,
            table: Ok(Arc::default()),
            read_at: None,
            open_since_list: Sockets::default(),
            has_handover: false,
            forgot_at: None,
        }
    }

    pub fn latest(&self) -> LatestPorts {
        self.latest.subscribe()
    }

    pub async fn run(mut self) {
        let mut pause = PAUSE.start;
        loop {
            // With nothing to eject, the reaper's counts can wait for the next list.
            let is_urgent = self.engine.policy.get().ejects && self.table.is_ok();
            let has_new_list = tokio::select! {
                biased;
                Ok(()) = self.list.changed() => true,
                () = sleep(pause), if is_urgent => false,
                else => return,
            };
            let began = Instant::now();
            let table = self.engine.prober.listeners().await;
            let has_ports = self.instances.iter().any(|all| !all.with_port.is_empty());
            pause = match has_ports {
                true => (began.elapsed() * 60).clamp(PAUSE.start, PAUSE.end),
                false => PAUSE.end,
            };
            let table = table
                .map_err(|error| format!("the host's listening sockets cannot be read: {error}"));
            self.look(table, has_new_list);
        }
    }

    fn look(&mut self, table: Result<Arc<Sockets>, String>, has_new_list: bool) {
        let has_new_table = table != self.table;
        let previous_at =
            std::mem::replace(&mut self.read_at, table.is_ok().then(|| self.engine.now()));
        self.table = table;
        let has_new_addresses = self.addresses.take_lookups(&self.engine);
        // While the agent is away, its last instances are still watched.
        let listed = self.list.borrow().clone();
        let earlier = self.instances.clone();
        if let Some(listed) = listed.filter(|_| has_new_list || has_new_addresses) {
            let instances = Arc::new(Instances::new(&self.engine, listed, &mut self.addresses));
            self.note_the_short_lived(&instances, earlier.as_deref(), previous_at);
            self.instances = Some(instances);
            self.open_since_list = self.table.as_deref().cloned().unwrap_or_default();
            self.forget_unused_ports();
        } else if let (Ok(table), true) = (&self.table, has_new_table) {
            self.open_since_list = self.open_since_list.iter().chain(table.iter()).collect();
        }
        let has_news = has_new_table || has_new_list || has_new_addresses || self.has_handover;
        if let Some(instances) = self.instances.clone().filter(|_| has_news) {
            let ports = self.judge(instances, previous_at);
            self.latest.send_replace(Some(Arc::new(ports)));
        }
    }

    /// Notes the ports that were open for instances which only this list has brought to light.
    fn note_the_short_lived(
        &self,
        instances: &Instances,
        earlier: Option<&Instances>,
        previous_at: Option<Moment>,
    ) {
        let (Some(earlier), Ok(table)) = (earlier, &self.table) else {
            return;
        };
        let is_short_lived = |(id, reachable): &(&Id, &Reachable)| {
            let mut sockets = reachable.sockets.iter().flatten();
            !earlier.with_port.contains_key(*id) && !sockets.any(|socket| table.is_open(*socket))
        };
        let new = instances.with_port.iter().filter(is_short_lived);
        // A port that is on record has been watched all along, for the services that had it.
        let by_socket = self.engine.read(|tables| {
            let mut by_socket = group(tables, &self.open_since_list, new);
            by_socket.retain(|socket, _| tables.ports.get(&Key::of_port(*socket)).is_none());
            by_socket
        });
        for (socket, group) in by_socket {
            self.take_in(
                instances,
                socket,
                &group,
                &self.open_since_list,
                previous_at,
            );
        }
    }

    fn judge(&mut self, instances: Arc<Instances>, previous_at: Option<Moment>) -> Ports {
        let elsewhere = || "the agent is on another host".to_owned();
        let mut ports = Ports {
            states: BTreeMap::new(),
            taken_at: BTreeMap::new(),
            blind: self
                .table
                .clone()
                .err()
                .or_else(|| (!self.engine.agent_is_on_this_host()).then(elsewhere)),
            instances: instances.clone(),
        };
        self.has_handover = false;
        let Ok(table) = &self.table else {
            return ports;
        };
        let unresolved = instances
            .with_port
            .iter()
            .filter(|(_, reachable)| reachable.sockets.is_none());
        ports
            .states
            .extend(unresolved.map(|(id, _)| (id.clone(), PortState::Unknown)));
        for (socket, group) in self
            .engine
            .read(|tables| group(tables, table, &instances.with_port))
        {
            let (states, has_handover) =
                self.take_in(&instances, socket, &group, table, previous_at);
            self.has_handover |= has_handover;
            for (id, state) in group.ids.into_iter().zip(states) {
                if state == PortState::Taken {
                    ports.taken_at.insert(id.clone(), socket);
                }
                ports.states.insert(id.clone(), state);
            }
        }
        ports
    }

    /// Brings one port's record up to date. Gives the state of each of its instances, and whether it may be changing hands.
    fn take_in(
        &self,
        instances: &Instances,
        socket: SocketAddr,
        group: &Group<'_>,
        table: &Sockets,
        previous_at: Option<Moment>,
    ) -> (Vec<PortState>, bool) {
        let key = Key::of_port(socket);
        let now = self.engine.now();
        let listeners: Vec<Listener> = table.at(socket).filter(|_| group.is_here).collect();
        let mut outcome = Default::default();
        self.engine.update(|tables| {
            let describe = |id: &&Id| {
                let key = Key::watched(id);
                let record = tables.record(&key);
                let definition = tables.definitions.get(&key);
                let restore = definition.and_then(|it| it.restore.as_ref());
                Registered {
                    service: &instances.listed.entries[*id].instance.name,
                    at: record.state.as_ref().map_or(now, |state| state.since),
                    is_through_shim: record.ledger.as_ref().is_some_and(|entry| entry.at_agent),
                    was_restored_by_port: restore.is_some_and(|it| it.occasion.goes_by_the_port()),
                    registrant: record
                        .registrant()
                        .filter(|_| !self.engine.cluster.acls_are_off()),
                }
            };
            let all: Vec<Registered<'_>> = group.ids.iter().map(describe).collect();
            let look = Look {
                listeners: &listeners,
                instances: &all,
                previous_at,
                now,
            };
            let earlier = tables.ports.get(&key);
            let Some(port) = ports::after_look(earlier, &look) else {
                return Vec::new();
            };
            let states = all
                .iter()
                .map(|instance| ports::state_of(instance, socket, &port, &all));
            outcome = (states.collect(), port.handover.is_some());
            Vec::from_iter((earlier != Some(&port)).then(|| Change::Port(key.clone(), Some(port))))
        });
        outcome
    }

    /// Only after a look has noted which are in use, however long the host was off.
    fn forget_unused_ports(&mut self) {
        if self.forgot_at.get_or_insert_with(Instant::now).elapsed() < FORGET_EVERY {
            return;
        }
        self.forgot_at = None;
        let now = self.engine.now();
        self.engine.update(|tables| {
            let unused = tables
                .ports
                .iter()
                .filter(|(_, port)| ports::is_unused(port, now));
            unused
                .map(|(key, _)| Change::Port(key.clone(), None))
                .collect()
        });
    }
}

/// The instances at one address and port.
#[derive(Default)]
struct Group<'a> {
    ids: Vec<&'a Id>,
    is_here: bool,
}

/// Files each instance under the first of its sockets that is open, or else that has ever been.
/// One whose address has left the host stays under its socket, which counts as closed.
fn group<'a>(
    tables: &Tables,
    table: &Sockets,
    instances: impl IntoIterator<Item = (&'a Id, &'a Reachable)>,
) -> BTreeMap<SocketAddr, Group<'a>> {
    let mut groups = BTreeMap::<_, Group<'_>>::new();
    for (
        id,
        Reachable {
            sockets, is_here, ..
        },
    ) in instances
    {
        let sockets = || sockets.iter().flatten().copied();
        let open = sockets().find(|socket| *is_here && table.is_open(*socket));
        let on_record =
            || sockets().find(|socket| tables.ports.get(&Key::of_port(*socket)).is_some());
        if let Some(socket) = open.or_else(on_record) {
            let group = groups.entry(socket).or_default();
            group.ids.push(id);
            group.is_here |= is_here;
        }
    }
    groups
}
