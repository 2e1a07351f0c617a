//! What all repairs share.

pub mod agents;
pub mod catalog_ids;
pub mod engine;
pub mod locks;
pub mod pace;
pub mod pause_news;
pub mod queue;
pub mod wait;
