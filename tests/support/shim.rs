//! The built `consul-shim`.

use std::cell::Cell;
use std::fs;
use std::net::{SocketAddr, TcpListener};
use std::ops::Deref;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use super::{Api, Consul, HTTP_PORT, Net, Process, ROOT, Signal, Value, eventually};

/// `SHIM_BIN` names another build than the one that was made with the tests.
pub fn shim_command() -> Command {
    let binary =
        std::env::var_os("SHIM_BIN").unwrap_or_else(|| env!("CARGO_BIN_EXE_consul-shim").into());
    let mut command = Command::new(binary);
    command.env_clear();
    command
}

thread_local! {
    /// Turned off by a test that wants hyper to serve every request of its shims.
    pub static RELAYS: Cell<bool> = const { Cell::new(true) };
}

/// Dereferences to a client with no token.
pub struct Shim {
    process: Option<Process>,
    pub address: SocketAddr,
    pub arguments: Vec<String>,
    pub variables: Vec<(String, String)>,
    api: Api,
    dir: TempDir,
    _net: Net,
}

impl Consul {
    /// A shim in front of the server.
    pub fn shim(&self, flags: &str) -> Shim {
        self.shim_for(self.address, flags)
    }

    /// Where ACLs are on, it has a fallback token with the documented policy.
    pub fn shim_for(&self, upstream: SocketAddr, flags: &str) -> Shim {
        self.unstarted_shim_for(upstream, flags).started()
    }

    /// A shim in front of the server, which has these settings in its file.
    pub fn unstarted_shim(&self, toml: &str) -> Shim {
        let mut shim = self.unstarted_shim_for(self.address, "");
        shim.write_settings(toml);
        shim
    }

    pub fn unstarted_shim_for(&self, upstream: SocketAddr, flags: &str) -> Shim {
        let mut shim = Shim::new(
            &self.net,
            upstream,
            &format!("--agent-port {HTTP_PORT} {flags}"),
        );
        if self.has_acls() {
            fs::write(shim.path("token"), self.fallback_token().secret + "\n").unwrap();
            shim.arguments.push(format!(
                "--fallback-token-file={}",
                shim.path("token").display()
            ));
        }
        shim
    }
}

impl Shim {
    /// Not yet started.
    pub fn new(net: &Net, upstream: impl ToString, flags: &str) -> Self {
        let (address, dir) = (net.unused_address(), TempDir::new().unwrap());
        let own = [
            format!("--listen={address}"),
            format!("--upstream={}", upstream.to_string()),
        ];
        let own = own
            .into_iter()
            .chain((!RELAYS.get()).then(|| "--relay=false".into()));
        Self {
            process: None,
            address,
            arguments: own
                .chain(flags.split_whitespace().map(String::from))
                .collect(),
            variables: vec![(
                "CONSUL_SHIM_STATE_DIR".into(),
                dir.path().join("state").display().to_string(),
            )],
            api: Api::at(address),
            dir,
            _net: net.clone(),
        }
    }

    pub fn variable(mut self, name: &str, value: impl AsRef<Path>) -> Self {
        self.variables
            .push((name.into(), value.as_ref().display().to_string()));
        self
    }

    pub fn started(mut self) -> Self {
        self.start();
        self
    }

    /// Waits until the agent has said who it is, and has accepted the fallback token if it has ACLs.
    /// Through a tunnel or a double that takes longer, and on a busy machine the shim is ready first.
    pub fn identified(self) -> Self {
        self.reaches("fallback_token_ok", 1);
        self
    }

    /// A subcommand with this shim's settings.
    pub fn command(&self, subcommand: &str) -> Command {
        let mut command = shim_command();
        command
            .arg(subcommand)
            .args(&self.arguments)
            .envs(self.variables.clone());
        command
    }

