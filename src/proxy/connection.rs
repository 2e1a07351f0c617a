//! Serves one client connection, from its handshake to its close.

use std::sync::Arc;

use tokio::sync::OwnedSemaphorePermit;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use super::peer::{Certificate, Ends, Peer, Role};
use super::state::Proxy;
use super::{http1, http2};
use crate::upstream::Io;

pub(super) async fn serve(
    proxy: Arc<Proxy>,
    stream: Box<dyn Io>,
    ends: Option<Ends>,
    role: Role,
    _room: OwnedSemaphorePermit,
) {
    let mut peer = Peer { proxy, ends, role, certificate: None, is_parked: false.into() };
    // Boxed, so that a plain connection does not carry the room for TLS and HTTP/2.
    match peer.proxy.options.tls.as_ref().filter(|_| ends.is_some() && role == Role::Proxy) {
        None => http1::serve(Arc::new(peer), stream).await,
        Some(config) => {
            let acceptor = TlsAcceptor::from(config.borrow().clone());
            let secure = async move {
                let handshake = timeout(peer.proxy.options.header_timeout, acceptor.accept(stream));
                let Some(Ok(stream)) = peer.proxy.stop.run_until_cancelled(handshake).await else { return };
                let stream = match stream {
                    Ok(stream) => Box::new(stream),
                    Err(error) => return tracing::debug!(cause = error.to_string(), "a client's TLS handshake failed"),
                };
                let session = stream.get_ref().1;
                peer.certificate =
                    session.peer_certificates().and_then(<[_]>::first).map(|it| Box::new(Certificate::of(it)));
                match session.alpn_protocol() {
                    Some(b"h2") => Box::pin(http2::serve(Arc::new(peer), stream)).await,
                    _ => http1::serve(Arc::new(peer), stream).await,
                }
            };
            Box::pin(secure).await;
        }
    }
}
