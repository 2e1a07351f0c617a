//! Tells one agent from several behind a load balancer, by the names that the upstream answers to.

use std::collections::{BTreeSet, VecDeque};
use std::fmt;

use crate::model::NodeName;

/// A balancer that picks one of two agents at random passes for one agent once in eight million starts.
pub(super) const AGREEING: usize = 24;
/// On how many new connections an ID is asked for, before its absence is believed.
pub(super) const SECOND_OPINIONS: usize = 12;
/// At one answer in ten seconds, a balancer that has gone is forgotten in about ten minutes.
const REMEMBERED: usize = 64;

/// The names that an upstream has lately answered to.
pub struct SeveralAgents(BTreeSet<NodeName>);

impl fmt::Display for SeveralAgents {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<String> = self
            .0
            .iter()
            .map(|it| format!("{:?}", it.as_str()))
            .collect();
        write!(
            out,
            "the upstream is several agents ({}), so nothing can be concluded from what one of them lacks",
            names.join(", ")
        )
    }
}

#[derive(Default)]
pub(super) struct Answers {
    /// Newest first.
    names: VecDeque<NodeName>,
    is_direct: bool,
    /// How often a name differs from the one before it. Every call asks, so it is counted as answers come.
    changes: usize,
}

impl Answers {
    pub fn add(&mut self, name: &NodeName, is_direct: bool) {
        self.names
            .truncate(if is_direct { 0 } else { REMEMBERED - 1 });
        self.names.push_front(name.clone());
        self.is_direct = is_direct;
        self.changes = self
            .names
            .iter()
            .zip(self.names.iter().skip(1))
            .filter(|(newer, older)| newer != older)
            .count();
    }

    pub fn may_be_balanced(&self) -> bool {
        !self.is_direct && !self.names.is_empty()
    }

    pub fn are_conclusive(&self) -> bool {
        self.is_direct
            || self.agreeing() >= AGREEING
            || self.changes > usize::from(self.names.len() > AGREEING)
    }

    /// One change of name, with enough agreement before and after it, is a renamed agent.
    pub fn several(&self) -> Option<SeveralAgents> {
        let is_renamed =
            || self.changes == 1 && self.agreeing() >= AGREEING && self.names.len() >= 2 * AGREEING;
        let is_several = self.changes > 0 && !is_renamed();
        is_several.then(|| SeveralAgents(self.names.iter().cloned().collect()))
    }

    fn agreeing(&self) -> usize {
        self.names
            .iter()
            .take_while(|name| Some(*name) == self.names.front())
            .count()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cases() {
        // One letter for each answer. A capital is an agent that listens on the address that was dialled.
        let (a, b) = ("a".repeat(AGREEING), "b".repeat(AGREEING));
        for (answers, is_conclusive, is_several) in [
            ("A", true, false),
            (&a[1..], false, false),
            (&a, true, false),
            ("ab", true, true),
            (&format!("a{b}"), true, true),
            (&format!("{a}b"), false, true),
            (&format!("{a}ba"), true, true),
            (&format!("{a}{b}"), true, false),
            ("abaB", true, false),
            (&format!("abab{}", "a".repeat(REMEMBERED)), true, false),
        ] {
            let mut seen = Answers::default();
            answers
                .chars()
                .for_each(|it| seen.add(&it.to_string().as_str().into(), it.is_uppercase()));
            assert_eq!(
                (seen.are_conclusive(), seen.several().is_some()),
                (is_conclusive, is_several),
                "{answers}"
            );
        }
    }
}
