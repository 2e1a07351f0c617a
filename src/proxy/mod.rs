//! Listeners, routing and streaming pass-through. Nothing here knows the repair rules.

mod admin;
mod client_stream;
mod connection;
mod first_line;
mod headers;
mod listener;
mod pass;
mod peer;
mod respond;
mod route;
mod state;
pub mod target;
mod upload;
mod write;

pub use listener::Listener;
pub use state::{Options, Proxy};
