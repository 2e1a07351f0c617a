//! What makes an instance a suspect although nobody has deregistered it. The
//! reaper and `sweep` both judge by this, at every look and once more before a removal.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::IpAddr;

use crate::consul::{Check, ServiceEntry};
use crate::model::{Endpoint, Id, Kind, LocalService, Probe};
use crate::rules::Finding;
use crate::rules::life::endpoints::Machine;
use crate::rules::life::{Life, test_of_life};

/// When an instance was first and last registered, on any scale that is the same for its whole node.
#[derive(Clone, Copy)]
pub struct Registered {
    pub first: i128,
    pub last: i128,
    /// The client's address, if the shim saw it.
    pub from: Option<IpAddr>,
}

impl Registered {
    /// A register that changes nothing does not show in the catalog.
    pub fn in_catalog(entry: &ServiceEntry) -> Self {
        Self {
            first: entry.create_index.into(),
            last: entry.modify_index.into(),
            from: None,
        }
    }
}

/// An instance with its checks.
pub struct Seen<'a> {
    pub entry: &'a ServiceEntry,
    /// The shim's own are left out.
    pub checks: Vec<&'a Check>,
    /// Where its proxies reach it.
    pub local_services: Vec<&'a LocalService>,
    /// It is, or its node, or its destination.
    pub is_in_maintenance: bool,
}

/// All of a node's instances but Consul's own.
pub fn seen<'a>(
    entries: impl IntoIterator<Item = &'a ServiceEntry>,
    checks: &'a [Check],
) -> Vec<Seen<'a>> {
    let mut by_service: HashMap<&str, Vec<&Check>> = HashMap::new();
    for check in checks.iter().filter(|check| !check.is_shims_own()) {
        by_service.entry(&check.service_id).or_default().push(check);
    }
    let entries: Vec<&ServiceEntry> = entries.into_iter().collect();
    let mut local_services: HashMap<&Id, Vec<&LocalService>> = HashMap::new();
    for proxy in &entries {
        if let Some((destination, local)) = proxy
            .instance
            .destination
            .as_ref()
            .zip(proxy.local_service.as_ref())
        {
            local_services
                .entry(&destination.id)
                .or_default()
                .push(local);
        }
    }
    let resting: HashSet<&str> = checks
        .iter()
        .filter(|it| it.is_maintenance())
        .map(|it| &*it.service_id)
        .collect();
    let with_checks = |entry: &'a ServiceEntry| {
        let id = entry.instance.id.as_str();
        let family = entry.instance.family_id().as_str();
        let checks = by_service.remove(id).unwrap_or_default();
        let is_resting = ["", id, family].iter().any(|it| resting.contains(it));
        Seen {
            entry,
            local_services: local_services
                .remove(&entry.instance.id)
                .unwrap_or_default(),
            is_in_maintenance: is_resting || checks.iter().any(|it| it.mirrors_maintenance()),
            checks,
        }
    };
    entries
        .into_iter()
        .filter(|it| !it.instance.is_consuls_own(Kind::Service))
        .map(with_checks)
        .collect()
}

impl<'a> Seen<'a> {
    /// Whether a closed TCP port would count against it.
    pub fn is_worth_probing(&self) -> bool {
        let is_udp = self.entry.tags.iter().any(|it| it == "udp")
            || self.checks.iter().any(|it| it.kind == "udp");
        !is_udp && !self.is_in_maintenance && self.life(Probe::Unknown) != Life::Alive
    }

    /// Unless a check has run and failed, it must have listened before, which spares UDP and
    /// firewalled services.
    pub fn is_not_listening(&self, probe: Probe, has_listened: bool) -> bool {
        self.is_worth_probing()
            && probe <= Probe::Silent
            && (has_listened || self.has_failed_check())
    }

    /// For `sweep`, which has one look. An app behind a sidecar often listens on loopback alone.
    pub fn may_be_judged_by_one_probe(&self, has_live_proxy: bool) -> bool {
        self.has_failed_check() || self.checks.is_empty() && !has_live_proxy
    }

