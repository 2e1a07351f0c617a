//! Applies new settings on SIGHUP, and new certificates and tokens as their files change.

use std::time::Duration;

use tokio::signal::unix::Signal;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::last_good::LastGood;
use super::wiring::Wiring;
use crate::config::{self, FollowedFiles, Listen, ServeSettings, Stated, tls};
use crate::telemetry::Topic;

const LOOK_EVERY: Duration = Duration::from_secs(1);
/// These describe the way to the upstream, so they wait for a restart if that does.
const OF_THE_UPSTREAM: [&str; 8] = [
    "agent-port",
    "upstream-max-conns",
    "upstream-ca-file",
    "upstream-ca-path",
    "upstream-cert",
    "upstream-key",
    "upstream-server-name",
    "upstream-verify",
];

/// Reads the flags, the variables and the file again.
pub(super) type ReadSettings = fn() -> Result<Stated, config::Error>;

pub(super) struct Reloader {
    pub read_settings: ReadSettings,
    /// What is in force, in both forms.
    pub stated: Stated,
    pub settings: ServeSettings,
    pub files: FollowedFiles,
    pub wiring: Wiring,
    pub last_good: LastGood,
}

impl Reloader {
    /// Says what there is to say about the settings that the shim has started with.
    pub fn announce(&self, rejection: Option<config::Error>) {
        if let Some(error) = rejection {
            self.reject(&error);
        }
        self.warn_of_risks();
        self.tell_the_publisher();
    }

    /// All the work waits for the disk, so it is done on the blocking pool.
    pub async fn run(self, mut hangups: Signal) {
        let mut step = spawn_blocking(move || {
            self.save_as_last_good();
            self
        });
        while let Ok(mut this) = step.await {
            let is_asked = timeout(LOOK_EVERY, hangups.recv()).await.is_ok();
            step = spawn_blocking(move || {
                match is_asked {
                    true => this.reload(),
                    false => this
                        .files
                        .look(&this.settings, false, &this.wiring.proxy.metrics),
                }
                if this.wiring.proxy.problems.has(&Topic::LastGood) {
                    this.save_as_last_good();
                }
                this
            });
        }
    }

    fn save_as_last_good(&self) {
        let problems = &self.wiring.proxy.problems;
        let Err(problem) = self.last_good.save(&self.stated) else {
            return problems.clear(&Topic::LastGood);
        };
        if !problems.has(&Topic::LastGood) {
            tracing::warn!("{problem}");
        }
        problems.set(Topic::LastGood, problem);
    }

    fn reload(&mut self) {
        let proxy = self.wiring.proxy.clone();
        let outcome = self.apply_new_settings();
        proxy.metrics.count_reload("settings", outcome.is_ok());
        if let Err(error) = outcome {
            self.reject(&error);
            self.files.look(&self.settings, true, &proxy.metrics);
        }
    }

    /// If this fails, it has changed nothing.
    fn apply_new_settings(&mut self) -> Result<(), config::Error> {
        let mut stated = (self.read_settings)()?;
        let wanted = stated.to_settings()?;
        wanted.validate()?;
        let needs_restart = self.hold_back(&mut stated, &wanted);
        let settings = stated.to_settings()?;
        let changed = stated.differences(&self.stated);
        // A certificate that has gone bad under the same name must not keep other settings from being applied.
        if changed.iter().any(|name| name.starts_with("tls-")) {
            tls::server(&settings)?;
        }
        if changed.iter().any(|name| name.starts_with("upstream-")) {
            tls::client(&settings.consul.upstream, &settings.consul)?;
        }
        if changed.contains("fallback-token-file") {
            settings.fallback_token()?;
        }
        self.wiring.apply(&self.settings, &settings)?;

        let proxy = &self.wiring.proxy;
        self.files.look(&settings, true, &proxy.metrics);
        proxy.problems.clear(&Topic::Settings);
        proxy.problems.clear(&Topic::Restart);
        if !needs_restart.is_empty() {
            let problem = format!(
                "these settings have changed, and need a restart: {}",
                needs_restart.join(", ")
            );
            tracing::warn!("{problem}");
            proxy.problems.set(Topic::Restart, problem);
        }
        self.stated = stated;
        self.settings = settings;
        self.save_as_last_good();
        self.warn_of_risks();
        self.tell_the_publisher();
        tracing::info!(
            what = "settings",
            changed = Vec::from_iter(changed).join(","),
            "reloaded"
        );
        Ok(())
    }

    /// Puts back the settings that need a new socket or state directory, and names those that had changed.
    fn hold_back(&self, stated: &mut Stated, wanted: &ServeSettings) -> Vec<&'static str> {
        let running = &self.settings;
        let has_new_upstream = wanted.consul.upstream != running.consul.upstream;
        let fixed = [
            (
                "listen",
                wanted.listen != running.listen && !self.last_good.are_passed_by_systemd,
            ),
            ("admin-listen", wanted.admin_listen != running.admin_listen),
            (
                "state-dir",
                wanted.state_dir().ok() != running.state_dir().ok(),
            ),
            ("upstream", has_new_upstream),
        ];
        let differences = stated.differences(&self.stated);
        let with_upstream = OF_THE_UPSTREAM.map(|name| (name, differences.contains(name)));
        let mut needs_restart = Vec::new();
        for (name, has_changed) in fixed
            .into_iter()
            .chain(with_upstream.into_iter().filter(|_| has_new_upstream))
        {
            stated.copy(name, &self.stated);
            needs_restart.extend(has_changed.then_some(name));
        }
        needs_restart
    }

    fn reject(&self, error: &config::Error) {
        const PROBLEM: &str = "the settings are unusable, so the last ones that worked are in force; mend them and reload";
        // Only the errors of a file are sure to quote no value.
        let cause = match error {
            config::Error::Setting { .. } => error.to_string(),
            _ => "the log has the cause".to_owned(),
        };
        self.wiring
            .proxy
            .problems
            .set(Topic::Settings, format!("{PROBLEM} ({cause})"));
        tracing::error!(cause = error.to_string().lines().next(), "{PROBLEM}");
    }

    fn tell_the_publisher(&self) {
        self.wiring.published.set(
            self.settings
                .publish
                .then(|| self.stated.beyond_defaults().into()),
        );
    }

    fn warn_of_risks(&self) {
        for risk in self.settings.risks(
            self.last_good
                .addresses
                .iter()
                .any(Listen::is_beyond_loopback),
        ) {
            tracing::warn!("{risk}");
        }
    }
}
