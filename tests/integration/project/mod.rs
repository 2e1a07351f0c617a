//! The project's own claims about its source, scripts and model of Consul.

mod conformance;
mod layout;
mod scripts;
