//! What one repair carries along: its intent, its locks, what it has read, and what it has done.

mod account;
mod context;
mod definitions;
mod hand_over;
mod life;
mod queueing;
mod reads;
mod records;
mod rights;

pub(super) use context::{Repair, Unfinished};
