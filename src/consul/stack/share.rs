//! Lets identical reads share one call.
//!
//! Whoever asks while a read is running waits for the next one, and shares that.
//! So every reply comes from a read that began after it was asked for, and no
//! read runs twice at once. A read goes on when its askers give up, as Consul's work on it does.

use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use dashmap::{DashMap, Entry};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::{HeaderValue, Method, Request, Uri};
use tokio::sync::oneshot;
use tower::{Service, ServiceExt};

use crate::consul::request::TOKEN_HEADER;
use crate::consul::{Error, Reply};

type Read = (Uri, Option<HeaderValue>);
type Asker = oneshot::Sender<Result<Reply, Error>>;

#[derive(Clone)]
pub(super) struct ShareReads<S> {
    inner: S,
    /// Each running read, with those who wait for the next.
    running: Arc<DashMap<Read, Vec<Asker>>>,
}

impl<S> ShareReads<S>
where
    S: Service<Request<Bytes>, Response = Reply, Error = Error, Future: Send>
        + Clone
        + Send
        + 'static,
{
    pub fn new(inner: S) -> Self {
        Self {
            inner,
            running: Arc::default(),
        }
    }

    async fn repeat_while_asked(self, read: Read, request: Request<Bytes>, mut askers: Vec<Asker>) {
        while !askers.is_empty() {
            let outcome = self.inner.clone().oneshot(request.clone()).await;
            askers
                .drain(..)
                .for_each(|asker| drop(asker.send(outcome.clone())));
            self.running.remove_if_mut(&read, |_, waiting| {
                askers.extend(waiting.drain(..).filter(|asker| !asker.is_closed()));
                askers.is_empty()
            });
        }
    }
}

impl<S> Service<Request<Bytes>> for ShareReads<S>
where
    S: Service<Request<Bytes>, Response = Reply, Error = Error, Future: Send>
        + Clone
        + Send
        + 'static,
{
    type Response = Reply;
    type Error = Error;
    type Future = BoxFuture<'static, Result<Reply, Error>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Bytes>) -> Self::Future {
        if request.method() != Method::GET {
            return self.inner.clone().oneshot(request).boxed();
        }
        let (asker, answered) = oneshot::channel();
        let read = (
            request.uri().clone(),
            request.headers().get(TOKEN_HEADER).cloned(),
        );
        match self.running.entry(read.clone()) {
            Entry::Occupied(mut waiting) => waiting.get_mut().push(asker),
            Entry::Vacant(entry) => {
                entry.insert(Vec::new());
                tokio::spawn(self.clone().repeat_while_asked(read, request, vec![asker]));
            }
        }
        answered
            .map(|it| {
                it.unwrap_or_else(|_| Err(Error::Unusable("the shim is stopping".to_owned())))
            })
            .boxed()
    }
}
