//! When a suspect is reaped: the operator's settings, its clock, and the brake.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::zombies::Registered;
use crate::clock::Moment;
use crate::consul::ServiceEntry;
use crate::model::{Id, Instance, Key, NodeName};
use crate::rules::Finding;
use crate::rules::policy::Policy;
use crate::store::{Change, Edit, LedgerEntry, Tables};

/// This many deaths at once can be believed, however small the agent.
const FEW: usize = 5;
/// It cannot be restored, so it gets far longer than a restart takes.
const DEAD_LINK_KEPT_FOR: Duration = Duration::from_secs(60 * 60);

/// Why a suspect stays, however long it has been one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum Spared {
    /// It may be only sick, or one process may have two names.
    OnlyCounted,
    /// Its port is open.
    Alive,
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
    Paused,
}

/// One reason to suspect one instance, as of the latest look.
#[derive(Clone, Debug)]
pub struct Suspect {
    pub key: Key,
    pub node: NodeName,
    pub entry: ServiceEntry,
    pub finding: Finding,
    /// The latest register through the shim.
    pub registered_at: Option<Moment>,
    pub spared: Option<Spared>,
    /// What would spare it even if reaping were on.
    pub spared_anyway: Option<Spared>,
    /// For how long it has held at every look.
    pub held_for: Duration,
    /// For how long nothing has spared it, since its last turn.
    pub exposed_for: Duration,
}

impl Suspect {
    pub fn new(
        policy: &Policy,
        tables: &Tables,
        key: Key,
        node: &NodeName,
        entry: &ServiceEntry,
        finding: Finding,
    ) -> Self {
        let registered = ledger_entry(tables, &key, entry);
        let spared_anyway = match finding {
            Finding::Critical | Finding::SharedPort(_) | Finding::OutOfSync => {
                Some(Spared::OnlyCounted)
            }
            _ if !is_covered(policy, entry, &finding) => Some(Spared::Excepted),
            // A service from a configuration file would stay away until the next reload.
            _ if finding.is_zombie() && !is_through_shim(tables, &key, entry) => {
                Some(Spared::NotThroughShim)
            }
            _ => None,
        };
        let is_reaping_off =
            spared_anyway != Some(Spared::OnlyCounted) && grace(policy, &finding).is_none();
        let spared = is_reaping_off
            .then_some(Spared::ReapingOff)
            .or(spared_anyway);
        Self {
            key,
            node: node.clone(),
            entry: entry.clone(),
            finding,
            registered_at: registered.map(|it| it.registered_at),
            spared,
            spared_anyway,
            held_for: Duration::ZERO,
            exposed_for: Duration::ZERO,
        }
    }

    pub fn spare(&mut self, why: Spared) {
        self.spared.get_or_insert(why);
        self.spared_anyway.get_or_insert(why);
    }

    pub fn if_reaping(&self) -> Self {
        Self {
            spared: self.spared_anyway,
            ..self.clone()
        }
    }

    /// `None` if it stays. It goes by the settings of now, which a reload may have changed since the look that found it.
    pub fn time_left(&self, policy: &Policy) -> Option<Duration> {
        let goes = self.spared.is_none() && is_covered(policy, &self.entry, &self.finding);
        let grace = grace(policy, &self.finding).filter(|_| goes)?;
        Some(grace.saturating_sub(self.exposed_for))
    }

    pub fn is_due(&self, policy: &Policy) -> bool {
        self.time_left(policy) == Some(Duration::ZERO)
    }
}

/// For how long the finding must hold. `None` if it never leads to a removal.
fn grace(policy: &Policy, finding: &Finding) -> Option<Duration> {
    match finding {
        Finding::NotOnAgent | Finding::Orphan(_) => Some(policy.orphan_grace),
        Finding::NotListening(_) => policy.reaping.dead_after,
        Finding::Replaced(_) => policy.reaping.replaced_after,
        Finding::DeadNode => policy.reaping.dead_nodes_after,
        Finding::PartnerGone => Some(DEAD_LINK_KEPT_FOR),
        _ => None,
    }
}

