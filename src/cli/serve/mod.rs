//! `serve`: the life of the process. Only what passing calls through needs can keep it from starting.

mod last_good;
mod reload;
mod state;
mod wiring;

use std::error::Error;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{sleep, timeout};

use self::last_good::LastGood;
use self::reload::{ReadSettings, Reloader};
use self::state::OpenedState;
use self::wiring::Wiring;
use super::Finished;
use crate::config::{self, FollowedFiles, Listen, ServeSettings, Stated};
use crate::proxy::{Listener, Proxy, Role};
use crate::telemetry::{Logs, Topic};
use crate::triggers;

/// With the store's 1.5 s, the process exits within 10 s.
const DRAIN: Duration = Duration::from_secs(8);
const HISTORY_FLUSH: Duration = Duration::from_secs(1);
const BIND_AGAIN_AFTER: Duration = Duration::from_secs(1);

/// Settings that the shim can start with.
struct Usable {
    stated: Stated,
    settings: ServeSettings,
    files: FollowedFiles,
}

impl Usable {
    /// `passed` has the addresses of systemd's sockets, which replace `--listen`.
    fn check(stated: Stated, passed: &[Listen]) -> Result<Self, config::Error> {
        let settings = stated.to_settings()?;
        settings.validate()?;
        settings.refuse_loop(if passed.is_empty() {
            &settings.listen
        } else {
            passed
        })?;
        Ok(Self {
            files: FollowedFiles::load(&settings)?,
            stated,
            settings,
        })
    }
}

pub(super) async fn serve(
    given: Result<Stated, config::Error>,
    read_settings: ReadSettings,
) -> Finished {
    // With a handler, a write beyond the file size limit fails as on a full disk, and does not end the process.
    let _file_too_large = signal(SignalKind::from_raw(rustix::process::Signal::XFSZ.as_raw()))?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let hangups = signal(SignalKind::hangup())?;

    let passed = Listener::inherited()
        .map_err(|cause| format!("cannot use the sockets that systemd passed: {cause}"))?;
    let passed_addresses = addresses_of(&passed);
    let (
        Usable {
            stated,
            settings,
            mut files,
        },
        rejection,
    ) = choose_settings(given, &passed_addresses)?;
    let logs = Arc::new(Logs::start(settings.log_format, settings.log_level));
    files.load_token(&settings);
    let state = OpenedState::open(&settings).await?;
    let listeners = if passed.is_empty() {
        bind(&settings.listen)?
    } else {
        passed
    };
    let addresses = addresses_of(&listeners);
    settings.refuse_loop(&addresses)?;

    let last_good = LastGood::new(&state, addresses.clone(), !passed_addresses.is_empty());
    let wiring = Wiring::new(&settings, &files, state, logs.clone())?;
    let proxy = wiring.proxy.clone();
    let store = wiring.store.clone();
    let pause_watcher = wiring.pause_watcher(&settings, &files).await;
    let mut loops = triggers::start(&proxy.engine, wiring.monitor(), &proxy.tasks).await;
    loops.spawn(pause_watcher.run());
    loops.spawn(wiring.publisher().run());
    let reloader = Reloader {
        read_settings,
        stated,
        settings: settings.clone(),
        files,
        wiring,
        last_good,
    };
    reloader.announce(rejection);
    loops.spawn(reloader.run(hangups));
    listeners
        .into_iter()
        .for_each(|listener| listener.serve(&proxy, Role::Proxy));
    for address in &settings.admin_listen {
        if !listen_for_admin(address, &proxy) {
            loops.spawn(keep_trying_to_listen(address.clone(), proxy.clone()));
        }
    }
    tracing::info!(
        version = env!("CARGO_PKG_VERSION"),
        listen = addresses
            .iter()
            .map(Listen::to_string)
            .collect::<Vec<_>>()
            .join(","),
        upstream = settings.consul.upstream.to_string(),
        state_dir = &*settings.state_dir().unwrap_or_default().to_string_lossy(),
        dry_run = settings.dry_run,
        "ready"
    );
    notify(NotifyState::Ready);

    tokio::select! {
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    notify(NotifyState::Stopping);
    loops.shutdown().await;
    proxy.stop();
    proxy.tasks.close();
    if timeout(DRAIN, proxy.tasks.wait()).await.is_err() {
        tracing::warn!(
            unfinished = proxy.tasks.len(),
            "stopping with requests or repairs unfinished"
        );
    }
    proxy.engine.note_wall_clock();
    let (is_saved, _or_lost) = tokio::join!(
        store.close(),
        timeout(HISTORY_FLUSH, proxy.engine.journal.departures().snapshot())
    );
    if !is_saved {
        tracing::error!("the latest changes could not be written to the state directory");
    }
    tracing::info!("stopped");
    Ok(ExitCode::SUCCESS)
}

/// Also gives what is wrong with the given settings, if the last good ones have to stand in.
/// They do only under systemd, where callers would otherwise hang on the socket. A person is better told at once.
fn choose_settings(
    given: Result<Stated, config::Error>,
    passed: &[Listen],
) -> Result<(Usable, Option<config::Error>), config::Error> {
    let rejection = match given.and_then(|stated| Usable::check(stated, passed)) {
        Ok(usable) => return Ok((usable, None)),
        Err(rejection) => rejection,
    };
    match last_good::load(passed).and_then(|stated| Usable::check(stated, passed).ok()) {
        Some(usable) => Ok((usable, Some(rejection))),
        None => Err(rejection),
    }
}

fn addresses_of(listeners: &[Listener]) -> Vec<Listen> {
    listeners
        .iter()
        .map(|listener| listener.address.clone())
        .collect()
}

fn bind(addresses: &[Listen]) -> Result<Vec<Listener>, Box<dyn Error>> {
    let bind = |address: &Listen| {
        Listener::bind(address).map_err(|cause| format!("cannot listen on {address}: {cause}"))
    };
    Ok(addresses.iter().map(bind).collect::<Result<_, _>>()?)
}

/// False if the address cannot be had just now.
fn listen_for_admin(address: &Listen, proxy: &Arc<Proxy>) -> bool {
    let topic = Topic::AdminAddress(address.to_string());
    match Listener::bind(address) {
        Ok(listener) => {
            listener.serve(proxy, Role::Admin);
            proxy.problems.clear(&topic);
            true
        }
        Err(cause) => {
            let problem = format!(
                "cannot listen on {address} for --admin-listen, and will keep trying: {cause}"
            );
            if !proxy.problems.has(&topic) {
                tracing::error!("{problem}");
            }
            proxy.problems.set(topic, problem);
            false
        }
    }
}

async fn keep_trying_to_listen(address: Listen, proxy: Arc<Proxy>) {
    while !listen_for_admin(&address, &proxy) {
        sleep(BIND_AGAIN_AFTER).await;
    }
    tracing::info!(
        address = address.to_string(),
        "--admin-listen has its address now"
    );
}

fn notify(state: NotifyState) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::warn!(cause = error.to_string(), "cannot notify systemd");
    }
}
