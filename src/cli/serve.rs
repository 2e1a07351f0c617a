//! `serve`: all the wiring, and the life of the process.

use std::error::Error;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use globset::GlobSet;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sd_notify::NotifyState;
use tokio::net::lookup_host;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_util::task::TaskTracker;

use super::{Finished, connect};
use crate::clock::Clock;
use crate::config::{self, Listen, Reloader, ServeSettings, tls};
use crate::consul::{CallOptions, Token};
use crate::engine::{self, Engine};
use crate::probe::Prober;
use crate::proxy::{self, AllowedTargets, Listener, Proxy, Role};
use crate::rules::Policy;
use crate::rules::suspects::Reaping;
use crate::store::departures::Departures;
use crate::store::{Limits, Store};
use crate::telemetry::{Journal, Metrics, init_logs};
use crate::triggers::{self, Monitor};
use crate::upstream::{CallerPools, Pool};

/// With the store's 1.5 s, the process exits within 10 s.
const DRAIN: Duration = Duration::from_secs(8);
const HISTORY_FLUSH: Duration = Duration::from_secs(1);
/// Descriptors kept for the store, listeners, reloads and refusals.
const SPARE_DESCRIPTORS: u64 = 48;
const MOST_CONNECTIONS: u64 = 50_000;
const PROBES_A_SECOND: u32 = 40;

