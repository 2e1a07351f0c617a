//! Real Consul agents.

use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use tempfile::TempDir;

use super::wait::{POLL, eventually_within};
use super::{Api, HTTP_PORT, Merge, Net, PATIENCE, Process, Signal, Value, eventually, json, run};

/// The management token, where ACLs are on.
pub const ROOT: &str = "root-secret";
const FALLBACK_POLICY: &str = include_str!("../../config/fallback-policy.hcl");
pub const READS_ALL: &str =
    r#"service_prefix "" { policy = "read" } node_prefix "" { policy = "read" }"#;
const GOSSIP_PORT: u16 = 18301;

static MINOR_VERSION: LazyLock<u32> = LazyLock::new(|| {
    run(consul_command().arg("version"))
        .stdout
        .split('.')
        .nth(1)
        .unwrap()
        .parse()
        .unwrap()
});

pub fn consul_command() -> Command {
    let binary = std::env::var_os("CONSUL_BIN")
        .expect("CONSUL_BIN is not set; use scripts/test, which finds Consul");
    let mut command = Command::new(binary);
    command.env_clear().env("CHECKPOINT_DISABLE", "1");
    command
}

/// Dereferences to a client that holds the management token.
pub struct Agent {
    process: Option<Process>,
    pub name: String,
    pub address: SocketAddr,
    api: Api,
    config: Value,
    dir: TempDir,
    ready_at: Instant,
}

/// A cluster, which dereferences to its one server. That node is named `server`.
pub struct Consul {
    pub server: Agent,
    pub net: Net,
    shared: Value,
}

#[derive(Clone)]
pub struct Token {
    accessor: String,
    pub secret: String,
}

impl AsRef<str> for Token {
    fn as_ref(&self) -> &str {
        &self.secret
    }
}

impl Consul {
    pub fn start() -> Self {
        Self::with(json!({}))
    }

    pub fn with_acls() -> Self {
        Self::with(Self::acls())
    }

    pub fn acls() -> Value {
        // Without a cache, a client agent notices at once that a token was deleted.
        json!({ "acl": {
            "enabled": true, "default_policy": "deny", "token_ttl": "1ms",
            "tokens": { "master": ROOT, "agent": ROOT },
        }})
    }

    /// `shared` is configuration for every agent.
    pub fn with(shared: Value) -> Self {
        Self::on(Net::new(), shared)
    }

    pub fn on(net: Net, shared: Value) -> Self {
        let config = json!({ "server": true, "bootstrap_expect": 1 }).and(shared.clone());
        Self {
            server: Agent::launch(&net, "server", 1, config),
            net,
            shared,
        }
    }

    /// Joins a client agent at `net.host(host)`.
    pub fn join(&self, name: &str, host: u8) -> Agent {
        self.join_with(name, host, self.shared.clone())
    }

    /// With this configuration in place of the one that the cluster shares.
    pub fn join_with(&self, name: &str, host: u8, config: Value) -> Agent {
        let server = format!("{}:{GOSSIP_PORT}", self.net.host(1));
        Agent::launch(
            &self.net,
            name,
            host,
            json!({ "retry_join": [server], "retry_interval": "1s" }).and(config),
        )
    }

    pub fn has_acls(&self) -> bool {
        self.shared.get("acl").is_some()
    }

    pub fn minor_version() -> u32 {
        *MINOR_VERSION
    }

    pub fn policy(&self, rules: &str) -> Value {
        let policy = json!({ "Name": format!("policy-{}", fastrand::u64(..)), "Rules": rules });
        json!({ "Policies": [{ "ID": self.put("/v1/acl/policy", policy).ok().json()["ID"] }] })
    }

    pub fn issue(&self, request: Value) -> Token {
        let token = self.put("/v1/acl/token", request).ok().json();
        let field = |name: &str| token[name].as_str().unwrap().to_owned();
        Token {
            accessor: field("AccessorID"),
            secret: field("SecretID"),
        }
    }

    /// A workload's token: it may write the services whose names start with `prefix`, and read nothing else.
    pub fn token_for(&self, prefix: &str) -> Token {
        self.issue(self.policy(&format!(
            r#"service_prefix "{prefix}" {{ policy = "write" }}"#
        )))
    }

