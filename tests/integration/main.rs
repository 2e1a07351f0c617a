//! The built binary against real Consul agents. Run these with `scripts/test`.

#![allow(clippy::unwrap_used, clippy::expect_used)]

#[path = "../support/mod.rs"]
mod support;
#[macro_use]
mod stage;

mod abandoned;
mod adoption;
mod advice;
mod agent_away;
mod balancer;
mod blocked_endpoints;
mod bystanders;
mod catalog_fallback;
mod clock_steps;
mod conformance;
mod dead_instances;
mod disclosure;
mod doctor;
mod enterprise;
mod failing_check;
mod fan_out;
mod faults;
mod forward_proxy;
mod framing;
mod history;
mod layout;
mod limits;
mod lost_replies;
mod model;
mod monitoring;
mod new_settings;
mod newer;
mod odd_input;
mod other_nodes;
mod owners;
mod packaged;
mod pass_through;
mod purge;
mod reload;
mod routing;
mod scripts;
mod settings;
mod shutdown;
mod standing;
mod state;
mod storms;
mod sweep;
mod sweep_zombies;
mod switches;
mod ties;
mod tls;
mod token_rescue;
mod watcher;
mod watches;
mod worker_returns;