    pub fn is_critical(&self) -> bool {
        !self.is_in_maintenance && self.checks.iter().any(|it| it.reports_failure())
    }

    pub fn life(&self, port: Probe) -> Life {
        test_of_life(self.checks.iter().copied(), port)
    }

    /// Wherever it may be listening. There is nowhere if it has no port.
    pub fn endpoints(&self, machine: Machine<'_>) -> Vec<Endpoint> {
        machine.alive_at(&self.entry.instance, self.local_services.iter().copied())
    }

    /// Whether it may go in favour of a newer one. That must not cost the service its only instance that takes traffic.
    pub fn gives_way_to(&self, newer: &Self) -> bool {
        let reports_itself = |it: &&Check| {
            it.is_ttl() && (!it.is_critical() || it.reports_failure() && !it.has_run())
        };
        let has_owner = self.is_in_maintenance || self.checks.iter().any(reports_itself);
        !has_owner && (newer.keeps_taking_traffic() || !self.takes_traffic())
    }

    /// A TTL that its owner set to critical is not a failure, since the owner is alive.
    pub fn has_failed_check(&self) -> bool {
        self.checks
            .iter()
            .any(|it| it.is_active() && it.is_critical() && it.has_run())
    }

    /// A TTL may pass only because it was registered so, by a process that then failed to start.
    fn keeps_taking_traffic(&self) -> bool {
        self.takes_traffic() && !self.checks.iter().any(|it| it.is_ttl())
    }

    fn takes_traffic(&self) -> bool {
        !self.is_in_maintenance && self.checks.iter().all(|it| !it.is_critical())
    }

    fn socket<'s>(&'s self, node_address: &'s str) -> Option<(&'s str, u16)> {
        let address = self.entry.instance.address.as_str();
        let port = self.entry.instance.port;
        Some((
            if address.is_empty() {
                node_address
            } else {
                address
            },
            port.try_into().ok().filter(|it| *it != 0)?,
        ))
    }

    /// What an instance has in common with the one that replaces it, besides its address and port.
    fn likeness(&self) -> (&'a str, &'a str, Option<&'a str>, Vec<&'a String>) {
        let ServiceEntry {
            instance,
            kind,
            tags,
            ..
        } = self.entry;
        let mut tags: Vec<&String> = tags.iter().collect();
        tags.sort();
        (
            &instance.name,
            kind,
            instance.destination.as_ref().map(|it| it.name.as_str()),
            tags,
        )
    }
}

/// The instances of one node that are `replaced`, or else have a `shared-port`.
pub fn overlaps<'a>(
    all: &[Seen<'a>],
    node_address: &str,
    registered: impl Fn(&ServiceEntry) -> Option<Registered>,
) -> BTreeMap<&'a Id, Finding> {
    let mut by_socket: HashMap<(&str, u16), Vec<&Seen>> = HashMap::new();
    for seen in all {
        if let Some(socket) = seen.socket(node_address) {
            by_socket.entry(socket).or_default().push(seen);
        }
    }
    let mut findings = BTreeMap::new();
    for sharers in by_socket.into_values().filter(|it| it.len() > 1) {
        let mut sharers: Vec<_> = sharers
            .into_iter()
            .filter_map(|it| Some((it, registered(it.entry)?)))
            .collect();
        sharers.sort_by_key(|(_, it)| std::cmp::Reverse(it.first));
        findings.extend(on_one_socket(&sharers));
    }
    // Replicas in networks of their own all register the same port, and differ only in their sidecars.
    for id in with_live_proxies(
        all.iter()
            .filter(|it| !findings.contains_key(&it.entry.instance.id)),
    ) {
        findings.remove(id);
    }
    findings
}

