//! Sends an accepted request to the agent, and its reply back, with no header map and no hyper.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Poll, ready};
use std::time::Duration;

use http::StatusCode;
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;

use super::accept::Accepted;
use super::hang_up::HangUp;
use super::reply::Reply;
use crate::proxy::client_stream::ClientStream;
use crate::proxy::heartbeat;
use crate::proxy::peer::Peer;
use crate::proxy::respond::Refusal;
use crate::telemetry::Traffic;
use crate::upstream::{self, BareConnection, Class, ReplyBuffer};

const GATHER_FOR: Duration = Duration::from_millis(10);

/// Nothing has been written to the caller, and hyper is to serve the request.
pub enum HandedOver {
    Refused(Refusal),
    /// It is a heartbeat that the agent has refused, for an instance that the shim may restore.
    Heartbeat,
}

/// Returns whether the client's connection can carry another request.
pub async fn relay(
    peer: &Peer,
    client: &mut ClientStream,
    request: &Accepted,
) -> Result<bool, HandedOver> {
    let proxy = &peer.proxy;
    proxy.metrics.count_relayed_request();
    let mut caller = CallerSide {
        stream: client,
        is_parked: request.is_parked,
        hang_up: HangUp::new(),
    };
    let mut buffer = ReplyBuffer::default();
    let Some(answer) = caller.wait_for(pin!(ask(peer, request, &mut buffer))).await else {
        return Ok(false);
    };
    let (mut reply, agent) = answer.map_err(HandedOver::Refused)?;
    if heartbeat::is_refusal(reply.status) && heartbeat::may_restore(&proxy.engine, &request.bytes)
    {
        let is_whole = reply.scan(&buffer).is_some() && reply.is_whole();
        agent.finish(is_whole && reply.keeps_connection);
        return Err(HandedOver::Heartbeat);
    }
    proxy.metrics.count_request(Traffic::Pass, reply.status);
    let is_last = proxy.is_stopping.load(Relaxed);
    if is_last {
        reply.mark_as_last();
    }
    Ok(pass_back(&mut caller, reply, agent, &mut buffer)
        .await
        .is_some()
        && !is_last)
}

async fn ask(
    peer: &Peer,
    request: &Accepted,
    buffer: &mut ReplyBuffer,
) -> Result<(Reply, BareConnection), Refusal> {
    let proxy = &peer.proxy;
    let read_head = |arrived: &[u8]| Reply::read(arrived, request.is_head);
    let class = match request {
        Accepted {
            is_parked: true, ..
        } => Class::Parked,
        Accepted { is_read: true, .. } => Class::Read,
        _ => Class::Write,
    };
    let pool = peer.upstream_pool(class);
    let holder = peer.holder(class);
    if !request.is_parked {
        return Ok(pool
            .send_bare(&request.bytes, holder, request.is_read, buffer, read_head)
            .await?);
    }
    let outcome = tokio::select! {
        biased;
        outcome = pool.send_bare(&request.bytes, holder, request.is_read, buffer, read_head) => outcome,
        () = proxy.stop.cancelled() => return Err(Refusal::ShuttingDown),
    };
    let is_refusal =
        |reply: &Reply| reply.status == StatusCode::TOO_MANY_REQUESTS && !reply.keeps_connection;
    if outcome
        .as_ref()
        .map_or_else(upstream::Error::is_over_limit, |(reply, _)| {
            is_refusal(reply)
        })
    {
        proxy
            .journal
            .query_was_refused(peer.address(), pool.is_shared());
    }
    Ok(outcome?)
}

/// `None` if either side fails before the reply's end.
async fn pass_back(
    caller: &mut CallerSide<'_>,
    mut reply: Reply,
    mut agent: BareConnection,
    buffer: &mut ReplyBuffer,
) -> Option<()> {
    loop {
        reply.scan(buffer)?;
        if reply.has_more() {
            // Boxed, so that a parked query does not carry the room for its timer.
            caller
                .wait_for(Box::pin(gather(&mut reply, &mut agent, buffer)).as_mut())
                .await??;
        }
        let piece = reply.pass(buffer);
        if reply.is_whole() {
            // Before the write, so that a slow reader does not keep it.
            agent.finish(reply.keeps_connection);
            return caller.write(piece).await;
        }
        caller.write(piece).await?;
        buffer.clear();
        if caller.wait_for(pin!(agent.read(buffer))).await?.ok()? == 0 {
            return caller.write(reply.end_at_close()?).await;
        }
    }
}

/// Consul writes a large reply 4 KiB at a time, and a write to the caller for each would double the cost.
/// The end of a reply never waits. `None` if the body is malformed. A failed read shows again at the next.
async fn gather(
    reply: &mut Reply,
    agent: &mut BareConnection,
    buffer: &mut ReplyBuffer,
) -> Option<()> {
    let reading = async {
        while !buffer.is_full()
            && reply.has_more()
            && agent.read(buffer).await.is_ok_and(|it| it > 0)
        {
            reply.scan(buffer)?;
        }
        Some(())
    };
    timeout(GATHER_FOR, reading).await.unwrap_or(Some(()))
}

struct CallerSide<'a> {
    stream: &'a mut ClientStream,
    is_parked: bool,
    hang_up: HangUp,
}

impl CallerSide<'_> {
    /// `None` if the caller has gone.
    fn wait_for<F: Future>(
        &mut self,
        mut agent: Pin<&mut F>,
    ) -> impl Future<Output = Option<F::Output>> {
        poll_fn(move |cx| {
            if let Poll::Ready(outcome) = agent.as_mut().poll(cx) {
                return Poll::Ready(Some(outcome));
            }
            ready!(self.stream.poll_hang_up(cx));
            self.hang_up.poll_grace(cx, self.is_parked).map(|()| None)
        })
    }

    async fn write(&mut self, bytes: &[u8]) -> Option<()> {
        self.stream.write_all(bytes).await.ok()?;
        self.stream.flush().await.ok()
    }
}