pub(super) async fn serve(settings: ServeSettings) -> Finished {
    let _logs = init_logs(settings.log_format, settings.log_level);
    settings.validate()?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let hangups = signal(SignalKind::hangup())?;

    let ceiling = connection_ceiling();
    let mut reloader = Reloader::default();
    let pools = connect::pools(&settings.consul, &mut reloader)?;
    let options = proxy_options(&settings, &pools.upstream, ceiling, &mut reloader)?;
    let adopt_limit = limit_setter(pools.upstream.clone(), settings.consul.upstream_max_conns, ceiling);
    adopt_limit(connect::DEFAULT_CONNECTION_LIMIT);
    let fallback_token = follow_fallback_token(&settings, &mut reloader)?;
    let state_dir = settings.state_dir()?;
    let limits = Limits { ledger: settings.max_ledger, pending: settings.max_pending, recent: settings.max_recent };
    let store = Store::open(&state_dir, limits)?;
    let (listeners, admin_listeners) = (listen(&settings)?, bind(&settings.admin_listen)?);

    let calls = CallOptions { counts: options.own_calls.clone(), ..CallOptions::within(settings.write_timeout) };
    let cluster = connect::cluster(&pools, calls, fallback_token, engine::last_identity(&store));
    let metrics = Arc::new(Metrics::new());
    let journal = Arc::new(Journal::new(metrics.clone()));
    let on_loss = journal.clone();
    let departures = Departures::open(&state_dir, (settings.max_history_mib as u64) << 20, move |cause| {
        on_loss.departure_was_lost(&cause)
    })?;
    let engine_options = engine::Options {
        policy: policy(&settings)?,
        prober: Prober::new(PROBES_A_SECOND),
        lock_timeout: settings.write_timeout,
        clock: Clock::System,
        departures,
    };
    let engine = Engine::new(cluster, store.clone(), journal.clone(), engine_options);
    let (tasks, allowed_targets) = (TaskTracker::new(), options.allowed_targets.clone());
    let proxy = Proxy::new(options, pools, engine.clone(), journal, metrics.clone(), tasks.clone());

    let mut loops = triggers::start(&engine, Monitor::new(engine.clone(), Box::new(adopt_limit)), &tasks).await;
    loops.spawn(reloader.run(hangups, metrics));
    loops.spawn(allowed_targets.keep_resolving(async |name| lookup_host(name).await.map(Iterator::collect)));
    for risk in settings.risks(listeners.iter().any(|it| it.address.is_beyond_loopback())) {
        tracing::warn!("{risk}");
    }
    let addresses: Vec<String> = listeners.iter().map(|it| it.address.to_string()).collect();
    listeners.into_iter().for_each(|listener| listener.serve(&proxy, Role::Proxy));
    admin_listeners.into_iter().for_each(|listener| listener.serve(&proxy, Role::Admin));
    tracing::info!(
        version = env!("CARGO_PKG_VERSION"),
        listen = addresses.join(","),
        upstream = settings.consul.upstream.to_string(),
        state_dir = state_dir.to_str(),
        dry_run = settings.dry_run,
        "ready"
    );
    notify(NotifyState::Ready);

    tokio::select! {
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    notify(NotifyState::Stopping);
    drop(loops);
    proxy.stop();
    tasks.close();
    if timeout(DRAIN, tasks.wait()).await.is_err() {
        tracing::warn!(unfinished = tasks.len(), "stopping with requests or repairs unfinished");
    }
    let (is_saved, _or_lost) = tokio::join!(store.close(), timeout(HISTORY_FLUSH, engine.departures.flush()));
    if !is_saved {
        tracing::error!("the latest changes could not be written to the state directory");
    }
    tracing::info!("stopped");
    Ok(ExitCode::SUCCESS)
}

/// Raises the descriptor limit, and gives half to clients and half to their upstream connections.
fn connection_ceiling() -> usize {
    let maximum = getrlimit(Resource::Nofile).maximum;
    // If that is refused, the current limit stands.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    (limit.saturating_sub(SPARE_DESCRIPTORS) / 2).clamp(1, MOST_CONNECTIONS) as usize
}

/// Sizes the pool by the agent's connection limit, unless a setting overrides that. Zero is no limit.
fn limit_setter(pool: Arc<Pool>, stated: Option<usize>, ceiling: usize) -> impl Fn(usize) + Send + Sync + use<> {
    move |learned| {
        let limit = stated.unwrap_or(learned);
        pool.set_limit(if limit == 0 { ceiling } else { limit.min(ceiling) });
    }
}

fn proxy_options(
    settings: &ServeSettings,
    upstream: &Arc<Pool>,
    ceiling: usize,
    reloader: &mut Reloader,
) -> Result<proxy::Options, config::Error> {
    let files = settings.tls_cert.clone().zip(settings.tls_key.clone());
    let tls = files.map(|(cert, key)| {
        let client_ca = settings.tls_client_ca.clone();
        let paths = [cert.clone(), key.clone()].into_iter().chain(client_ca.clone()).collect();
        reloader.follow("tls", paths, move || tls::server(&cert, &key, client_ca.as_deref()), Err)
    });
    Ok(proxy::Options {
        tls: tls.transpose()?,
        allow_write_from: settings.allow_write_from.clone(),
        forward_proxy: settings.forward_proxy,
        relay: settings.relay,
        allowed_targets: AllowedTargets::new(&settings.forward_allow, ceiling),
        caller_pools: caller_pools(settings, upstream),
        header_timeout: settings.header_timeout,
        idle_timeout: settings.idle_timeout,
        stall_timeout: settings.stall_timeout,
        write_timeout: settings.write_timeout,
        own_calls: Arc::default(),
        max_connections: settings.max_connections.unwrap_or(ceiling),
    })
}

fn caller_pools(settings: &ServeSettings, upstream: &Arc<Pool>) -> Option<CallerPools> {
    settings.address_per_caller.then(|| CallerPools::toward(upstream))?.unwrap_or_else(|error| {
        tracing::warn!(cause = error.to_string(), "no other loopback address can be used, so callers share one limit");
        None
    })
}

fn follow_fallback_token(
    settings: &ServeSettings,
    reloader: &mut Reloader,
) -> Result<watch::Receiver<Option<Token>>, config::Error> {
    let (paths, source) = (settings.fallback_token_file.iter().cloned().collect(), settings.clone());
    reloader.follow(
        "fallback-token",
        paths,
        move || source.fallback_token(),
        |error| {
            // Vault Agent may write the file only after the shim has started.
            if settings.fallback_token_file.is_none() {
                return Err(error);
            }
            tracing::warn!(cause = error.to_string(), "the fallback token is missing; starting without it");
            Ok(None)
        },
    )
}

fn policy(settings: &ServeSettings) -> Result<Policy, globset::Error> {
    Ok(Policy {
        fan_out: settings.fan_out,
        catalog_fallback: settings.catalog_fallback,
        spare_healthy: settings.spare_healthy,
        orphan_grace: settings.orphan_grace,
        reaping: Reaping {
            dead_after: settings.reap_dead_after,
            replaced_after: settings.reap_replaced_after,
            dead_nodes_after: settings.reap_dead_nodes_after,
            services: GlobSet::new(&settings.reap_service)?,
            except: GlobSet::new(&settings.reap_except)?,
        },
        trust: settings.fallback_trust,
        rescued_services: GlobSet::new(&settings.fallback_service)?,
        route_to_owner: settings.route_to_owner,
        route_catalog: settings.route_catalog,
        route_copies: settings.route_copies,
        owner_lease: settings.protect_owners.then_some(settings.owner_lease),
        dry_run: settings.dry_run,
    })
}

/// systemd's sockets, if it has passed any, replace `--listen`.
fn listen(settings: &ServeSettings) -> Result<Vec<Listener>, Box<dyn Error>> {
    let mut listeners =
        Listener::inherited().map_err(|cause| format!("cannot use the sockets that systemd passed: {cause}"))?;
    if listeners.is_empty() {
        settings.refuse_loop(&settings.listen)?;
        listeners = bind(&settings.listen)?;
    }
    settings.refuse_loop(listeners.iter().map(|it| &it.address))?;
    Ok(listeners)
}

fn bind(addresses: &[Listen]) -> Result<Vec<Listener>, String> {
    addresses.iter().map(|it| Listener::bind(it).map_err(|cause| format!("cannot listen on {it}: {cause}"))).collect()
}

fn notify(state: NotifyState) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::warn!(cause = error.to_string(), "cannot notify systemd");
    }
}
