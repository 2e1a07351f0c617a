//! One 404 does not prove absence. During `consul reload` an agent unloads all
//! its services and loads them again, and meanwhile answers 404 for ones that it
//! keeps. Its successive lists show that. A reload that fails is not rolled back, which
//! only the agent's description of itself shows.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use crate::model::Id;

/// For how long an ID must be missing from an agent that shows no sign of a reload.
pub const SETTLES_IN: Duration = Duration::from_secs(5);
/// An agent whose services never stop changing is believed after this.
pub const LONGEST_RELOAD: Duration = Duration::from_secs(10 * 60);
pub const UNLOADED: &str = "the agent is in a reload, or its last one has failed";
/// A reload that outlasts `SETTLES_IN` moves many services, where the reaper and direct callers move few.
const MANY_CHANGES: usize = 4;
/// For how long a service that comes back, or a list that stays empty, is a sign of a reload.
const DEPARTURES_KEPT: Duration = Duration::from_secs(30);
/// Lists that are further apart than this say nothing of the time between them.
const LONGEST_GAP: Duration = Duration::from_secs(30);

/// What an agent's successive lists show of one ID.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sighting {
    /// For how long every list has lacked it. `None` if the latest has it.
    pub missing_for: Option<Duration>,
    /// For how long the lists have shown no sign of a reload.
    pub steady_for: Duration,
    pub answering_for: Duration,
    /// The shim has seen the agent stop answering, so it may have restarted.
    pub was_away: bool,
    /// Nothing explains its absence, and the agent has yet to say that no reload has failed.
    pub is_in_doubt: bool,
    /// For how long the agent has said that it is in a reload, or that its last one has failed.
    pub unloaded_for: Option<Duration>,
}

/// What one agent's lists have shown. Times are since the shim started.
#[derive(Debug, Default)]
pub struct Lists {
    ids: BTreeSet<Id>,
    /// When the unbroken run of lists began, and when its latest was asked for.
    run: Option<(Duration, Duration)>,
    steady_since: Duration,
    answering_since: Option<Duration>,
    /// How often the agent has been seen to stop answering, or to restart.
    restarts: u64,
    /// When each ID was first missed, and whether a call through the shim explains that.
    departures: BTreeMap<Id, (Duration, bool)>,
    unexplained: VecDeque<(Duration, usize)>,
    /// When the first and the last absence began that a failed reload may have caused.
    doubted: Option<(Duration, Duration)>,
    unloaded_since: Option<Duration>,
}

impl Lists {
    /// `is_explained` tells whether a call through the shim has touched an ID since the list before.
    pub fn add(&mut self, ids: BTreeSet<Id>, is_explained: impl Fn(&Id) -> bool, at: Duration) {
        self.answering_since.get_or_insert(at);
        self.departures
            .retain(|_, (left_at, _)| at.saturating_sub(*left_at) < DEPARTURES_KEPT);
        self.unexplained
            .retain(|(then, _)| at.saturating_sub(*then) < SETTLES_IN);
        let before = std::mem::replace(&mut self.ids, ids);
        let Some((began, latest)) = self
            .run
            .filter(|(_, latest)| at.saturating_sub(*latest) < LONGEST_GAP)
        else {
            self.run = Some((at, at));
            self.steady_since = at;
            self.doubt(at);
            return;
        };
        self.run = Some((began, at));
        let mut changes = 0;
        let mut has_comeback = false;
        for id in before.symmetric_difference(&self.ids) {
            let is_explained = is_explained(id);
            changes += usize::from(!is_explained);
            match self.ids.contains(id) {
                true => {
                    has_comeback |= self
                        .departures
                        .remove(id)
                        .is_some_and(|(_, was)| !was && !is_explained)
                }
                false => drop(self.departures.insert(id.clone(), (at, is_explained))),
            }
        }
        if self.departures.values().any(|left| *left == (at, false)) {
            self.doubt(at);
        }
        self.unexplained.push_back((at, changes));
        let is_churning = changes > 0
            && self
                .unexplained
                .iter()
                .map(|(_, count)| count)
                .sum::<usize>()
                >= MANY_CHANGES;
        let lost = self
            .departures
            .values()
            .filter(|(_, is_explained)| !is_explained);
        // Two lists that are far apart may each have met a reload.
        let was_unwatched = at.saturating_sub(latest) >= SETTLES_IN;
        if has_comeback
            || is_churning
            || was_unwatched
            || self.unloaded_since.is_some()
            || self.ids.is_empty() && lost.count() >= MANY_CHANGES
        {
            self.steady_since = at;
        }
    }

    /// Whether the agent has to be asked if it has loaded its configuration.
    pub fn may_be_unloaded(&self) -> bool {
        self.doubted.is_some() || self.is_unloaded()
    }

