//! When a suspect is reaped: the operator's settings, its clock, and the brake.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use globset::GlobSet;
use jiff::Timestamp;

use super::policy::Policy;
use super::zombies::{Registered, Sign, Suspicion};
use crate::consul::ServiceEntry;
use crate::model::{Id, Instance, Key, NodeName};
use crate::store::{Change, LedgerEntry, State, Tables};

/// This many deaths at once can be believed, however small the agent.
const FEW: usize = 5;

#[derive(Clone, Debug, Default)]
pub struct Reaping {
    pub dead_after: Option<Duration>,
    pub replaced_after: Option<Duration>,
    pub dead_nodes_after: Option<Duration>,
    /// Empty takes all.
    pub services: GlobSet,
    pub except: GlobSet,
}

/// Why a suspect stays, however long it has been one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum Spared {
    /// It may be only sick, or one process may have two names.
    OnlyCounted,
    ReapingOff,
    Excepted,
    NotThroughShim,
    /// Another ID differs only in case, and the catalog has one entry for both.
    SharedEntry,
    /// Its port neither accepts nor refuses, as when a process hangs with its backlog full.
    Silent,
    /// The other instances have yet to be probed, so the brake cannot judge.
    Probing,
    Brake,
    Partition,
}

/// One reason to suspect one instance, as of the latest look.
#[derive(Clone, Debug)]
pub struct Suspect {
    pub key: Key,
    pub node: NodeName,
    pub row: ServiceEntry,
    pub sign: Sign,
    /// The latest register through the shim.
    pub registered_at: Option<Timestamp>,
    pub spared: Option<Spared>,
    /// For how long it has held at every look.
    pub held_for: Duration,
    /// For how long nothing has spared it, since its last turn.
    pub exposed_for: Duration,
}

impl Reaping {
    pub fn durations(&self) -> impl Iterator<Item = Duration> {
        [self.dead_after, self.replaced_after, self.dead_nodes_after]
            .into_iter()
            .flatten()
    }

    /// A proxy also goes by its destination's name, so that the two stay or go together.
    fn covers(&self, instance: &Instance) -> bool {
        let names = || {
            [&instance.name]
                .into_iter()
                .chain(instance.destination.as_ref().map(|it| &it.name))
        };
        (self.services.is_empty() || names().any(|it| self.services.is_match(it)))
            && !names().any(|it| self.except.is_match(it))
    }
}

impl Suspect {
    pub fn new(
        policy: &Policy,
        tables: &Tables,
        (key, node): (Key, &NodeName),
        row: &ServiceEntry,
        sign: Sign,
    ) -> Self {
        let entry = entry_of(tables, &key, row);
        let spared = match Suspicion::from(&sign) {
            Suspicion::NotOnAgent => None,
            Suspicion::Critical | Suspicion::SharedPort => Some(Spared::OnlyCounted),
            reason if reaped_after(policy, reason).is_none() => Some(Spared::ReapingOff),
            _ if !policy.reaping.covers(&row.instance) => Some(Spared::Excepted),
            Suspicion::DeadNode => None,
            // A service from a configuration file would stay away until the next reload.
            Suspicion::NotListening | Suspicion::Replaced => entry
                .is_none_or(|it| !it.at_agent)
                .then_some(Spared::NotThroughShim),
        };
        let (node, row, (held_for, exposed_for)) = (node.clone(), row.clone(), Default::default());
        Self {
            key,
            node,
            row,
            sign,
            registered_at: entry.map(|it| it.registered_at),
            spared,
            held_for,
            exposed_for,
        }
    }

    pub fn reason(&self) -> Suspicion {
        Suspicion::from(&self.sign)
    }

    pub fn spare(&mut self, why: Spared) {
        self.spared.get_or_insert(why);
    }

