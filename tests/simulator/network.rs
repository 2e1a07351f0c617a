//! What lies between the shim and the agents: delays, lost and late calls, and perhaps a load balancer.

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{Method, Request, Response, Uri};
use tokio::sync::oneshot;
use tokio::time::sleep;

use super::consul::Liveness;
use super::world::{Flaw, Shared, World};
use crate::consul::{CallOptions, Client, Error, Lane, Reply, Transport};
use crate::upstream::{self, Address, Epoch};

const CATALOG_REMOVALS: usize = 8;
const RESTORES: usize = 4;

/// Marks a caller's own request with its number, to tell it from the shim's.
#[derive(Clone, Copy)]
pub struct CallNumber(pub usize);

/// Marks each request with who sends it.
#[derive(Clone, Copy, PartialEq)]
pub enum Process {
    Shim,
    Command,
}

pub fn is_from_a_command(request: &Request<Bytes>) -> bool {
    request.extensions().get() == Some(&Process::Command)
}

#[derive(Default)]
pub struct Network {
    pub is_flaky: bool,
    /// Calls that an agent has yet to get to. They take effect even if the shim has given up, or died.
    held: Vec<Held>,
    /// Only for [`Flaw::StaleReads`].
    cache: BTreeMap<String, Response<Bytes>>,
    /// The shim's own calls that it is waiting for, by the agent that it dialled.
    running: BTreeMap<IpAddr, Vec<(Method, Uri, Option<http::HeaderValue>)>>,
}

struct Held {
    agent: usize,
    request: Request<Bytes>,
    not_before: Duration,
    is_checked: bool,
    answer: oneshot::Sender<Response<Bytes>>,
}

enum Outcome {
    Answer(Response<Bytes>),
    Later(oneshot::Receiver<Response<Bytes>>),
    Refused,
    Reset,
    Silence,
}

/// Counts one of the shim's own calls until it ends or is given up on.
struct Running(Shared, IpAddr, (Method, Uri, Option<http::HeaderValue>));

impl Drop for Running {
    fn drop(&mut self) {
        let mut world = self.0.lock();
        let calls = world.network.running.entry(self.1).or_default();
        calls
            .iter()
            .position(|it| *it == self.2)
            .map(|place| calls.swap_remove(place));
    }
}

impl Network {
    pub fn is_quiet(&self) -> bool {
        self.held.is_empty()
    }
}

pub fn client(world: &Shared, ip: IpAddr, call_limit: Duration, process: Process) -> Client {
    let (world, address) = (
        world.clone(),
        Address::Tcp {
            host: ip.to_string(),
            port: 8500,
            tls: false,
        },
    );
    let dialled = address.clone();
    let transport = tower::service_fn(move |mut request: Request<Bytes>| {
        request.extensions_mut().insert(process);
        exchange(world.clone(), ip, dialled.clone(), request)
    });
    Client::new(
        address,
        Transport::new(transport),
        &CallOptions::within(call_limit),
    )
}

async fn exchange(
    world: Shared,
    ip: IpAddr,
    address: Address,
    request: Request<Bytes>,
) -> Result<Reply, Error> {
    let is_own = request.extensions().get::<CallNumber>().is_none() && !is_from_a_command(&request);
    let call = (
        request.method().clone(),
        request.uri().clone(),
        request.headers().get("x-consul-token").cloned(),
    );
    let _running = is_own.then(|| {
        world.lock().begin_own_call(ip, &call);
        Running(world.clone(), ip, call.clone())
    });
    let (sent, delay) = {
        let mut world = world.lock();
        (world.send(ip, request), world.millis(1..4))
    };
    sleep(delay).await;
    let broken = upstream::Error::Broken {
        address: address.clone(),
        cause: "reset".to_owned(),
        was_new: false,
    };
    let outcome = match sent {
        Outcome::Answer(response) => Ok(response),
        Outcome::Later(answered) => answered.await.map_err(|_| broken),
        Outcome::Refused => Err(upstream::Error::Connect {
            address,
            cause: Arc::new(io::ErrorKind::ConnectionRefused.into()),
        }),
        Outcome::Reset => Err(broken),
        Outcome::Silence => std::future::pending().await,
    };
    if !world.lock().take_step() {
        return std::future::pending().await;
    }
    // A restart ends an agent's connections, unless they are a balancer's.
    let starts = world
        .lock()
        .consul
        .agents
        .iter()
        .find(|it| it.address == ip)
        .map_or(0, |it| it.starts);
    let mut response = outcome?;
    response.extensions_mut().insert(Epoch(starts));
    Ok(Reply(response))
}

fn is_restore(target: &Uri) -> bool {
    matches!(
        target.path(),
        "/v1/agent/service/register" | "/v1/catalog/register"
    )
}

