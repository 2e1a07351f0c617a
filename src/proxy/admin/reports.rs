//! `/_shim/status` and `/_shim/history`. Either can be large, so neither is made on the thread that serves requests.

use std::io;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use http::StatusCode;
use http::request::Parts;
use http_body::Frame;
use http_body_util::StreamBody;

use serde_json::json;
use tokio::task::spawn_blocking;

use super::health::HealthReport;
use super::readers::Reader;
use crate::consul::{Token, token_of};
use crate::model::Names;
use crate::proxy::peer::Peer;
use crate::proxy::respond::{JSON, Refusal, Response, boxed, pumped, respond};
use crate::proxy::state::Proxy;
use crate::semaphore::FairPermit;
use crate::store::Fingerprint;
use crate::store::departures::{Filter, Found};
use crate::telemetry::{Findings, Status, escape_json};
use crate::triggers::{ejected_instances, pending_removals};

/// Names the token to give the fingerprint of, if that is not the one that the request is made with.
pub const FINGERPRINT_HEADER: &str = "x-consul-shim-fingerprint-of";
const PATIENCE: Duration = Duration::from_secs(10);
const PIECE: usize = 64 * 1024;
/// Of the names in one reply, which Consul has to be asked about.
const MAX_NAME_BYTES: usize = 1 << 20;

pub fn status_of(proxy: &Proxy) -> Status {
    let (stuck, pending) = pending_removals(&proxy.engine)
        .into_iter()
        .partition(|it| it.error.is_some());
    let Findings {
        rows: suspects,
        around_the_shim,
        brake,
        unknown: suspects_unknown,
        ..
    } = proxy.engine.suspects.all();
    let HealthReport {
        store,
        problems,
        blocked_endpoints,
        ..
    } = HealthReport::of(proxy);
    Status {
        version: env!("CARGO_PKG_VERSION").into(),
        node: proxy.engine.cluster.own_node().map(|node| node.to_string()),
        dry_run: proxy.engine.policy.get().is_set_to_dry_run,
        paused: proxy.engine.pause(),
        cannot_read_pause: proxy.engine.suspects.pause_trouble(),
        around_the_shim: around_the_shim.unwrap_or_default(),
        store,
        problems,
        blocked_endpoints,
        pending,
        stuck,
        ejected: ejected_instances(&proxy.engine),
        cannot_eject: proxy.engine.suspects.ejector_trouble(),
        suspects,
        suspects_unknown,
        brake,
        refused_targets: proxy.journal.refused_targets(),
        recent: proxy.journal.recent(),
        recent_ejections: proxy.journal.recent_ejections(),
    }
}

pub(super) async fn status(peer: &Peer, head: &Parts) -> Result<Response, Refusal> {
    let proxy = &peer.proxy;
    let reader = match Reader::admit(&proxy.engine, token_of(head)).await {
        // A shim that has never reached its agent cannot know whether ACLs are on.
        Err(Refusal::CannotJudgeReader(cause)) if proxy.engine.cluster.acls().is_none() => {
            Err(cause)
        }
        reader => Ok(reader?),
    };
    let turn = take_turn(peer).await?;
    let status = status_of(proxy);
    let (names, json) = work_aside(peer, move || {
        Ok((
            status.names(),
            escape_json(&serde_json::to_string_pretty(&status)?).into_owned(),
        ))
    })
    .await?;
    match reader {
        Ok(reader) => reader.check(&names).await?,
        Err(_) if names.nodes.is_empty() => {}
        Err(cause) => return Err(Refusal::CannotJudgeReader(cause)),
    }
    let json = Bytes::from(json);
    let pieces = (0..json.len())
        .step_by(PIECE)
        .map(move |start| json.slice(start..json.len().min(start + PIECE)));
    Ok(streamed(
        peer,
        stream::iter(pieces.chain(["\n".into()]).map(Ok)),
        turn,
    ))
}