    pub fn is_due(&self, policy: &Policy) -> bool {
        // A reload may have changed the settings since the look that found it.
        let is_covered =
            self.reason() == Suspicion::NotOnAgent || policy.reaping.covers(&self.row.instance);
        let is_overdue =
            reaped_after(policy, self.reason()).is_some_and(|it| self.exposed_for >= it);
        self.spared.is_none() && is_covered && is_overdue
    }
}

/// The ledger's entry, if it is about this very instance.
fn entry_of<'t>(tables: &'t Tables, key: &Key, row: &ServiceEntry) -> Option<&'t LedgerEntry> {
    tables
        .ledger
        .get(key)
        .filter(|it| it.instance.describes(&row.instance))
}

/// For one of the own agent's instances. Of one that did not come through the shim, only its first sighting is known.
pub fn registered(tables: &Tables, row: &ServiceEntry) -> Option<Registered> {
    let key = Key::watched(&row.instance.id);
    let (first, last) = match entry_of(tables, &key, row) {
        Some(entry) => (
            entry.first_registered_at.unwrap_or(entry.registered_at),
            entry.registered_at,
        ),
        None => tables
            .history
            .get(&key)
            .filter(|it| it.state == State::Present)
            .map(|it| (it.since, it.since))?,
    };
    Some(Registered {
        first: first.as_nanosecond(),
        last: last.as_nanosecond(),
    })
}

pub fn has_listened(tables: &Tables, row: &ServiceEntry) -> bool {
    entry_of(tables, &Key::watched(&row.instance.id), row).is_some_and(|it| it.has_listened)
}

/// It is kept on disk, or an instance that dies while the shim is down would pass for a UDP service.
pub fn note_listening(tables: &Tables, row: &ServiceEntry) -> Vec<Change> {
    let key = Key::watched(&row.instance.id);
    let entry = entry_of(tables, &key, row).map(|it| LedgerEntry {
        has_listened: true,
        ..it.clone()
    });
    Vec::from_iter(entry.map(|it| Change::Ledger(key, Some(it))))
}

fn reaped_after(policy: &Policy, reason: Suspicion) -> Option<Duration> {
    match reason {
        Suspicion::NotOnAgent => Some(policy.orphan_grace),
        Suspicion::NotListening => policy.reaping.dead_after,
        Suspicion::Replaced => policy.reaping.replaced_after,
        Suspicion::DeadNode => policy.reaping.dead_nodes_after,
        Suspicion::Critical | Suspicion::SharedPort => None,
    }
}

/// The agent would delete the one catalog entry that a suspect shares with a live instance.
pub fn spare_case_twins<'a>(
    suspects: &mut [Suspect],
    on_agent: impl Iterator<Item = &'a Instance>,
) {
    if suspects.iter().any(|it| it.spared.is_none()) {
        let mut folded = BTreeSet::new();
        let twins: BTreeSet<Id> = on_agent
            .map(|it| it.id.folded())
            .filter(|it| !folded.insert(it.clone()))
            .collect();
        suspects
            .iter_mut()
            .filter(|it| twins.contains(&it.key.id.folded()))
            .for_each(|it| it.spare(Spared::SharedEntry));
    }
}

