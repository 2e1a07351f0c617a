//! Settings, from flags over environment variables over a file, and the files that they name.

mod error;
mod file;
mod flags;
mod followed;
mod layers;
mod risks;
mod settings;
mod stated;
mod text;
pub mod tls;
mod tokens;
mod values;
mod verifier;

pub use error::Error;
pub use followed::FollowedFiles;
pub use layers::{CONFIG_VARIABLE, describe, parse};
pub use settings::{ServeSettings, UpstreamSettings, default_state_dir};
pub use stated::Stated;
pub use text::{read_text, read_text_up_to};
pub use tokens::{fallback_token, operator_token};
pub use values::{Listen, count_or_none, duration, non_empty};