    pub fn is_unloaded(&self) -> bool {
        self.unloaded_since.is_some()
    }

    /// The agent's answer to that.
    pub fn note_loaded(&mut self, is_loaded: bool, asked_at: Duration) {
        if !is_loaded || self.is_unloaded() {
            self.steady_since = self.steady_since.max(asked_at);
        }
        self.unloaded_since = (!is_loaded).then(|| self.unloaded_since.unwrap_or(asked_at));
        self.doubted.take_if(|(_, last)| *last <= asked_at);
    }

    fn doubt(&mut self, at: Duration) {
        self.doubted = Some((self.doubted.map_or(at, |(first, _)| first), at));
    }

    /// The agent has stopped answering.
    pub fn interrupt(&mut self) {
        self.run = None;
        self.note_restart();
    }

    /// It may be a new process, whose checks have started again.
    pub fn note_restart(&mut self) {
        self.answering_since = None;
        self.restarts += 1;
    }

    /// How many the latest list has.
    pub fn services(&self) -> usize {
        self.ids.len()
    }

    pub fn restarts(&self) -> u64 {
        self.restarts
    }

    pub fn steady_for(&self) -> Duration {
        self.run.map_or(Duration::ZERO, |(_, latest)| {
            latest.saturating_sub(self.steady_since)
        })
    }

    pub fn sighting(&self, id: &Id) -> Sighting {
        let (began, latest) = self.run.unwrap_or_default();
        let missed_at = self
            .departures
            .get(id)
            .map_or(began, |(at, _)| began.max(*at));
        Sighting {
            missing_for: (!self.ids.contains(id)).then(|| latest.saturating_sub(missed_at)),
            steady_for: self.steady_for(),
            answering_for: self
                .answering_since
                .map_or(Duration::ZERO, |since| latest.saturating_sub(since)),
            was_away: self.restarts > 0,
            is_in_doubt: self.doubted.is_some_and(|(first, _)| first <= missed_at),
            unloaded_for: self
                .unloaded_since
                .map(|since| latest.saturating_sub(since)),
        }
    }
}

/// Whether an ID that has been in question for `age` has stayed away for `window`, with no sign of a reload.
pub fn is_settled(sighting: Sighting, age: Duration, window: Duration) -> bool {
    let missing_for = sighting.missing_for.map(|it| it.min(age));
    let may_be_unloaded = sighting.is_in_doubt || sighting.unloaded_for.is_some();
    !may_be_unloaded
        && missing_for.is_some_and(|it| {
            it >= window && (sighting.steady_for >= window || it >= LONGEST_RELOAD)
        })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::build::id;

    /// One list a second, with a letter for each ID, or `?` for none. Calls through the shim explain the capitals.
    /// With `!` the agent says that it is unloaded, and with `~` it is not asked.
    fn is_x_settled(lists: &str) -> bool {
        let mut seen = Lists::default();
        for (second, list) in (0..).zip(lists.split(' ')) {
            let ids = list
                .chars()
                .filter(char::is_ascii_alphabetic)
                .map(|it| id(&it.to_string()))
                .collect();
            match list {
                "away" => seen.interrupt(),
                "?" => {}
                _ => seen.add(ids, |id| id.as_str() < "a", Duration::from_secs(second)),
            }
            if !list.contains('~') {
                seen.note_loaded(!list.contains('!'), Duration::from_secs(second));
            }
        }
        is_settled(seen.sighting(&id("x")), Duration::MAX, SETTLES_IN)
    }

    #[test]
    fn an_absence_counts_after_five_seconds_with_no_sign_of_a_reload() {
        for (lists, expected) in [
            ("ax a a a a a a", true),
            ("ax a a a a a", false),
            ("a a a ax a a a", false),
            ("a a a away a a a a", false),
            ("a a ? ? ? a", true),
            ("a a ? ? ? ? a", false),
            // The reaper, direct callers and calls through the shim are no reload.
            ("abx ab ab a a ac ac", true),
            ("ABCDEx ABCDE A ABCDE - ABCDE A", true),
            // Many go or come at once, one comes back, or the list stays empty.
            ("abcdex abcd ab a a a a", false),
            ("a a a abc abcde abcdef abcdefg", false),
            ("abx ab a ab ab ab ab", false),
            ("abcdx - - - - - - - - - - - -", false),
            ("x - - - - - -", true),
            // A reload has failed, or may have.
            ("ax a! a! a! a! a! a! a!", false),
            ("ax a! a! a a a a a", false),
            ("ax a! a a a a a a", true),
            ("ax a~ a~ a~ a~ a~ a~", false),
            ("ax a~ a~ a~ a~ a~ a", true),
            ("abx ab ab ab ab ab a~", true),
        ] {
            assert_eq!(is_x_settled(lists), expected, "{lists}");
        }
    }
}
