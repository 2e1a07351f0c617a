//! The calls that the shim makes, in a file for each part of Consul's API.

pub mod acl;
pub mod agent;
mod agent_self;
mod catalog;
mod definitions;
pub mod kv;
pub mod members;
pub mod register;
pub mod txn;
