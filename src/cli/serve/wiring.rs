//! Builds the shim's parts from the settings, and hands them new settings.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use globset::{Glob, GlobSet};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::lookup_host;
use tokio_util::task::AbortOnDropHandle;

use super::state::{self, OpenedState};
use crate::cli::connect;
use crate::config::{self, FollowedFiles, ServeSettings};
use crate::consul::CallOptions;
use crate::engine::{self, Engine};
use crate::fleet::{PauseWatcher, Published, Publisher};
use crate::host::{Kernel, Prober};
use crate::live::Live;
use crate::proxy::{self, AllowedTargets, Proxy, Telemetry};
use crate::rules::{Policy, Reaping};
use crate::store::Store;
use crate::store::departures::Departures;
use crate::telemetry::{Journal, Logs, Metrics};
use crate::triggers::Monitor;
use crate::upstream::{CallerPools, Pool, Pools};
use jiff::Timestamp;

/// Descriptors kept for the store, listeners, reloads, reports and refusals.
const SPARE_DESCRIPTORS: u64 = 48;
const MOST_CONNECTIONS: u64 = 50_000;
const PROBES_A_SECOND: u32 = 40;

pub(super) struct Wiring {
    pub proxy: Arc<Proxy>,
    pub store: Arc<Store>,
    pub published: Live<Published>,
    logs: Arc<Logs>,
    write_timeout: Live<Duration>,
    max_history_bytes: Live<u64>,
    upstream_limit: UpstreamLimit,
    _resolving: AbortOnDropHandle<()>,
}

/// Sizes the pool by the agent's connection limit, unless a setting overrides that.
#[derive(Clone)]
struct UpstreamLimit {
    pool: Arc<Pool>,
    /// What the descriptor limit allows.
    ceiling: usize,
    stated: Live<Option<usize>>,
}

impl Wiring {
    pub fn new(
        settings: &ServeSettings,
        files: &FollowedFiles,
        OpenedState { store, history, .. }: OpenedState,
        logs: Arc<Logs>,
    ) -> Result<Self, Box<dyn Error>> {
        let upstream =
            connect::pool_with(&settings.consul.upstream, files.upstream_tls.value.clone());
        let pools = Arc::new(Pools::new(upstream.clone(), settings.consul.agent_port()));
        let stated = Live::new(settings.consul.upstream_max_conns);
        let upstream_limit = UpstreamLimit {
            pool: upstream.clone(),
            ceiling: connection_ceiling(),
            stated,
        };
        upstream_limit.adopt(connect::DEFAULT_CONNECTION_LIMIT);

        let calls = CallOptions::within(settings.write_timeout);
        let write_timeout = calls.time_limit.clone();
        let own_calls = calls.counts.clone();
        let fallback_token = files.fallback_token.value.changes();
        let cluster =
            connect::cluster(&pools, calls, fallback_token, engine::last_identity(&store));

        let metrics = Arc::new(Metrics::new());
        let journal = Arc::new(Journal::new(metrics.clone()));
        let on_loss = journal.clone();
        let max_history_bytes = Live::new(history_bytes(settings));
        let departures = Departures::open(history, max_history_bytes.clone(), move |cause| {
            on_loss.departure_was_lost(&cause)
        })?;
        journal.keep_departures_in(departures);
        let engine_options = engine::EngineOptions {
            policy: Live::default(),
            prober: Prober::new(Kernel, PROBES_A_SECOND),
            lock_timeout: write_timeout.clone(),
            wall_clock: Arc::new(Timestamp::now),
        };
        let engine = Engine::new(cluster, store.clone(), journal.clone(), engine_options);
        engine.set_policy(&policy(settings)?);

        let (allowed_targets, _resolving) = allowed_targets(settings, upstream_limit.ceiling);
        let options = proxy_options(
            settings,
            allowed_targets,
            caller_pools(settings, &upstream),
            upstream_limit.ceiling,
        );
        let telemetry = Telemetry {
            journal,
            metrics,
            own_calls,
            problems: Arc::default(),
        };
        let proxy = Proxy::new(options, files.tls.value.clone(), pools, engine, telemetry);
        Ok(Self {
            proxy,
            store,
            published: Live::default(),
            logs,
            write_timeout,
            max_history_bytes,
            upstream_limit,
            _resolving,
        })
    }

    pub fn monitor(&self) -> Monitor {
        let limit = self.upstream_limit.clone();
        Monitor::new(
            self.proxy.engine.clone(),
            Box::new(move |learned| limit.adopt(learned)),
        )
    }

    pub async fn pause_watcher(
        &self,
        settings: &ServeSettings,
        files: &FollowedFiles,
    ) -> PauseWatcher {
        let pool = connect::pool_with(&settings.consul.upstream, files.upstream_tls.value.clone());
        let calls = CallOptions {
            counts: self.proxy.own_calls.clone(),
            ..CallOptions::within(PauseWatcher::TIME_LIMIT)
        };
        let consul = connect::client(pool, &calls);
        let engine = self.proxy.engine.clone();
        PauseWatcher::start(engine.clone(), consul.in_cluster_of(&engine.cluster.agent)).await
    }

    pub fn publisher(&self) -> Publisher {
        let proxy = self.proxy.clone();
        Publisher {
            engine: proxy.engine.clone(),
            problems: proxy.problems.clone(),
            settings: self.published.clone(),
            status: Box::new(move || proxy::status_of(&proxy)),
        }
    }