/// If most of an agent's instances look dead, that is more likely an outage than a crowd of
/// deaths. Says how many if the brake holds. An entry that the agent lacks is the agent's own verdict.
pub fn apply_brake<'a>(
    suspects: &mut [Suspect],
    on_agent: impl ExactSizeIterator<Item = &'a Instance>,
) -> Option<usize> {
    let is_reapable =
        |it: &&Suspect| matches!(it.spared, None | Some(Spared::Silent | Spared::Probing));
    let looks_dead = |it: &&Suspect| {
        it.reason() == Suspicion::NotListening
            || it.reason() == Suspicion::Replaced && is_reapable(it)
    };
    // An app in a crash loop leaves many IDs behind, and is still only one death.
    let mut heirs = BTreeSet::new();
    let is_new_death = |it: &&Suspect| {
        if let Sign::Replaced(heir) = &it.sign {
            heirs.insert(heir.instance.id.clone())
        } else {
            true
        }
    };
    let deaths: Vec<&Suspect> = suspects
        .iter()
        .filter(looks_dead)
        .filter(is_new_death)
        .collect();
    let ids: BTreeSet<_> = deaths.iter().map(|it| &it.key.id).collect();
    let at_risk: BTreeSet<_> = deaths
        .into_iter()
        .filter(is_reapable)
        .map(|it| &it.key.id)
        .collect();
    // What would not be reaped is a sign of an outage all the same, and proxies count with their destinations.
    let total = on_agent.len();
    let count = on_agent
        .filter(|it| ids.contains(&it.id) || ids.contains(it.family_id()))
        .count();
    let holds = at_risk.len() > FEW && count * 2 > total;
    let held = suspects
        .iter_mut()
        .filter(|it| holds && it.reason() != Suspicion::NotOnAgent);
    held.for_each(|it| it.spare(Spared::Brake));
    holds.then_some(count)
}

/// Times are since the shim started, so that setting the system's clock reaps nothing.
#[derive(Default)]
pub struct Clocks(BTreeMap<(Key, Suspicion), Timer>);

struct Timer {
    /// A change in any of these is a new register.
    of: (Instance, u64, Option<Timestamp>),
    since: Duration,
    /// `None` while it is spared.
    exposed_since: Option<Duration>,
}

impl Clocks {
    /// Takes all the suspects of one look, and tells each how long it has been one.
    pub fn advance(&mut self, suspects: &mut [Suspect], now: Duration) {
        let mut earlier = std::mem::take(&mut self.0);
        for suspect in suspects {
            let key = (suspect.key.clone(), suspect.reason());
            let of = (
                suspect.row.instance.clone(),
                suspect.row.modify_index,
                suspect.registered_at,
            );
            let (since, exposed_since) = earlier
                .remove(&key)
                .filter(|it| it.of == of)
                .map_or((now, None), |it| (it.since, it.exposed_since));
            // When an outage ends, the instances that are the last to return get their full time.
            let exposed_since = suspect
                .spared
                .is_none()
                .then(|| exposed_since.unwrap_or(now));
            suspect.held_for = now.saturating_sub(since);
            suspect.exposed_for = now.saturating_sub(exposed_since.unwrap_or(now));
            self.0.insert(
                key,
                Timer {
                    of,
                    since,
                    exposed_since,
                },
            );
        }
    }

    /// A suspect that has had its turn and is still there, as in a dry run, waits its whole time again.
    pub fn note_turn(&mut self, key: &Key, reason: Suspicion) {
        self.0
            .entry((key.clone(), reason))
            .and_modify(|it| it.exposed_since = None);
    }
}

#[cfg(test)]
mod tests {
    use globset::Glob;

    use super::*;
    use crate::model::Endpoint;
    use crate::rules::scene::{Scene, instance, key};

    const MINUTE: Duration = Duration::from_secs(60);

    fn policy(services: &[&str], except: &[&str]) -> Policy {
        let [services, except] =
            [services, except].map(|all| GlobSet::new(all.iter().map(|it| Glob::new(it).unwrap())));
        let (services, except) = (services.unwrap(), except.unwrap());
        let reaping = Reaping {
            dead_after: Some(MINUTE),
            services,
            except,
            ..Reaping::default()
        };
        Policy {
            reaping,
            ..Policy::default()
        }
    }

    fn suspect(policy: &Policy, text: &str, sign: Sign, who: &str) -> Suspect {
        let tables = Scene::new(&format!("{who} registered {text} on here")).tables;
        Suspect::new(
            policy,
            &tables,
            (key("here", text), &"here".into()),
            &instance(text).into(),
            sign,
        )
    }

    fn dead(policy: &Policy, text: &str) -> Suspect {
        suspect(
            policy,
            text,
            Sign::NotListening(Endpoint::default()),
            "caller",
        )
    }

