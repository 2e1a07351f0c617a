//! Connections to agents: dialling, pooling, limits and safe retry.
//! Nothing here knows Consul's API.

mod address;
mod bare;
mod body;
mod callers;
mod connect;
mod connection;
mod handshake;
mod pool;
mod pools;
mod resend;
mod slots;

use std::io;
use std::sync::Arc;

pub use address::{Address, without_needless_brackets};
pub use bare::{BareConnection, ReplyBuffer};
pub use body::{BodyError, RequestBody, Upload};
pub use callers::CallerPools;
pub use connect::{Connector, Io, Stream, Tls, tune_socket};
pub use handshake::off_the_worker;
pub use pool::{Epoch, NewConnection, Pool, ResponseBody};
pub use pools::Pools;
pub use slots::{Class, Holder};

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot connect to {address}: {cause}")]
    Connect {
        address: Address,
        cause: Arc<io::Error>,
    },
    #[error("TLS handshake with {address} failed: {cause}")]
    Tls {
        address: Address,
        cause: Arc<io::Error>,
    },
    #[error("the connection to {address} broke: {cause}")]
    Broken {
        address: Address,
        cause: String,
        /// It had never carried a reply.
        was_new: bool,
    },
    #[error(
        "all the connections that this caller's requests of this kind may hold to {address} are in use"
    )]
    Full { address: Address },
    #[error(transparent)]
    Body(BodyError),
}

impl Error {
    /// Beyond its connection limit, an old agent resets a new connection.
    pub fn is_over_limit(&self) -> bool {
        matches!(self, Self::Full { .. } | Self::Broken { was_new: true, .. })
    }

    /// Tells a fault of the caller's body from a fault of the agent.
    pub fn during_exchange(address: &Address, error: &hyper::Error, was_new: bool) -> Self {
        let mut root: &dyn std::error::Error = error;
        while let Some(cause) = root.source() {
            if let Some(body) = cause.downcast_ref::<BodyError>() {
                return Self::Body(*body);
            }
            root = cause;
        }
        Self::Broken {
            address: address.clone(),
            cause: root.to_string(),
            was_new,
        }
    }
}
