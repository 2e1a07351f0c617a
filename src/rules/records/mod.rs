//! What registers, lists and the passing of time change in the shim's records.

pub mod presence;
pub mod prune;
pub mod register;
pub mod rename;
pub mod watched_links;