    /// It may read every service and node, and write nothing.
    pub fn reader_token(&self) -> Token {
        self.issue(self.policy(READS_ALL))
    }

    pub fn fallback_token(&self) -> Token {
        self.issue(self.policy(FALLBACK_POLICY))
    }

    pub fn expiring_fallback_token(&self, lifetime: &str) -> Token {
        self.issue(
            self.policy(FALLBACK_POLICY)
                .and(json!({ "ExpirationTTL": lifetime })),
        )
    }

    pub fn revoke(&self, token: &Token) {
        self.send(&self.request("DELETE", &format!("/v1/acl/token/{}", token.accessor)))
            .ok();
    }

    /// The status of a node's `serfHealth` check.
    pub fn health_of(&self, node: &str) -> Option<String> {
        let checks = self.try_get(&format!("/v1/health/node/{node}"))?.json();
        Some(
            checks
                .as_array()?
                .iter()
                .find(|it| it["CheckID"] == "serfHealth")?["Status"]
                .as_str()?
                .into(),
        )
    }

    /// Kills an agent, and waits for the cluster to notice.
    pub fn crash(&self, agent: &mut Agent) {
        agent.kill();
        eventually("the node is dead", || {
            self.health_of(&agent.name).as_deref() == Some("critical")
        });
    }

    /// Makes a client agent leave the cluster, as SIGTERM would. A 1.7 agent has been seen to ignore that signal.
    pub fn shut_down(&self, agent: &mut Agent) {
        let _it_may_hang_up_first =
            agent.try_send(&agent.request("PUT", "/v1/agent/leave").with_body(""));
        eventually("the node has left", || !self.nodes().contains(&agent.name));
        agent.kill();
    }
}

impl Agent {
    fn launch(net: &Net, name: &str, host: u8, extra: Value) -> Self {
        let (dir, address) = (
            TempDir::new().unwrap(),
            SocketAddr::new(net.host(host), HTTP_PORT),
        );
        let mut config = json!({
            "node_name": name,
            "data_dir": dir.path().join("data"),
            "bind_addr": address.ip(),
            "client_addr": address.ip(),
            "ports": { "http": HTTP_PORT, "serf_lan": GOSSIP_PORT, "server": 18300, "serf_wan": -1, "dns": -1 },
            "primary_datacenter": "dc1",
            "disable_update_check": true,
            "disable_host_node_id": true,
            "performance": { "raft_multiplier": 1 },
            // A killed agent is dead in about 2 s, and a busy one is not taken for dead.
            "gossip_lan": { "probe_interval": "400ms", "probe_timeout": "300ms", "suspicion_mult": 4 },
        });
        if *MINOR_VERSION >= 14 {
            config["ports"]["grpc_tls"] = json!(-1);
        }
        let api = if extra.get("acl").is_some() {
            Api::at(address).token(ROOT)
        } else {
            Api::at(address)
        };
        let mut agent = Self {
            process: None,
            name: name.into(),
            address,
            api,
            config: config.and(extra),
            dir,
            ready_at: Instant::now(),
        };
        agent.start();
        agent
    }

    /// Starts it with the data that it had, and waits until it is part of the cluster.
    pub fn start(&mut self) {
        self.spawn();
        let is_ready = |agent: &Self| {
            let health = agent
                .try_get(&format!("/v1/health/node/{}?consistent", agent.name))?
                .json();
            health
                .as_array()?
                .iter()
                .find(|it| it["CheckID"] == "serfHealth" && it["Status"] == "passing")?;
            // The node gets its tagged addresses from the agent's first sync.
            let node = agent
                .try_get(&format!("/v1/catalog/node/{}", agent.name))?
                .json();
            node["Node"]["TaggedAddresses"].as_object()?;
            // For a moment after it starts, a 1.7 client does not know the anonymous token either.
            let knows_tokens = || {
                agent
                    .try_get("/v1/acl/token/self")
                    .and(agent.anonymous().try_get("/v1/agent/services"))
            };
            agent
                .config
                .get("acl")
                .map_or(Some(()), |_| knows_tokens().map(drop))
        };
        let mut panics = 0;
        // A starting leader can write its own node over that first sync, and the next comes within two minutes.
        eventually_within(3 * PATIENCE, "the agent is ready", || {
            if !self.process.as_mut().unwrap().is_running() {
                // A 1.7 client with ACLs can race its own start, and panic before it has a list of servers.
                let log = fs::read_to_string(self.path(format!("{}.log", self.name))).unwrap();
                panics += 1;
                assert!(
                    log.matches(").checkServers(0x0").count() >= panics,
                    "the agent exited"
                );
                self.spawn();
            }
            is_ready(self).is_some()
        });
        self.ready_at = Instant::now();
    }

