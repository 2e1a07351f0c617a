//! Which instances are taken out of traffic, and when they are let back in.

pub mod ports;
pub mod verdict;