/// What the agent itself has lost, or has taken the other side of, needs no setting to cover it.
fn is_covered(policy: &Policy, entry: &ServiceEntry, finding: &Finding) -> bool {
    matches!(
        finding,
        Finding::NotOnAgent | Finding::Orphan(_) | Finding::PartnerGone
    ) || policy.reaping.covers(&entry.instance)
}

pub fn is_through_shim(tables: &Tables, key: &Key, entry: &ServiceEntry) -> bool {
    ledger_entry(tables, key, entry).is_some_and(|it| it.at_agent)
}

/// `None` unless the ledger's entry is about this very instance.
fn ledger_entry<'t>(
    tables: &'t Tables,
    key: &Key,
    entry: &ServiceEntry,
) -> Option<&'t LedgerEntry> {
    let record = tables.record(key);
    record
        .ledger
        .as_ref()
        .filter(|_| record.is_of(&entry.instance))
}

/// For one of the own agent's instances. Of one that did not come through the shim, only its first sighting is known.
pub fn registered(tables: &Tables, entry: &ServiceEntry) -> Option<Registered> {
    let key = Key::watched(&entry.instance.id);
    let record = tables.record(&key);
    let (first, last) = match ledger_entry(tables, &key, entry) {
        Some(ledger) => (
            ledger.first_registered_at.unwrap_or(ledger.registered_at),
            ledger.registered_at,
        ),
        None => record
            .state
            .as_ref()
            .filter(|_| record.is_present())
            .map(|state| (state.since, state.since))?,
    };
    Some(Registered {
        first: first.as_nanoseconds(),
        last: last.as_nanoseconds(),
        from: ledger_entry(tables, &key, entry).and_then(|ledger| ledger.registered_from),
    })
}

pub fn has_listened(tables: &Tables, entry: &ServiceEntry) -> bool {
    ledger_entry(tables, &Key::watched(&entry.instance.id), entry)
        .is_some_and(|ledger| ledger.has_listened)
}

/// It is kept on disk, or an instance that dies while the shim is down would pass for a UDP service.
pub fn note_listening(tables: &Tables, entry: &ServiceEntry) -> Vec<Change> {
    let key = Key::watched(&entry.instance.id);
    let noted = ledger_entry(tables, &key, entry).map(|ledger| LedgerEntry {
        has_listened: true,
        ..ledger.clone()
    });
    Vec::from_iter(noted.map(|ledger| Edit::Ledger(Some(ledger)).of(&key)))
}

/// The folded form of the IDs that differ from another only in case.
pub fn case_twins<'a>(ids: impl Iterator<Item = &'a Id>) -> BTreeSet<Id> {
    let mut seen = BTreeSet::new();
    ids.map(Id::folded)
        .filter(|folded| !seen.insert(folded.clone()))
        .collect()
}