    /// `serve`, from a shell that runs `setup` first.
    pub fn command_after(&self, setup: &str) -> Command {
        let serve = self.command("serve");
        let mut shell = Command::new("/bin/sh");
        shell.env_clear().envs(self.variables.clone());
        shell
            .arg("-c")
            .arg(format!(r#"{setup}; exec "$0" "$@""#))
            .arg(serve.get_program())
            .args(serve.get_args());
        shell
    }

    pub fn start(&mut self) {
        self.start_as(&mut self.command("serve"));
    }

    pub fn start_as(&mut self, command: &mut Command) {
        let starts = |shim: &Self| shim.log().matches("state_dir").count();
        let before = starts(self);
        self.process = Some(Process::spawn(command, &self.path("shim.log")));
        eventually("the shim is ready", || {
            assert!(
                self.process.as_mut().unwrap().is_running(),
                "the shim exited"
            );
            starts(self) > before
        });
    }

    /// `kill -9`.
    pub fn kill(&mut self) {
        self.process = None;
    }

    pub fn crash_and_restart(&mut self) {
        self.kill();
        self.start();
    }

    #[track_caller]
    pub fn stop(&mut self) {
        self.process().signal(Signal::TERM);
        self.wait_for_exit();
    }

    #[track_caller]
    pub fn wait_for_exit(&mut self) {
        assert_eq!(
            self.process.take().unwrap().wait().code(),
            Some(0),
            "{}",
            self.log()
        );
    }

    pub fn process(&self) -> &Process {
        self.process.as_ref().unwrap()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.path("shim.log")).unwrap_or_default()
    }

    #[track_caller]
    pub fn logs(&self, text: &str) {
        eventually(&format!("the shim logs {text:?}"), || {
            self.log().contains(text)
        });
    }

    pub fn status(&self) -> Value {
        self.as_operator().get("/_shim/status").ok().json()
    }

    pub fn health(&self) -> Value {
        self.get("/_shim/health").ok().json()
    }

    /// With the shim's own token if it has one, which works while Consul is down.
    pub fn as_operator(&self) -> Api {
        self.token(
            fs::read_to_string(self.path("token"))
                .as_deref()
                .unwrap_or(ROOT)
                .trim(),
        )
    }

    /// Replaces the file of settings, which it reads from its next start or reload on.
    pub fn write_settings(&mut self, toml: &str) {
        fs::write(self.path("shim.toml"), toml).unwrap();
        self.variables
            .retain(|(name, _)| name != "CONSUL_SHIM_CONFIG");
        self.variables.push((
            "CONSUL_SHIM_CONFIG".into(),
            self.path("shim.toml").display().to_string(),
        ));
    }

    /// Sends SIGHUP with these settings, and says whether they were taken.
    #[track_caller]
    pub fn reload_with(&mut self, toml: &str) -> bool {
        let outcomes = |log: String| {
            ["reloaded", "are unusable"].map(|word| {
                log.lines()
                    .filter(|line| line.contains(word) && line.contains("settings"))
                    .count()
            })
        };
        let before = outcomes(self.log());
        self.write_settings(toml);
        self.process().signal(Signal::HUP);
        eventually("the reload ends", || outcomes(self.log()) != before);
        outcomes(self.log())[0] > before[0]
    }

    /// `serve` as systemd runs it: the socket is descriptor 3, and stays open between runs.
    pub fn command_on(&self, socket: &TcpListener) -> Command {
        let mut command = self.command_after("exec 3<&0; export LISTEN_FDS=1 LISTEN_PID=$$");
        command.stdin(OwnedFd::from(socket.try_clone().unwrap()));
        command
    }

    pub fn start_on(&mut self, socket: &TcpListener) {
        self.start_as(&mut self.command_on(socket));
    }

    /// A sample's value, by its name and labels without the prefix. Zero if it is absent.
    pub fn metric(&self, sample: &str) -> f64 {
        let (text, prefix) = (
            self.get("/_shim/metrics").ok().text(),
            format!("consul_shim_{sample} "),
        );
        text.lines()
            .find_map(|line| line.strip_prefix(&prefix))
            .map_or(0.0, |value| value.parse().unwrap())
    }

    #[track_caller]
    pub fn reaches(&self, sample: &str, value: usize) {
        eventually(&format!("{sample} is {value}"), || {
            self.metric(sample) == value as f64
        });
    }

    /// Waits until the state file mentions `text`.
    #[track_caller]
    pub fn saves(&self, text: &str) {
        eventually(&format!("{text} is on disk"), || {
            self.state().contains(text)
        });
        // The page may be written and its transaction not yet committed.
        std::thread::sleep(super::secs(1));
    }

    /// Waits until it has on disk that their ports are open.
    #[track_caller]
    pub fn sees(&self, apps: &[&super::App]) {
        let texts = Vec::from_iter(apps.iter().map(|app| format!("\"{}\"", app.address)));
        eventually("their ports are on disk", || {
            texts.iter().all(|text| self.state().contains(text))
        });
        self.saves("listener");
    }

    pub fn state(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.path("state/state.redb")).unwrap()).into()
    }
}

impl Deref for Shim {
    type Target = Api;

    fn deref(&self) -> &Api {
        &self.api
    }
}
