//! What passes through the shim.

mod bystanders;
mod framing;
mod limits;
mod pass_through;
mod shutdown;
mod standing;
mod tls;
mod watches;
