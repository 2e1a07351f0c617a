//! A caller's deregister. `call.rs` has its whole course, from top to bottom.

mod abandoned;
mod at_agent;
mod call;
mod copies;
mod dead_member;
mod elsewhere;
mod forward;
mod in_catalog;
mod located;
mod reply;

pub use forward::{CallersRequest, LOOK_TIMEOUT};