    pub fn spawn(&mut self) {
        let file = self.path("agent.json");
        fs::write(&file, self.config.to_string()).unwrap();
        let log = self.path(format!("{}.log", self.name));
        self.process = Some(Process::spawn(
            consul_command().arg("agent").arg("-config-file").arg(file),
            &log,
        ));
    }

    /// Restarts it with more configuration.
    pub fn reconfigure(&mut self, more: Value) {
        self.kill();
        if more.get("acl").is_some() {
            self.api = self.api.token(ROOT);
        }
        self.config = self.config.take().and(more);
        self.start();
    }

    pub fn reload_with(&mut self, more: Value) {
        self.try_reload_with(more).ok();
    }

    pub fn try_reload_with(&mut self, more: Value) -> super::Message {
        self.config = self.config.take().and(more);
        fs::write(self.path("agent.json"), self.config.to_string()).unwrap();
        self.put("/v1/agent/reload", "")
    }

    /// Restarts it with its API on another address than the one that it gossips on.
    pub fn listen_on(&mut self, host: IpAddr) {
        self.address.set_ip(host);
        self.api = Api::at(self.address);
        self.reconfigure(json!({ "client_addr": host }));
    }

    pub fn kill(&mut self) {
        self.process = None;
    }

    /// Kills it and deletes its data directory, as when its machine is rebuilt.
    pub fn wipe(&mut self) {
        self.kill();
        fs::remove_dir_all(self.path("data")).unwrap();
    }

    pub fn signal(&self, signal: Signal) {
        self.process().signal(signal);
    }

    pub fn process(&self) -> &Process {
        self.process.as_ref().unwrap()
    }

    /// On finding a server, an agent starts another full sync at a random moment in the next 3 s, and shows no sign of it.
    pub fn outlast_early_syncs(&self) {
        std::thread::sleep(Duration::from_millis(3500).saturating_sub(self.ready_at.elapsed()));
    }

    /// Puts rows on its node that it does not know. Its next full sync, a minute away, would remove them.
    pub fn plant_rows(&self, services: impl IntoIterator<Item = Value>) {
        self.outlast_early_syncs();
        self.register_in_catalog(&self.name, services);
    }

    /// A place for a test's own files.
    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.dir.path().join(name)
    }

    /// Asserts exactly what the agent has, and that the catalog agrees.
    #[track_caller]
    pub fn has<const N: usize>(&self, ids: [&str; N]) {
        assert_eq!(self.services(), ids, "on the agent");
        assert_eq!(self.rows(&self.name), ids, "in the catalog");
    }

    #[track_caller]
    pub fn comes_to_have<const N: usize>(&self, ids: [&str; N]) {
        // A client goes without a server for a while after that server's restart.
        eventually("the catalog answers", || {
            self.try_get("/v1/catalog/nodes").is_some()
        });
        let started = Instant::now();
        while self.services() != ids || self.rows(&self.name) != ids {
            if started.elapsed() > PATIENCE {
                // This fails with what it has instead.
                return self.has(ids);
            }
            std::thread::sleep(POLL);
        }
    }
}

impl Deref for Agent {
    type Target = Api;

    fn deref(&self) -> &Api {
        &self.api
    }
}

impl Deref for Consul {
    type Target = Agent;

    fn deref(&self) -> &Agent {
        &self.server
    }
}
