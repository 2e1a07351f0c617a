//! A caller's deregister, and what the shim makes of it.

mod catalog_fallback;
mod disclosure;
mod failing_check;
mod fan_out;
mod forward_proxy;
mod odd_input;
mod other_nodes;
mod owners;
mod routing;
mod switches;
mod ties;
mod token_rescue;
