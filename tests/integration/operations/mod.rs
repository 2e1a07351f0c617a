//! Setting the shim up, and watching it.

mod adoption;
mod monitoring;
mod new_settings;
mod packaged;
mod settings;
