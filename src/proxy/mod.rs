//! Listeners, routing and streaming pass-through. Nothing here knows the repair rules.

mod access;
mod admin;
mod allowed;
mod client_stream;
mod connection;
mod headers;
mod heartbeat;
mod http1;
mod http2;
mod listener;
mod pass;
mod peer;
mod respond;
mod room;
mod route;
mod state;
pub mod target;
mod upload;
mod write;

pub use admin::{FINGERPRINT_HEADER, HealthReport, status_of};
pub use allowed::AllowedTargets;
#[cfg(any(test, fuzzing))]
pub use http1::differential;
pub use listener::Listener;
pub use peer::Role;
pub use state::{Options, Proxy, Telemetry};