pub(super) async fn history(peer: &Peer, head: &Parts) -> Result<Response, Refusal> {
    let engine = &peer.proxy.engine;
    let reader = Reader::admit(engine, token_of(head)).await?;
    let filter: Filter = serde_urlencoded::from_str(head.uri.query().unwrap_or_default())
        .map_err(Refusal::BadQuery)?;
    let turn = take_turn(peer).await?;
    let snapshot = engine
        .journal
        .departures()
        .snapshot()
        .await
        .map_err(Refusal::NoHistory)?;
    let needs_names = matches!(reader, Reader::WithToken(_));
    let search = move || {
        let found = snapshot.search(&filter)?;
        let names = if needs_names {
            names_in(&found, &filter)?
        } else {
            Names::default()
        };
        Ok((found, names))
    };
    let (found, names) = work_aside(peer, search).await?;
    reader.check(&names).await?;

    let asked_about = head
        .headers
        .get(FINGERPRINT_HEADER)
        .and_then(|value| Token::new(value.as_bytes()));
    let your_token = engine
        .fingerprint(asked_about.or_else(|| token_of(head)).as_ref())
        .map(Fingerprint::short);
    let left_out = found.left_out;
    let kept_since = json!(found.kept_since);
    let your_token = json!(your_token);
    let end = format!(
        "], \"kept_since\": {kept_since}, \"left_out\": {left_out}, \"your_token\": {your_token}}}\n"
    );
    let entries = stream::try_unfold(found, async |mut found| {
        let (json, found) = spawn_blocking(move || (found.take_json(), found)).await?;
        let json = escape_json(&String::from_utf8_lossy(&json?)).into_owned();
        Ok(Some((Bytes::from(json), found)).filter(|(json, _)| !json.is_empty()))
    });
    let body = stream::iter([Ok("{\"entries\": [\n".into())])
        .chain(entries)
        .chain(stream::iter([Ok(end.into())]));
    Ok(streamed(peer, body, turn))
}

/// The service that is asked for counts too, or a refusal would show that it has entries.
fn names_in(found: &Found, filter: &Filter) -> io::Result<Names> {
    let mut names = Names {
        services: filter
            .service
            .clone()
            .map(String::from)
            .into_iter()
            .collect(),
        ..Names::default()
    };
    let mut bytes = 0;
    for entry in found.entries() {
        let entry = entry?;
        for (known, name) in [
            (&mut names.nodes, entry.node),
            (&mut names.services, entry.service.unwrap_or_default()),
        ] {
            let length = name.len();
            bytes += if known.insert(name) { length } else { 0 };
        }
        if bytes > MAX_NAME_BYTES {
            return Err(io::Error::other(
                "too many services and nodes match; narrow the search",
            ));
        }
    }
    Ok(names)
}

pub(super) async fn take_turn(peer: &Peer) -> Result<FairPermit, Refusal> {
    peer.proxy
        .reports
        .take(peer.address().into(), 1, PATIENCE)
        .await
        .ok_or(Refusal::TooManyReports)
}

pub(super) async fn work_aside<T: Send + 'static>(
    peer: &Peer,
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> Result<T, Refusal> {
    let turn = peer
        .proxy
        .report_thread
        .take(peer.address().into(), 1, PATIENCE)
        .await;
    let turn = turn.ok_or(Refusal::TooManyReports)?;
    // The work goes on if its caller hangs up, so it holds the turn itself.
    let done = spawn_blocking(move || {
        let _turn = turn;
        work()
    });
    done.await
        .unwrap_or_else(|error| Err(error.into()))
        .map_err(Refusal::NoHistory)
}

/// The turn lasts until the last piece has been taken, or its reader has stalled.
fn streamed(
    peer: &Peer,
    pieces: impl stream::Stream<Item = io::Result<Bytes>> + Send + 'static,
    turn: FairPermit,
) -> Response {
    let frames = pieces.map_ok(move |piece| {
        let _held = &turn;
        Frame::data(piece)
    });
    let body = pumped(
        boxed(StreamBody::new(frames)),
        peer.proxy.options.get().stall_timeout,
    );
    respond(StatusCode::OK, JSON, "").map(|_| body)
}