    #[test]
    fn the_settings_say_what_may_be_reaped() {
        let policy = policy(&["web*"], &["web-db"]);
        let excepted = Some(Spared::Excepted);
        for (text, spared) in [
            ("web", None),
            ("p>web", None),
            ("api", excepted),
            ("web-db", excepted),
        ] {
            assert_eq!(dead(&policy, text).spared, spared, "{text}");
        }
        for (sign, spared) in [
            (
                Sign::NotListening(Endpoint::default()),
                Some(Spared::NotThroughShim),
            ),
            (Sign::DeadNode, Some(Spared::ReapingOff)),
            (Sign::Critical, Some(Spared::OnlyCounted)),
            (Sign::NotOnAgent, None),
        ] {
            assert_eq!(suspect(&policy, "web", sign, "nobody").spared, spared);
        }
    }

    #[test]
    fn the_brake_holds_for_more_than_half_and_more_than_five() {
        for (deaths, with_sidecars, others, holds) in [
            (5, false, 0, false),
            (6, false, 6, false),
            (6, false, 5, true),
            (5, true, 0, false),
            (6, true, 11, true),
            (6, true, 12, false),
        ] {
            let names = Vec::from_iter((0..deaths).map(|n| format!("web{n}")));
            let sidecars = names
                .iter()
                .filter(|_| with_sidecars)
                .map(|it| format!("{it}-p>{it}"));
            let all = names
                .iter()
                .cloned()
                .chain(sidecars)
                .chain((0..others).map(|n| format!("api{n}")));
            let all = Vec::from_iter(all.map(|it| instance(&it)));
            let mut suspects = Vec::from_iter(names.iter().map(|it| dead(&policy(&[], &[]), it)));
            assert_eq!(
                apply_brake(&mut suspects, all.iter()).is_some(),
                holds,
                "{all:?}"
            );
            assert!(
                suspects
                    .iter()
                    .all(|it| it.spared == holds.then_some(Spared::Brake))
            );
        }
    }

    #[test]
    fn excepted_instances_show_an_outage_but_are_not_at_risk() {
        for (web, legacy, healthy, holds) in [(6, 4, 9, true), (5, 9, 0, false)] {
            let numbered =
                |name: &'static str, count: usize| (0..count).map(move |n| format!("{name}{n}"));
            let names = Vec::from_iter(numbered("web", web).chain(numbered("legacy", legacy)));
            let mut suspects =
                Vec::from_iter(names.iter().map(|it| dead(&policy(&[], &["legacy*"]), it)));
            let all = Vec::from_iter(
                names
                    .into_iter()
                    .chain(numbered("api", healthy))
                    .map(|it| instance(&it)),
            );
            assert_eq!(apply_brake(&mut suspects, all.iter()).is_some(), holds);
        }
    }

    #[test]
    fn a_suspect_is_due_only_if_nothing_has_interrupted_its_time() {
        // One look every 30 s. The suspect is `d`ead, `a`live, held by the `b`rake, or `r`egistered again.
        for (looks, due) in [
            ("dddd", "..xx"),
            ("ddaddd", ".....x"),
            ("ddbddd", ".....x"),
            ("ddrrr", "....x"),
        ] {
            let (policy, mut clocks) = (policy(&[], &[]), Clocks::default());
            let look = |(number, state): (u32, char)| {
                let mut found = Vec::from_iter((state != 'a').then(|| dead(&policy, "web")));
                match state {
                    'b' => found[0].spare(Spared::Brake),
                    'r' => found[0].registered_at = Some(Timestamp::MAX),
                    _ => {}
                }
                clocks.advance(&mut found, MINUTE / 2 * number);
                if found.iter().any(|it| it.is_due(&policy)) {
                    'x'
                } else {
                    '.'
                }
            };
            assert_eq!(
                String::from_iter((0..).zip(looks.chars()).map(look)),
                due,
                "{looks}"
            );
        }
    }
}
