//! Serves one client connection, from its handshake to its close.

use std::sync::Arc;

use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use super::peer::{Certificate, Peer};
use super::room::Room;
use super::{http1, http2};
use crate::upstream::{Io, off_the_worker};

pub(super) async fn serve(mut peer: Peer, stream: Box<dyn Io>, _room: Room) {
    // Boxed, so that a plain connection does not carry the room for TLS and HTTP/2.
    match peer.tls() {
        None => http1::serve(Arc::new(peer), stream).await,
        Some(config) => {
            let secure = async move {
                let handshake = off_the_worker(
                    peer.address().into(),
                    TlsAcceptor::from(config).accept(stream),
                );
                let handshake = timeout(peer.proxy.options.get().header_timeout, handshake);
                let Some(Ok(stream)) = peer.proxy.stop.run_until_cancelled(handshake).await else {
                    return;
                };
                let stream = match stream {
                    Ok(stream) => Box::new(stream),
                    Err(error) => {
                        return tracing::debug!(
                            cause = error.to_string(),
                            "a client's TLS handshake failed"
                        );
                    }
                };
                let session = stream.get_ref().1;
                peer.certificate = session
                    .peer_certificates()
                    .and_then(<[_]>::first)
                    .map(|it| Box::new(Certificate::of(it)));
                match session.alpn_protocol() {
                    Some(b"h2") => Box::pin(http2::serve(Arc::new(peer), stream)).await,
                    _ => http1::serve(Arc::new(peer), stream).await,
                }
            };
            Box::pin(secure).await;
        }
    }
}
