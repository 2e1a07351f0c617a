//! What goes with an instance, on whose authority, and what is kept of that.

pub mod authority;
pub mod departures;
pub mod links;
pub mod owners;
pub mod queued;
pub mod target;
