//! The cases, by what starts the repair.

mod abandoned;
mod at_agent;
mod elsewhere;
mod in_catalog;
mod links;
mod queued;
mod reloads;
mod suspects;
