//! What the shim remembers of each address and port of its host: whom it was open for, and who has it now.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::Duration;

use crate::clock::Moment;
use crate::model::{Key, Listener};
use crate::rules::RETENTION;
use crate::store::{Change, Fingerprint, Handover, OpenPort, Tables};

/// A service that first comes later than this after a port has opened again is only one more name for its process.
const NEWCOMER_WITHIN: Duration = Duration::from_secs(60);
/// A process with several names registers them one after another.
const REGISTERS_WITHIN: Duration = Duration::from_secs(2);
/// A port that is in use has that noted on disk this often.
const USE_NOTED_EVERY: Duration = Duration::from_secs(60 * 60);
/// With more names than this, a port forgets those that no instance has.
const NAMES_KEPT: usize = 16;

/// An instance at one address and port.
#[derive(Clone, Copy, Debug)]
pub struct Registered<'a> {
    pub service: &'a str,
    /// When it was last registered through the shim, or else first listed.
    pub at: Moment,
    /// If so, the shim would see it register again.
    pub is_through_shim: bool,
    /// The token that registered it. `None` with ACLs off, and if it came around the shim.
    pub registrant: Option<Fingerprint>,
    /// It is there only because the shim took the open port for its own.
    pub was_restored_by_port: bool,
}

/// One look at one address and port.
pub struct Look<'a> {
    pub listeners: &'a [Listener],
    pub instances: &'a [Registered<'a>],
    /// `None` for the shim's first.
    pub previous_at: Option<Moment>,
    pub now: Moment,
}

/// What its port says of one instance.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PortState {
    /// Its host name has yet to be looked up.
    Unknown,
    /// The host's table does not cover it, or has never shown it to be open.
    NeverOpen,
    Open,
    Closed {
        address: String,
        since: Moment,
    },
    /// It closed, and another service has it now.
    Taken,
}

/// `None` for a port that has never been seen open.
pub fn after_look(earlier: Option<&OpenPort>, look: &Look<'_>) -> Option<OpenPort> {
    let mut port = match (earlier, look.listeners.first()) {
        (Some(earlier), _) => earlier.clone(),
        (None, Some(listener)) => OpenPort {
            listener: *listener,
            services: BTreeSet::new(),
            displaced: BTreeMap::new(),
            closed_at: None,
            handover: None,
            used_at: look.now,
        },
        (None, None) => return None,
    };
    if port.used_at.age(look.now) >= USE_NOTED_EVERY {
        port.used_at = look.now;
    }
    let Some(listener) = look.listeners.first() else {
        // It may have closed right after the look before, and its owner may have registered since.
        port.closed_at
            .get_or_insert(look.previous_at.unwrap_or(look.now));
        port.handover = None;
        return Some(port);
    };
    if port.closed_at.is_some() || !look.listeners.contains(&port.listener) {
        begin_handover(&mut port, *listener, look);
    }
    note_services(&mut port, look);
    end_handover(&mut port, look);
    Some(port)
}

