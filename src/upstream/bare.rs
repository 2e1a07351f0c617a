//! Exchanges whose HTTP the caller writes and reads itself, on the pool's connections and by its rules.

use std::cell::Cell;
use std::future::poll_fn;
use std::io;
use std::ops::{Deref, DerefMut};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::Poll;

use bytes::BufMut;
use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::connection::{Connection, MAX_BUFFER, is_open_and_silent};
use super::pool::{Pool, PoolSlot};
use super::{Error, Holder, Stream};

thread_local! {
    /// A reply is mostly read and passed on in one go, so one buffer serves nearly all of them.
    static SPARE: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

/// What has arrived of a reply. It has memory only while it has bytes.
#[derive(Default)]
pub struct ReplyBuffer(Vec<u8>);

impl ReplyBuffer {
    pub fn clear(&mut self) {
        if self.0.capacity() > 0 {
            self.0.clear();
            SPARE.set(std::mem::take(&mut self.0));
        }
    }

    pub fn is_full(&self) -> bool {
        self.0.len() >= MAX_BUFFER
    }

    fn fill(&mut self, stream: &mut Box<dyn Stream>) -> impl Future<Output = io::Result<usize>> {
        poll_fn(move |cx| {
            if self.0.is_empty() {
                self.0 = SPARE.take();
                self.0.reserve_exact(MAX_BUFFER);
            }
            debug_assert!(
                !self.is_full(),
                "a read with no room would pass for the end of the stream"
            );
            // Its user may have made it grow, which must not raise the limit.
            let room = MAX_BUFFER - self.0.len();
            let read = pin!(stream.read_buf(&mut (&mut self.0).limit(room))).poll(cx);
            if self.0.is_empty() {
                self.clear();
            }
            read
        })
    }
}

impl Deref for ReplyBuffer {
    type Target = Vec<u8>;

    fn deref(&self) -> &Vec<u8> {
        &self.0
    }
}

impl DerefMut for ReplyBuffer {
    fn deref_mut(&mut self) -> &mut Vec<u8> {
        &mut self.0
    }
}

impl Drop for ReplyBuffer {
    fn drop(&mut self) {
        self.clear();
    }
}

/// A connection with a reply on it. Dropping it closes it.
pub struct BareConnection {
    stream: Box<dyn Stream>,
    lease: PoolSlot,
}

impl BareConnection {
    /// Returns zero when the agent has closed it. The buffer must not be full.
    pub fn read(&mut self, buffer: &mut ReplyBuffer) -> impl Future<Output = io::Result<usize>> {
        buffer.fill(&mut self.stream)
    }

    pub fn finish(self, is_reusable: bool) {
        let Self { stream, mut lease } = self;
        lease.connection = is_reusable.then_some(Connection::Bare(stream));
    }
}

impl Pool {
    /// Sends a request, and reads until `read_head` makes something of the reply. It tries again as `send` does.
    pub async fn send_bare<T>(
        self: &Arc<Self>,
        request: &[u8],
        holder: Holder,
        is_harmless: bool,
        buffer: &mut ReplyBuffer,
        read_head: impl Fn(&[u8]) -> io::Result<Option<T>>,
    ) -> Result<(T, BareConnection), Error> {
        let mut lease = self.lease(holder).await?;
        loop {
            let pooled = lease.connection.take().and_then(Connection::into_bare);
            let reused = pooled.is_some();
            let mut stream = match pooled {
                Some(stream) => stream,
                None => Box::pin(self.open(false)).await?,
            };
            if !write(&mut stream, request, reused).await {
                self.note_broken_connection();
                continue;
            }
            let error = match read_until(&mut stream, buffer, &read_head).await {
                Ok(head) => return Ok((head, BareConnection { stream, lease })),
                Err(error) => error,
            };
            self.note_broken_connection();
            if !(reused && is_harmless) {
                return Err(Error::Broken {
                    address: self.address().clone(),
                    cause: error.to_string(),
                    was_new: !reused,
                });
            }
            buffer.clear();
        }
    }
}

/// Returns false, with nothing written, if a pooled connection has ended while it was idle.
async fn write(stream: &mut Box<dyn Stream>, request: &[u8], is_pooled: bool) -> bool {
    // One poll does both, so that nothing can be learned between the look and the write.
    let first = poll_fn(|cx| match is_pooled && !is_open_and_silent(stream) {
        true => Poll::Ready(None),
        false => Pin::new(&mut *stream).poll_write(cx, request).map(Some),
    });
    let Some(first) = first.await else {
        return false;
    };
    // After a failed write, reading finds either the agent's refusal or the broken connection.
    if let Ok(written) = first
        && stream.write_all(&request[written..]).await.is_ok()
    {
        let _read_next = stream.flush().await;
    }
    true
}

async fn read_until<T>(
    stream: &mut Box<dyn Stream>,
    buffer: &mut ReplyBuffer,
    read_head: &impl Fn(&[u8]) -> io::Result<Option<T>>,
) -> io::Result<T> {
    while !buffer.is_full() {
        if buffer.fill(stream).await? == 0 {
            return Err(io::Error::other(
                "connection closed before message completed",
            ));
        }
        if let Some(head) = read_head(buffer)? {
            return Ok(head);
        }
    }
    Err(io::Error::other("message head is too large"))
}

#[cfg(test)]
mod tests {
    use tokio::io::{join, repeat, sink};

    use super::*;

    impl Stream for tokio::io::Join<tokio::io::Repeat, tokio::io::Sink> {
        fn reset_on_close(&self, _: bool) {}
    }

    #[tokio::test]
    async fn a_buffer_that_has_grown_reads_no_more_than_before() {
        let (mut buffer, mut endless) = (
            ReplyBuffer::default(),
            Box::new(join(repeat(0), sink())) as Box<dyn Stream>,
        );
        for _ in 0..2 {
            assert_eq!(buffer.fill(&mut endless).await.unwrap(), MAX_BUFFER);
            buffer.push(0);
            buffer.clear();
        }
    }
}