/// The agent would delete the one catalog entry that a suspect shares with a live instance.
pub fn spare_case_twins<'a>(
    suspects: &mut [Suspect],
    on_agent: impl Iterator<Item = &'a Instance>,
) {
    if suspects.iter().any(|it| it.spared_anyway.is_none()) {
        let twins = case_twins(on_agent.map(|instance| &instance.id));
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
        matches!(it.finding, Finding::NotListening(_)) || it.finding.is_zombie() && is_reapable(it)
    };
    // An app in a crash loop leaves many IDs behind, and is still only one death.
    let mut heirs = BTreeSet::new();
    let is_new_death = |it: &&Suspect| {
        if let Finding::Replaced(heir) = &it.finding {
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
        .filter(|it| holds && !matches!(it.finding, Finding::NotOnAgent));
    held.for_each(|it| it.spare(Spared::Brake));
    holds.then_some(count)
}

/// The grace timer of each suspect, by its key and finding.
#[derive(Default)]
pub struct GraceTimers(BTreeMap<(Key, &'static str), GraceTimer>);

struct GraceTimer {
    of: SuspectIdentity,
    since: Moment,
    /// `None` while it is spared.
    exposed_since: Option<Moment>,
}

/// A change in any of this starts the timer again.
#[derive(PartialEq)]
struct SuspectIdentity {
    instance: Instance,
    modify_index: u64,
    registered_at: Option<Moment>,
    /// A destination waits until the grace of every one of its proxies is over.
    lost_links: usize,
}

impl GraceTimers {
    /// Takes all the suspects of one look, and tells each how long it has been one.
    pub fn advance(&mut self, suspects: &mut [Suspect], now: Moment) {
        let mut earlier = std::mem::take(&mut self.0);
        for suspect in suspects {
            let key = (suspect.key.clone(), suspect.finding.name());
            let of = SuspectIdentity {
                instance: suspect.entry.instance.clone(),
                modify_index: suspect.entry.modify_index,
                registered_at: suspect.registered_at,
                lost_links: if let Finding::Orphan(lost) = &suspect.finding {
                    lost.len()
                } else {
                    0
                },
            };
            let running = earlier.remove(&key).filter(|timer| timer.of == of);
            let mut timer = running.unwrap_or(GraceTimer {
                of,
                since: now,
                exposed_since: None,
            });
            // When an outage ends, the instances that are the last to return get their full time.
            timer.exposed_since = suspect
                .spared
                .is_none()
                .then(|| timer.exposed_since.unwrap_or(now));
            suspect.held_for = timer.since.age(now);
            suspect.exposed_for = timer.exposed_since.unwrap_or(now).age(now);
            self.0.insert(key, timer);
        }
    }

    /// A suspect that has had its turn and is still there, as in a dry run, waits its whole time again.
    pub fn note_turn(&mut self, suspect: &Suspect) {
        if let Some(timer) = self
            .0
            .get_mut(&(suspect.key.clone(), suspect.finding.name()))
        {
            timer.exposed_since = None;
        }
    }
}

#[cfg(test)]
mod tests {
    use globset::{Glob, GlobSet};

    use super::*;
    use crate::engine::cases::facts::{CallerRegistered, Here};
    use crate::engine::cases::scene::{Scene, instance, key};

    use crate::rules::Reaping;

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

    fn suspect(
        policy: &Policy,
        text: &'static str,
        finding: Finding,
        is_through_shim: bool,
    ) -> Suspect {
        let tables = Scene::new(&Vec::from_iter(
            is_through_shim.then_some(CallerRegistered(Here, text)),
        ))
        .tables;
        Suspect::new(
            policy,
            &tables,
            key(Here, text),
            &"here".into(),
            &instance(text).into(),
            finding,
        )
    }

    fn dead(policy: &Policy, text: &str) -> Suspect {
        suspect(
            policy,
            text.to_owned().leak(),
            Finding::NotListening(Vec::new()),
            true,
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
        for (finding, spared) in [
            (
                Finding::NotListening(Vec::new()),
                Some(Spared::NotThroughShim),
            ),
            (Finding::DeadNode, Some(Spared::ReapingOff)),
            (Finding::Critical, Some(Spared::OnlyCounted)),
            (Finding::NotOnAgent, None),
        ] {
            assert_eq!(suspect(&policy, "web", finding, false).spared, spared);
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
            let (policy, mut clocks) = (policy(&[], &[]), GraceTimers::default());
            let look = |(number, state): (u32, char)| {
                let mut found = Vec::from_iter((state != 'a').then(|| dead(&policy, "web")));
                match state {
                    'b' => found[0].spare(Spared::Brake),
                    'r' => found[0].registered_at = Some(Scene::now()),
                    _ => {}
                }
                clocks.advance(&mut found, Scene::now() + MINUTE / 2 * number);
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