/// `instances` are all that are at this address and port, `instance` among them.
pub fn state_of(
    instance: &Registered<'_>,
    address: SocketAddr,
    port: &OpenPort,
    instances: &[Registered<'_>],
) -> PortState {
    let is_owner = |other: &Registered<'_>| port.services.contains(other.service);
    let has_owner =
        instances.iter().any(is_owner) && !port.handover.iter().any(|it| it.is_unclaimed);
    match port.closed_at {
        _ if has_owner && is_displaced(port, instance) => PortState::Taken,
        None => PortState::Open,
        Some(since) if port.was_open_for(instance.service) => PortState::Closed {
            address: address.to_string(),
            since,
        },
        Some(_) => PortState::NeverOpen,
    }
}

/// For a service that answers where the table shows nothing, as it does through a firewall's rule.
pub fn forget(tables: &Tables, address: SocketAddr, service: &str) -> Option<Change> {
    let key = Key::of_port(address);
    let mut port = tables.ports.get(&key)?.clone();
    port.services.remove(service);
    port.displaced.remove(service);
    Some(Change::Port(key, Some(port)))
}

/// The displaced service is taken to have been registered again.
pub fn reinstate(tables: &Tables, address: SocketAddr, service: &str) -> Option<Change> {
    let key = Key::of_port(address);
    let mut port = tables.ports.get(&key)?.clone();
    port.displaced.remove(service)?;
    port.services.insert(service.to_owned());
    Some(Change::Port(key, Some(port)))
}

pub fn is_unused(port: &OpenPort, now: Moment) -> bool {
    port.used_at.age(now) > RETENTION
}

fn is_displaced(port: &OpenPort, instance: &Registered<'_>) -> bool {
    let since = port.displaced.get(instance.service);
    since.is_some_and(|since| instance.at < *since)
}

fn begin_handover(port: &mut OpenPort, listener: Listener, look: &Look<'_>) {
    let is_new_user = listener.user != port.listener.user;
    // If the shim was down, it has missed any register that the former owner made on its return.
    let closed_at = port.closed_at.take().or(look.previous_at);
    port.handover = closed_at
        .or(is_new_user.then_some(look.now))
        .map(|closed_at| Handover {
            former: port.services.clone(),
            closed_at,
            opened_at: look.now,
            newcomer_since: None,
            is_new_user,
            is_unclaimed: false,
        });
    if port.handover.is_none() {
        reinstate_all(port);
    }
    port.listener = listener;
}

/// The port has a new listener, and nothing says whose that is.
fn reinstate_all(port: &mut OpenPort) {
    port.services
        .extend(std::mem::take(&mut port.displaced).into_keys());
}

fn note_services(port: &mut OpenPort, look: &Look<'_>) {
    for instance in look.instances {
        if !port.services.contains(instance.service) && !is_displaced(port, instance) {
            port.displaced.remove(instance.service);
            port.services.insert(instance.service.to_owned());
        }
    }
    if port.services.len() + port.displaced.len() > NAMES_KEPT.max(2 * look.instances.len()) {
        let is_in_use = |name: &String| look.instances.iter().any(|it| it.service == name);
        port.services.retain(is_in_use);
        port.displaced.retain(|name, _| is_in_use(name));
    }
}

/// Once a newcomer has had the port for a moment, those that had it before are displaced, unless one is back.
fn end_handover(port: &mut OpenPort, look: &Look<'_>) {
    let Some(mut handover) = port.handover.take() else {
        return;
    };
    let (former, newcomers): (Vec<&Registered<'_>>, Vec<_>) = look
        .instances
        .iter()
        .filter(|instance| port.services.contains(instance.service))
        .partition(|instance| handover.former.contains(instance.service));
    if former
        .iter()
        .any(|instance| instance.at >= handover.closed_at)
    {
        return;
    }
    if newcomers.is_empty() {
        let open_for = handover.opened_at.age(look.now);
        handover.is_unclaimed = open_for >= REGISTERS_WITHIN;
        match open_for < NEWCOMER_WITHIN {
            true => port.handover = Some(handover),
            false => reinstate_all(port),
        }
        return;
    }
    if handover
        .newcomer_since
        .get_or_insert(look.now)
        .age(look.now)
        < REGISTERS_WITHIN
    {
        port.handover = Some(handover);
        return;
    }
    // Consul shows no trace of an identical register. So a process that goes around the shim
    // may only have gained a name at its restart, unless the port is another user's now.
    // And anybody may register any port, so another token's word is not enough either.
    let is_in_doubt = |instance: &Registered<'_>| {
        let is_disputed = newcomers
            .iter()
            .all(|it| it.registrant != instance.registrant);
        !instance.is_through_shim || is_disputed && !instance.was_restored_by_port
    };
    let may_be_back = |name: &str| {
        !handover.is_new_user
            && former
                .iter()
                .any(|it| it.service == name && is_in_doubt(it))
    };
    for name in handover.former.iter().filter(|name| !may_be_back(name)) {
        port.services.remove(name);
        port.displaced.insert(name.clone(), handover.closed_at);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Clone, Copy, Debug)]
    enum Step {
        Opens,
        OpensAsAnotherUser,
        Closes,
        Registers(&'static str),
        RegistersAround(&'static str),
        RegistersWithAnotherToken(&'static str),
        Leaves(&'static str),
        Waits(u64),
        /// The next step happens while the shim is down.
        Unseen,
    }
    use Step::*;

    /// The shim looks after each step, and each takes a tenth of a second.
    fn states_after(steps: &[Step]) -> String {
        let (mut port, mut listener, mut inode) = (None, None, 0);
        let mut instances = BTreeMap::<&str, Registered<'_>>::new();
        let (mut now, mut previous_at) = (Moment::default(), None);
        for step in steps {
            now = now + Duration::from_millis(100);
            match *step {
                Opens | OpensAsAnotherUser => {
                    inode += 1;
                    let user = matches!(step, OpensAsAnotherUser).into();
                    listener = Some(Listener { inode, user });
                }
                Closes => listener = None,
                Registers(service)
                | RegistersAround(service)
                | RegistersWithAnotherToken(service) => {
                    let is_through_shim = !matches!(step, RegistersAround(_));
                    instances.insert(
                        service,
                        Registered {
                            service,
                            at: now,
                            is_through_shim,
                            was_restored_by_port: false,
                            registrant: matches!(step, RegistersWithAnotherToken(_))
                                .then_some(Fingerprint([1; 16])),
                        },
                    );
                }
                Leaves(service) => drop(instances.remove(service)),
                Waits(seconds) => now = now + Duration::from_secs(seconds),
                Unseen => {
                    previous_at = None;
                    continue;
                }
            }
            let instances = Vec::from_iter(instances.values().copied());
            let look = Look {
                listeners: listener.as_slice(),
                instances: &instances,
                previous_at,
                now,
            };
            port = after_look(port.as_ref(), &look);
            previous_at = Some(now);
        }
        let instances = Vec::from_iter(instances.into_values());
        let word = |instance: &Registered<'_>| {
            let address = "10.0.0.1:80".parse().unwrap();
            let state = port
                .as_ref()
                .map(|port| state_of(instance, address, port, &instances));
            let state = format!("{:?}", state.unwrap_or(PortState::NeverOpen));
            format!("{} {}", instance.service, state.split(' ').next().unwrap())
        };
        Vec::from_iter(instances.iter().map(word)).join(", ")
    }

    #[test]
    fn a_port_is_closed_only_for_a_service_that_it_has_been_open_for() {
        for (steps, expected) in [
            (&[Registers("a")][..], "a NeverOpen"),
            (&[Registers("a"), Opens], "a Open"),
            (&[Opens, Registers("a"), Closes], "a Closed"),
            (&[Opens, Registers("a"), Unseen, Closes], "a Closed"),
            (&[Opens, Registers("a"), Closes, Opens], "a Open"),
            (
                &[Opens, Registers("a"), Leaves("a"), Closes, Registers("a")],
                "a Closed",
            ),
            (
                &[Opens, Registers("a"), Closes, Registers("b")],
                "a Closed, b NeverOpen",
            ),
        ] {
            assert_eq!(states_after(steps), expected, "{steps:?}");
        }
    }

    #[test]
    fn a_port_is_taken_only_by_a_newcomer_and_only_from_those_that_do_not_return() {
        let (taken, shared) = ("a Taken, b Open", "a Open, b Open");
        for (steps, expected) in [
            (&[Closes, Opens, Registers("b"), Waits(2)][..], taken),
            (
                &[Closes, Registers("b"), Waits(600), Opens, Waits(2)],
                taken,
            ),
            // A restart can be quicker than two looks.
            (&[Opens, Registers("b"), Waits(2)], taken),
            (&[Closes, Opens, RegistersAround("b"), Waits(2)], taken),
            (&[Closes, Opens, Registers("b")], shared),
            (
                &[Closes, Opens, RegistersWithAnotherToken("b"), Waits(2)],
                shared,
            ),
            (
                &[
                    Closes,
                    OpensAsAnotherUser,
                    RegistersWithAnotherToken("b"),
                    Waits(2),
                ],
                taken,
            ),
            (&[Registers("b"), Waits(2)], shared),
            (
                &[Closes, Opens, Waits(60), Registers("b"), Waits(2)],
                shared,
            ),
            (
                &[Closes, Opens, Registers("b"), Registers("a"), Waits(2)],
                shared,
            ),
            (
                &[Closes, Registers("a"), Opens, Registers("b"), Waits(2)],
                shared,
            ),
            (
                &[Registers("b"), Closes, Opens, Registers("b"), Waits(2)],
                shared,
            ),
            (&[Unseen, Opens, Registers("b"), Waits(2)], shared),
            (
                &[Unseen, OpensAsAnotherUser, Registers("b"), Waits(2)],
                taken,
            ),
            (
                &[
                    RegistersAround("a"),
                    Waits(1),
                    Closes,
                    Opens,
                    Registers("b"),
                    Waits(2),
                ],
                shared,
            ),
            (
                &[
                    RegistersAround("a"),
                    Waits(1),
                    OpensAsAnotherUser,
                    Registers("b"),
                    Waits(2),
                ],
                taken,
            ),
        ] {
            let steps = [&[Opens, Registers("a"), Waits(1)], steps].concat();
            assert_eq!(states_after(&steps), expected, "{steps:?}");
        }
    }

    #[test]
    fn it_stays_taken_until_it_is_registered_again_or_the_other_has_lost_the_port() {
        for (steps, expected) in [
            (&[Closes][..], "a Taken, b Closed"),
            (
                &[Closes, Leaves("b"), Opens, Registers("b"), Waits(2)],
                "a Taken, b Open",
            ),
            (&[Registers("a")], "a Open, b Open"),
            (&[Closes, Opens], "a Taken, b Open"),
            (&[Closes, Opens, Waits(2)], "a Open, b Open"),
            (
                &[Closes, Opens, Waits(60), Registers("b")],
                "a Open, b Open",
            ),
            (
                &[Closes, Opens, Waits(2), Registers("b")],
                "a Taken, b Open",
            ),
            (&[Unseen, Opens], "a Open, b Open"),
            (&[Leaves("b")], "a Open"),
            (&[Leaves("b"), Closes], "a Closed"),
            (
                &[Closes, Opens, Registers("a"), Waits(2)],
                "a Open, b Taken",
            ),
        ] {
            let taken = [
                Opens,
                Registers("a"),
                Waits(1),
                Closes,
                Opens,
                Registers("b"),
                Waits(2),
            ];
            assert_eq!(
                states_after(&[&taken, steps].concat()),
                expected,
                "{steps:?}"
            );
        }
    }
}
