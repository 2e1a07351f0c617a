//! Serves an HTTP/1 connection, one request at a time. A plain request is relayed
//! in place (`accept` has the list), and for any other the stream is lent to hyper.

mod accept;
#[cfg(any(test, fuzzing))]
pub mod differential;
mod escape;
mod framing;
mod hang_up;
mod lend;
mod relay;
mod reply;
mod request;

use std::pin::pin;
use std::sync::Arc;

use self::relay::HandedOver;
use parking_lot::Mutex;
use tokio::io::AsyncWriteExt;
use tokio::time::{Instant, sleep, timeout};

use self::accept::Terms;
use self::framing::Framing;
use self::request::{Extent, Next, next_request};
use super::client_stream::ClientStream;
use super::peer::{Peer, Role};
use super::respond::{Refusal, refuse_and_close};
use super::route;
use super::state::LAST_REQUEST_GRACE;
use crate::telemetry::Traffic;
use crate::upstream::Io;

pub(super) async fn serve(peer: Arc<Peer>, stream: Box<dyn Io>) {
    let options = &peer.proxy.options;
    let mut client = ClientStream::new(stream, options.get().stall_timeout);
    // Asked when each request has arrived, so that a reload applies to open connections too.
    let terms = || terms_for(&peer);
    // Both last for the connection, since moving a timer costs less than making one.
    let mut deadline = pin!(sleep(options.get().header_timeout));
    let mut stopped = pin!(peer.proxy.stop.cancelled());
    loop {
        let next = tokio::select! {
            biased;
            next = next_request(&mut client, terms) => next,
            () = &mut deadline => None,
            () = &mut stopped => {
                timeout(LAST_REQUEST_GRACE, next_request(&mut client, terms)).await.ok().flatten()
            }
        };
        let (extent, refusal) = match next {
            None => break,
            Some(Next::Refuse(status, why)) => {
                return Box::pin(refuse_and_close(client, status, why)).await;
            }
            Some(Next::Hyper(extent)) => (Some(extent), None),
            Some(Next::Relay(request)) => match relay::relay(&peer, &mut client, &request).await {
                Ok(true) => (None, None),
                Ok(false) => break,
                Err(handed_over) => {
                    let refusal = match handed_over {
                        HandedOver::Refused(refusal) => Some(refusal),
                        HandedOver::Heartbeat => None,
                    };
                    client.put_back(&request.bytes);
                    (
                        Some(Extent {
                            head: request.bytes.len(),
                            body: Framing::OVER,
                        }),
                        refusal,
                    )
                }
            },
        };
        // Boxed, so that a connection does not carry the room for hyper while it waits.
        if let Some(extent) = extent
            && !Box::pin(through_hyper(&peer, &mut client, extent, refusal)).await
        {
            break;
        }
        deadline
            .as_mut()
            .reset(Instant::now() + options.get().idle_timeout);
    }
    let _gone_either_way = client.shutdown().await;
}

/// `None` if hyper has to serve all its requests.
fn terms_for(peer: &Peer) -> Option<Terms<'_>> {
    let options = peer.proxy.options.get();
    let upstream = peer.proxy.upstream();
    (options.relay && peer.role == Role::Proxy && peer.may_reach_agents(&options)).then(|| Terms {
        host: upstream.host(),
        may_write: !peer.had_gone && peer.is_known_to_write(&options),
        takes_blocking_queries: !upstream.address().is_tls(),
    })
}

/// A request that the relay could not deliver comes here with its refusal, so that both paths answer alike.
async fn through_hyper(
    peer: &Arc<Peer>,
    client: &mut ClientStream,
    extent: Extent,
    refusal: Option<Refusal>,
) -> bool {
    let refusal = &Mutex::new(refusal);
    let handle = |request| async move {
        let refusal = refusal.lock().take();
        match refusal {
            Some(refusal) => route::conclude(peer, Traffic::Pass, Err(refusal), false),
            None => route::handle(peer.clone(), request).await,
        }
    };
    let idle_timeout = peer.proxy.options.get().idle_timeout;
    lend::lend(client, extent, idle_timeout, &peer.is_parked, handle).await
}
