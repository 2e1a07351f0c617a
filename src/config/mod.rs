//! Settings, from flags over environment variables over a file, and the files that they name.

mod error;
mod file;
mod layers;
mod reload;
mod risks;
mod settings;
mod text;
pub mod tls;
mod tokens;
mod values;
mod verifier;

pub use error::Error;
pub use layers::{describe, parse};
pub use reload::Reloader;
pub use settings::{ServeSettings, UpstreamSettings};
pub use tokens::{fallback_token, operator_token};
pub use values::{Listen, count_or_none, duration, non_empty};
