//! Whether anything listens on an instance's port. For this host's own addresses the kernel says
//! so, and the app notices nothing. Any other address has to be dialled.

mod kernel;
mod prober;
mod sockets;

pub use kernel::Kernel;
pub use prober::{Prober, sockets_of};
pub use sockets::Sockets;
#[cfg(test)]
pub use {prober::Network, sockets::Protocol, sockets::Socket};