impl World {
    /// Promise 5: few calls at once, and no read sent again while it runs.
    fn begin_own_call(&mut self, ip: IpAddr, call: &(Method, Uri, Option<http::HeaderValue>)) {
        self.tally.add("the shim's own calls");
        let calls = self.network.running.entry(ip).or_default();
        let is_twice = call.0 == Method::GET && calls.contains(call);
        calls.push(call.clone());
        let lane_of = |(method, target, _): &(Method, Uri, _)| {
            (
                Lane::of(method, target.path()),
                method == Method::PUT,
                is_restore(target),
            )
        };
        let (lane, running) = (
            lane_of(call),
            calls
                .iter()
                .filter(|it| lane_of(it) == lane_of(call))
                .count(),
        );
        let limit = if lane.2 {
            RESTORES
        } else if lane == (Lane::Servers, true, false) {
            CATALOG_REMOVALS
        } else {
            lane.0.limit()
        };
        if running == limit && !lane.2 {
            self.tally.add("full lanes");
        }
        if call.1.query().is_some_and(|it| it.contains("matches")) {
            self.tally.add("shared reads");
        }
        if is_twice || running > limit {
            self.break_promise(
                "app-",
                format!(
                    "{running} calls are running in {lane:?} at {ip}, with {} twice: {is_twice}",
                    call.1
                ),
            );
        }
    }

    fn send(&mut self, ip: IpAddr, request: Request<Bytes>) -> Outcome {
        if !self.take_step() {
            return Outcome::Silence;
        }
        let now = self.now();
        let agent = self
            .consul
            .agents
            .iter()
            .position(|it| it.address == ip)
            .unwrap_or_else(|| self.random.usize(..2));
        // This is what a cache would do, or sharing a read that is already running.
        let is_cached = self.flaw == Some(Flaw::StaleReads)
            && request
                .uri()
                .path()
                .starts_with("/v1/catalog/node-services");
        if let Some(earlier) = self
            .network
            .cache
            .get(&request.uri().to_string())
            .filter(|_| is_cached)
        {
            return Outcome::Answer(earlier.clone());
        }
        if is_from_a_command(&request) {
            self.watch_command(agent, &request);
        } else {
            self.watch_call(agent, &request);
        }
        if let Some(response) = is_cached
            .then(|| self.serve(agent, &request, false))
            .flatten()
        {
            self.network
                .cache
                .insert(request.uri().to_string(), response.clone());
            return Outcome::Answer(response);
        }
        let fault = if self.network.is_flaky && self.one_in(12) {
            self.random.u8(..12)
        } else {
            u8::MAX
        };
        let (kind, sent) = match (self.consul.agents[agent].liveness, fault) {
            (Liveness::Crashed | Liveness::Left, _) => return Outcome::Refused,
            (_, 0..3) => ("lost calls", Outcome::Reset),
            (_, 3..7) => {
                self.deliver(agent, request.clone(), now);
                ("lost replies", Outcome::Reset)
            }
            (_, 7..9) => {
                // In the twin's world a deregister can outlast even the wait for a caller's own call.
                let may_be_very_late =
                    self.is_twin && request.uri().path().contains("/service/deregister/");
                let not_before =
                    now + self.millis(100..if may_be_very_late { 15_000 } else { 7000 });
                (
                    "late calls",
                    self.deliver(agent, request.clone(), not_before),
                )
            }
            (_, 9..11) => (
                "overloads",
                Outcome::Answer(
                    Response::builder()
                        .status(429)
                        .body("too many".into())
                        .unwrap(),
                ),
            ),
            (_, 11) => ("stalls", Outcome::Silence),
            _ => return self.deliver(agent, request, now),
        };
        self.tally.add(kind);
        self.note(|| {
            format!(
                "  {kind}: {} {}",
                request.method(),
                super::calls::readable(&request)
            )
        });
        sent
    }

    fn deliver(&mut self, agent: usize, request: Request<Bytes>, not_before: Duration) -> Outcome {
        let is_due = not_before <= self.consul.now
            && self.consul.agents[agent].liveness == Liveness::Running;
        if let Some(response) = is_due.then(|| self.serve(agent, &request, false)).flatten() {
            return Outcome::Answer(response);
        }
        self.ledger.note_delay(&request);
        let (answer, answered) = oneshot::channel();
        self.network.held.push(Held {
            agent,
            request,
            not_before,
            is_checked: is_due,
            answer,
        });
        Outcome::Later(answered)
    }

    /// Lets agents get to the calls that were late, paused, or behind a reload.
    pub fn deliver_held(&mut self) {
        for mut held in std::mem::take(&mut self.network.held) {
            match self.consul.agents[held.agent].liveness {
                Liveness::Crashed | Liveness::Left => continue,
                Liveness::Running if held.not_before <= self.consul.now => {
                    if let Some(response) = self.serve(held.agent, &held.request, held.is_checked) {
                        let _nobody_may_be_waiting = held.answer.send(response);
                        continue;
                    }
                    held.is_checked = true;
                }
                _ => {}
            }
            self.network.held.push(held);
        }
    }

    /// `None` if it has to wait for a reload to end.
    fn serve(
        &mut self,
        agent: usize,
        request: &Request<Bytes>,
        is_checked: bool,
    ) -> Option<Response<Bytes>> {
        let departures = self.consul.departures.len();
        let response = self.consul.handle(agent, request, is_checked).ok()?;
        self.watch_reply(agent, request, &response, departures);
        Some(response)
    }
}
