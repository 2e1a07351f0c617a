//! What one repair carries along: its intent, its locks, what it has read, and what it has done.

mod account;
mod context;
mod definitions;
mod life;
mod reads;
mod records;

pub(super) use context::{Repair, Unfinished};
