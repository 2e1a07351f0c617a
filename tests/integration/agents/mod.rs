//! Other versions, editions and set-ups of Consul.

mod balancer;
mod blocked_endpoints;
mod enterprise;
mod newer;