/// The destinations of those proxies among these that have no failed check of their own.
pub fn with_live_proxies<'s, 'a: 's>(
    all: impl IntoIterator<Item = &'s Seen<'a>>,
) -> HashSet<&'a Id> {
    let live = all.into_iter().filter(|it| !it.has_failed_check());
    live.filter_map(|it| Some(&it.entry.instance.destination.as_ref()?.id))
        .collect()
}

/// `sharers` come newest first. One that was registered again after a newer one came has an owner,
/// and so has one that came from another client.
fn on_one_socket<'a>(sharers: &[(&Seen<'a>, Registered)]) -> Vec<(&'a Id, Finding)> {
    let (mut findings, mut newest_alike) = (
        Vec::new(),
        HashMap::<_, [Option<&(&Seen, Registered)>; 2]>::new(),
    );
    let name = |sharer: &(&Seen<'a>, Registered)| &sharer.0.entry.instance.name;
    let newest_of_two_names = [
        sharers.first(),
        sharers.iter().find(|it| name(it) != name(&sharers[0])),
    ];
    for sharer @ (seen, registered) in sharers {
        // The newest of all, and the newest that keeps taking traffic.
        let newest = newest_alike
            .entry(seen.likeness())
            .or_insert([Some(sharer), None]);
        newest[1] = newest[1].or(seen.keeps_taking_traffic().then_some(sharer));
        let heir = newest.iter().flatten().find(|(newer, when)| {
            let has_other_client = when
                .from
                .zip(registered.from)
                .is_some_and(|(new, old)| new != old);
            when.first > registered.last && !has_other_client && seen.gives_way_to(newer)
        });
        let stranger = newest_of_two_names
            .iter()
            .flatten()
            .find(|it| name(it) != name(sharer));
        let stranger =
            stranger.filter(|(_, when)| when.first > registered.first && !seen.is_in_maintenance);
        let finding = heir.map(|(it, _)| Finding::Replaced(it.entry.clone().into()));
        let finding = finding
            .or_else(|| stranger.map(|(it, _)| Finding::SharedPort(it.entry.clone().into())));
        findings.extend(finding.map(|finding| (&seen.entry.instance.id, finding)));
    }
    findings
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::cases::scene::instance;
    use crate::model::Instance;

    /// Each instance is its ID and name, and then words. They were registered in this order, on port 80.
    fn node(text: &str) -> (Vec<ServiceEntry>, Vec<Check>) {
        let (mut entries, mut checks) = (Vec::new(), Vec::new());
        for (place, words) in (0..).zip(text.split(", ")) {
            let mut words = words.split(' ');
            let mut entry = ServiceEntry::from(Instance {
                port: 80,
                ..instance(words.next().unwrap())
            });
            (entry.create_index, entry.modify_index) = (place, place);
            for word in words {
                let check = |id: &str, kind: &str, status: &str, output: &str| Check {
                    id: format!("{id}:{}", entry.instance.id.as_str()),
                    service_id: entry.instance.id.as_str().into(),
                    kind: kind.into(),
                    status: status.into(),
                    output: output.into(),
                    ..Check::default()
                };
                match word.split_once(':') {
                    Some(("port", port)) => entry.instance.port = port.parse().unwrap(),
                    Some(("at", address)) => entry.instance.address = address.into(),
                    Some(("tag", tag)) => entry.tags.push(tag.into()),
                    Some(("from", client)) => entry.namespace = client.into(),
                    Some(("kind", kind)) => entry.kind = kind.into(),
                    Some((kind, "new")) => checks.push(check(kind, kind, "critical", "")),
                    Some((kind, "expired")) => {
                        checks.push(check(kind, kind, "critical", "TTL expired"))
                    }
                    Some((kind, status)) => checks.push(check(kind, kind, status, "ran")),
                    None if word == "again" => entry.modify_index = 99,
                    None => {
                        checks.push(check("_service_maintenance", "maintenance", "critical", ""))
                    }
                }
            }
            entries.push(entry);
        }
        (entries, checks)
    }

    #[test]
    fn an_instance_is_replaced_only_by_its_like_and_only_if_it_shows_no_owner() {
        for (text, expected) in [
            ("a=web, b=web, c=web", "a replaced c, b replaced c"),
            (
                "a=web tag:x tag:y, b=web tag:y tag:x at:10.0.0.1",
                "a replaced b",
            ),
            ("a=web tag:x, b=web tag:y", ""),
            ("a=web, b=web kind:mesh-gateway", ""),
            ("a=web, b=web port:81", ""),
            ("a=web, b=web at:10.0.0.2", ""),
            ("a=web port:0, b=web port:0", ""),
            ("a=web again, b=web", ""),
            ("a=web from:10.0.0.8, b=web from:10.0.0.9", ""),
            ("a=web from:10.0.0.8, b=web from:10.0.0.8", "a replaced b"),
            ("a=web ttl:passing, b=web", ""),
            ("a=web ttl:expired, b=web ttl:passing", "a replaced b"),
            ("a=web maintenance, b=web", ""),
            ("a=web, b=web maintenance", ""),
            ("a=web tcp:passing, b=web tcp:new", ""),
            (
                "a=web tcp:passing, b=web tcp:passing, c=web tcp:new",
                "a replaced b",
            ),
            ("a=web, b=api", "a shared-port b"),
            ("a=web, b=api, c=web", "a replaced c, b shared-port c"),
            (
                "a=web, p>a port:1 tcp:passing, b=web, q>b port:2 tcp:passing",
                "",
            ),
            (
                "a=web, p>a port:1 tcp:critical, b=web, q>b port:2 tcp:passing",
                "a replaced b",
            ),
            ("a=web, p>a port:1, b=web, q>b port:2", ""),
            (
                "a=web, p>a port:1 tcp:passing alias:critical, b=web, q>b port:2",
                "",
            ),
            ("a=web tcp:passing, b=web ttl:passing", ""),
            ("a=web ttl:critical, b=web", ""),
            ("consul, b=web", ""),
        ] {
            let (entries, checks) = node(text);
            let registered = |entry: &ServiceEntry| {
                Some(Registered {
                    from: entry.namespace.parse().ok(),
                    ..Registered::in_catalog(entry)
                })
            };
            let describe = |(id, finding): (&Id, Finding)| {
                let (Finding::Replaced(other) | Finding::SharedPort(other)) = &finding else {
                    unreachable!()
                };
                format!(
                    "{} {} {}",
                    id.as_str(),
                    finding.name(),
                    other.instance.id.as_str()
                )
            };
            let findings = overlaps(&seen(&entries, &checks), "10.0.0.1", registered);
            assert_eq!(
                Vec::from_iter(findings.into_iter().map(describe)).join(", "),
                expected,
                "{text}"
            );
        }
    }

    #[test]
    fn checks_count_against_an_instance_only_once_they_have_run() {
        // Whether it is worth probing, is not listening though it never has, and is critical.
        for (text, expected) in [
            ("web", [true, false, false]),
            ("web tcp:new ttl:new", [true, false, false]),
            ("web tcp:critical", [true, true, true]),
            ("web ttl:expired", [true, true, true]),
            ("web ttl:critical", [true, false, true]),
            ("web tcp:critical ttl:passing", [false, false, true]),
            ("web http:warning", [false, false, false]),
            ("web udp:critical", [false, false, true]),
            ("web tag:udp", [false, false, false]),
            ("web tcp:critical maintenance", [false, false, false]),
            ("p>web tcp:critical, web maintenance", [false, false, false]),
        ] {
            let (entries, checks) = node(text);
            let first = &seen(&entries, &checks)[0];
            assert_eq!(
                [
                    first.is_worth_probing(),
                    first.is_not_listening(Probe::Refused, false),
                    first.is_critical()
                ],
                expected,
                "{text}"
            );
        }
    }
}
