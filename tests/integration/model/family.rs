//! The model: what the first four promises allow to become of one service and its two proxies.

use crate::support::*;

pub const DESTINATION: usize = 0;
pub const MEMBERS: usize = 3;

/// Tokens are numbered, and so are the shim's runs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State {
    Present {
        token: usize,
        run: usize,
    },
    /// With the run in which the shim removed it, if it ever was there.
    Absent {
        removed_in: Option<usize>,
    },
    /// A call failed halfway, so either is right.
    Unknown,
}

#[derive(Clone, Debug)]
pub struct Family {
    pub ids: [String; MEMBERS],
    /// On the agentless node, as opposed to on the worker.
    pub in_catalog: bool,
    pub states: [State; MEMBERS],
    /// The links that the shim has removed, and restores when their partner returns.
    taken_along: [bool; MEMBERS],
    /// A link has stayed, which a repeat of the call may take with a better token.
    pub is_unfinished: bool,
    /// Nothing more is done to it until the round is judged.
    pub frozen: bool,
    /// For the report of a violation.
    pub history: Vec<String>,
}

/// Who asked for a removal.
#[derive(Clone, Copy)]
pub struct Caller {
    pub token: usize,
    pub is_dead: bool,
    pub run: usize,
}

impl Family {
    pub fn new(id: String, in_catalog: bool) -> Self {
        let ids = [id.clone(), format!("{id}-proxy"), format!("2/{id}")];
        Self {
            ids,
            in_catalog,
            states: [State::Absent { removed_in: None }; MEMBERS],
            taken_along: [false; MEMBERS],
            is_unfinished: false,
            frozen: false,
            history: Vec::new(),
        }
    }

    pub fn body(&self, member: usize) -> Value {
        match member {
            DESTINATION => service(&self.ids[member], "web"),
            _ => proxy(&self.ids[member], &self.ids[DESTINATION], "web"),
        }
    }

    pub fn is_present(&self, member: usize) -> bool {
        matches!(self.states[member], State::Present { .. })
    }

    /// Whether the caller has the right to a member. `None` if a crash may have lost the ledger's entry.
    pub fn may_remove(&self, caller: Caller, member: usize) -> Option<bool> {
        match self.states[member] {
            _ if !caller.is_dead => Some(true),
            State::Present { token, run } if run == caller.run => Some(token == caller.token),
            _ => None,
        }
    }

    /// The shim said 200. Unless `complete`, it also said that it left something.
    pub fn removed(&mut self, caller: Caller, member: usize, complete: bool) {
        let gone = State::Absent {
            removed_in: Some(caller.run),
        };
        let was_present = self.is_present(member);
        self.states[member] = gone;
        if !was_present && self.is_unfinished {
            self.maybe_removed(member);
        }
        let links = match member {
            _ if !was_present => vec![],
            DESTINATION => vec![1, 2],
            _ if self.is_present(MEMBERS - member) => vec![],
            _ => vec![DESTINATION],
        };
        for link in links {
            // Registering a proxy took the right to its destination.
            match if link == DESTINATION {
                Some(true)
            } else {
                self.may_remove(caller, link)
            } {
                _ if !self.is_present(link) => {}
                Some(true) if complete => {
                    (self.states[link], self.taken_along[link]) = (gone, true)
                }
                Some(false) => self.is_unfinished = true,
                _ => self.doubt(link),
            }
        }
    }

    /// A register was sent. `has_restored` if its reply said so.
    pub fn bring_links_back(&mut self, member: usize, has_restored: bool) {
        self.taken_along[member] = false;
        match Vec::from_iter((0..MEMBERS).filter(|it| self.taken_along[*it]))[..] {
            // No token that the model knows vouches for it.
            [link] if has_restored => {
                (self.states[link], self.taken_along[link]) = (
                    State::Present {
                        token: 0,
                        run: usize::MAX,
                    },
                    false,
                )
            }
            ref links => links.iter().for_each(|link| self.doubt(*link)),
        }
    }

    /// A removal may or may not have happened, or be queued.
    pub fn maybe_removed(&mut self, member: usize) {
        for other in 0..MEMBERS {
            let is_sibling = member != DESTINATION && other == MEMBERS - member;
            if self.is_present(other) && !is_sibling {
                self.doubt(other);
            }
        }
        self.frozen = true;
    }

    pub fn doubt(&mut self, member: usize) {
        self.states[member] = State::Unknown;
        self.frozen = true;
    }

    /// Keeps what holds whichever of two outcomes came about.
    pub fn or(&mut self, other: &Self) {
        self.is_unfinished |= other.is_unfinished;
        for member in 0..MEMBERS {
            self.taken_along[member] |= other.taken_along[member];
            if self.states[member] != other.states[member] {
                self.doubt(member);
            }
        }
    }
}
