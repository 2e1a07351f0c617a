//! Real agents, the built shim, and a plain client: shared by the tests and the benchmarks.

// Each program that includes this uses a part of it, and a failed step should panic.
#![allow(dead_code, unused_imports, clippy::unwrap_used, clippy::expect_used)]

mod api;
mod app;
mod bodies;
mod consul;
mod crowd;
mod double;
mod enterprise;
mod hogs;
mod http2;
mod incident;
mod net;
mod newer;
mod pki;
mod process;
mod shim;
mod tunnel;
mod wait;
mod wire;

pub use api::{Api, escape};
pub use app::{ADDRESS_VARIABLE, APP_ARGUMENTS, App, serve_if_asked};
pub use bodies::*;
pub use consul::{Agent, Consul, READS_ALL, ROOT, Token, consul_command};
pub use crowd::{at_once, send_what_is_taken};
pub use double::{Double, Exchange, Gate, Reaction};
pub use enterprise::{Enterprise, PARTITION};
pub use hogs::{LARGE_KEY, leave_unread, stall_upload, value_of_400_kb, write_large_history};
pub use http2::get_over_http2;
pub use incident::record_in_an_incident;
pub use net::{Blackhole, HTTP_PORT, Net};
pub use newer::{consul_1_22, newer_consul, rewritten};
pub use pki::Authority;
pub use process::{Output, Process, Signal, run};
pub use serde_json::{Value, json};
pub use shim::{RELAYS, Shim, shim_command};
pub use tunnel::{TcpTunnel, TlsTunnel};
pub use wait::{PATIENCE, eventually, eventually_within, secs, stays};
pub use wire::{Connection, Message};