    /// If this fails, it has changed nothing. Connections and lookups are kept unless their settings have changed.
    pub fn apply(&mut self, old: &ServeSettings, new: &ServeSettings) -> Result<(), config::Error> {
        let Proxy {
            engine,
            pools,
            options,
            ..
        } = &*self.proxy;
        engine.set_policy(&policy(new)?);
        self.logs.change(new.log_format, new.log_level);
        self.write_timeout.set(new.write_timeout);
        self.max_history_bytes.set(history_bytes(new));
        self.store.tables().set_limits(state::limits(new));
        self.upstream_limit
            .stated
            .set(new.consul.upstream_max_conns);
        let learned = engine
            .cluster
            .identity()
            .and_then(|identity| identity.connection_limit);
        self.upstream_limit
            .adopt(learned.unwrap_or(connect::DEFAULT_CONNECTION_LIMIT));
        if new.consul.agent_port() != old.consul.agent_port() {
            pools.set_agent_port(new.consul.agent_port());
            engine.cluster.forget_member_agents();
        }
        let ceiling = self.upstream_limit.ceiling;
        let mut targets = options.get().allowed_targets.clone();
        if new.forward_allow != old.forward_allow {
            (targets, self._resolving) = allowed_targets(new, ceiling);
        }
        let kept_pools = options
            .get()
            .caller_pools
            .clone()
            .filter(|_| new.address_per_caller);
        let caller_pools = kept_pools.or_else(|| caller_pools(new, &pools.upstream));
        options.set(Arc::new(proxy_options(new, targets, caller_pools, ceiling)));
        Ok(())
    }
}

impl UpstreamLimit {
    /// Zero is no limit.
    fn adopt(&self, learned: usize) {
        let limit = self.stated.get().unwrap_or(learned);
        self.pool.set_limit(if limit == 0 {
            self.ceiling
        } else {
            limit.min(self.ceiling)
        });
    }
}

/// Raises the descriptor limit, and gives half to clients and half to their upstream connections.
fn connection_ceiling() -> usize {
    let maximum = getrlimit(Resource::Nofile).maximum;
    // If that is refused, the current limit stands.
    let _ = setrlimit(
        Resource::Nofile,
        Rlimit {
            current: maximum,
            maximum,
        },
    );
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    (limit.saturating_sub(SPARE_DESCRIPTORS) / 2).clamp(1, MOST_CONNECTIONS) as usize
}

fn history_bytes(settings: &ServeSettings) -> u64 {
    (settings.max_history_mib as u64) << 20
}

/// Also gives the task that keeps looking their names up.
fn allowed_targets(
    settings: &ServeSettings,
    ceiling: usize,
) -> (Arc<AllowedTargets>, AbortOnDropHandle<()>) {
    let targets = AllowedTargets::new(&settings.forward_allow, ceiling);
    let resolving = targets
        .clone()
        .keep_resolving(async |name| lookup_host(name).await.map(Iterator::collect));
    (targets, AbortOnDropHandle::new(tokio::spawn(resolving)))
}

fn caller_pools(settings: &ServeSettings, upstream: &Arc<Pool>) -> Option<Arc<CallerPools>> {
    let pools = settings
        .address_per_caller
        .then(|| CallerPools::toward(upstream))?
        .unwrap_or_else(|error| {
            tracing::warn!(
                cause = error.to_string(),
                "no other loopback address can be used, so callers share one limit"
            );
            None
        });
    pools.map(Arc::new)
}

fn proxy_options(
    settings: &ServeSettings,
    allowed_targets: Arc<AllowedTargets>,
    caller_pools: Option<Arc<CallerPools>>,
    ceiling: usize,
) -> proxy::Options {
    proxy::Options {
        allow_write_from: settings.allow_write_from.clone(),
        guards_certificate: settings.has_client_certificate() && !settings.lend_certificate,
        forward_proxy: settings.forward_proxy,
        relay: settings.relay,
        allowed_targets,
        caller_pools,
        header_timeout: settings.header_timeout,
        idle_timeout: settings.idle_timeout,
        stall_timeout: settings.stall_timeout,
        write_timeout: settings.write_timeout,
        max_connections: settings.max_connections.unwrap_or(ceiling),
    }
}

fn policy(settings: &ServeSettings) -> Result<Policy, config::Error> {
    let any_of = |globs: &[Glob]| {
        GlobSet::new(globs).map_err(|error| config::Error::Invalid(error.to_string()))
    };
    Ok(Policy {
        fan_out: settings.fan_out,
        catalog_fallback: settings.catalog_fallback,
        spare_healthy: settings.spare_healthy,
        orphan_grace: settings.orphan_grace,
        ejects: settings.eject,
        restores: settings.restore,
        reaping: Reaping {
            dead_after: settings.reap_dead_after,
            replaced_after: settings.reap_replaced_after,
            dead_nodes_after: settings.reap_dead_nodes_after,
            services: any_of(&settings.reap_service)?,
            except: any_of(&settings.reap_except)?,
        },
        trust: settings.fallback_trust,
        rescued_services: any_of(&settings.fallback_service)?,
        route_to_owner: settings.route_to_owner,
        route_catalog: settings.route_catalog,
        route_copies: settings.route_copies,
        owner_lease: settings.protect_owners.then_some(settings.owner_lease),
        dry_run: settings.dry_run,
        is_set_to_dry_run: settings.dry_run,
    })
}
