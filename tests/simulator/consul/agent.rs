//! One agent: its services and checks, and how it stops, starts and reloads.

use serde_json::Value;

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::ops::Range;
use std::time::Duration;

pub const ALIVE: u8 = 1;
pub const LEFT: u8 = 3;
pub const FAILED: u8 = 4;
pub const FULL_SYNC_EVERY: Duration = Duration::from_secs(60);
const FAILING_CHECK_REAPS_IN: Duration = Duration::from_secs(61);
const GOSSIP_NOTICES_IN: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, PartialEq)]
pub struct Service {
    pub id: String,
    pub name: String,
    pub address: String,
    pub port: u64,
    /// A proxy's destination ID and name.
    pub destination: Option<(String, String)>,
    pub is_nested: bool,
    pub token: Option<String>,
    /// Tells one register from the next, which Consul cannot.
    pub serial: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CheckKind {
    Tcp,
    /// Its process sends a heartbeat for as long as it listens.
    Ttl,
}

#[derive(Clone, Debug)]
pub struct Check {
    pub kind: CheckKind,
    /// The interval, or the TTL.
    pub period: Duration,
    pub reap_after: Option<Duration>,
    pub is_passing: bool,
    pub output: &'static str,
    pub changed_at: Duration,
    pub due_at: Duration,
}

#[derive(Clone, Debug)]
pub struct FailingCheck {
    pub id: String,
    pub added_at: Duration,
}

#[derive(Clone, Debug)]
pub struct EjectionCheck {
    pub id: String,
    /// The port that it tries. Without one it never runs.
    pub port: Option<u64>,
    pub is_for_a_partner: bool,
    pub is_passing: bool,
    pub due_at: Duration,
}

/// A service with what its agent knows of it.
#[derive(Clone, Debug)]
pub struct Local {
    pub service: Service,
    pub check: Option<Check>,
    pub is_in_maintenance: bool,
    /// One more check, which never passes and has it reaped. A register keeps it.
    pub failing_check: Option<FailingCheck>,
    /// A register keeps this one too.
    pub ejection: Option<EjectionCheck>,
    pub is_synced: bool,
    /// Its part of the latest reload.
    pub unloaded: Range<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Liveness {
    Running,
    Paused,
    Crashed,
    /// It was stopped cleanly.
    Left,
}

pub struct Agent {
    pub name: String,
    pub address: Ipv4Addr,
    /// Goes up with each wipe, and is part of its node ID.
    pub generation: u32,
    /// Goes up each time that it starts.
    pub starts: u64,
    pub liveness: Liveness,
    pub services: BTreeMap<String, Local>,
    /// The services of its configuration files.
    pub in_files: Vec<Local>,
    /// The ports of its machine on which some process listens.
    pub listening: BTreeSet<u64>,
    /// Those whose process has stopped answering.
    pub hung: BTreeSet<u64>,
    metadata_unloaded_at: Duration,
    pub reload_ends_at: Duration,
    pub syncs_while_reloading: bool,
    /// When its last reload failed, if it did.
    pub failed_at: Option<Duration>,
    /// The servers have another node ID under its name, and refuse its syncs.
    pub has_id_clash: bool,
    pub full_sync_at: Duration,
    /// Services whose entries are still to be deleted, each with its token and whether that has been tried.
    pub(super) deleted: BTreeMap<String, (Option<String>, bool)>,
    pub stopped_at: Duration,
}

impl Service {
    /// A register that changes nothing does not move an entry's index.
    pub fn modify_index(&self) -> u64 {
        self.port + 1
    }
}

impl EjectionCheck {
    pub(super) fn read(id: &str, check: &Value, now: Duration) -> Self {
        Self {
            id: id.to_owned(),
            port: check["TCP"]
                .as_str()
                .and_then(|address| address.rsplit(':').next()?.parse().ok())
                .filter(|port| *port != 0),
            is_for_a_partner: check["Notes"]
                .as_str()
                .is_some_and(|notes| notes.starts_with("partner-gone")),
            is_passing: false,
            due_at: now + Duration::from_secs(1),
        }
    }
}

impl Local {
    pub fn new(service: Service, check: Option<Check>) -> Self {
        Self {
            service,
            check,
            is_in_maintenance: false,
            failing_check: None,
            ejection: None,
            is_synced: false,
            unloaded: Range::default(),
        }
    }

    /// Its own check, or one of the shim's.
    pub fn has_check(&self, id: &str) -> bool {
        self.check.is_some() && id.strip_prefix("service:") == Some(&self.service.id)
            || self.failing_check.as_ref().is_some_and(|it| it.id == id)
            || self.ejection.as_ref().is_some_and(|it| it.id == id)
    }

    /// Whether a consumer of `?passing` would get it.
    pub fn is_passing(&self) -> bool {
        self.check.iter().all(|it| it.is_passing)
            && self.ejection.iter().all(|it| it.is_passing)
            && self.failing_check.is_none()
            && !self.is_in_maintenance
    }

    pub fn remove_check(&mut self, id: &str) {
        self.ejection.take_if(|it| it.id == id);
        if self.failing_check.take_if(|it| it.id == id).is_none() && self.has_check(id) {
            self.check = None;
        }
    }

    pub fn is_loaded(&self, now: Duration) -> bool {
        !self.unloaded.contains(&now)
    }
}

impl Agent {
    pub(super) fn new(name: &str, host: u8) -> Self {
        Self {
            name: name.into(),
            address: Ipv4Addr::new(127, 0, 0, host),
            generation: 0,
            starts: 0,
            liveness: Liveness::Running,
            services: BTreeMap::new(),
            in_files: Vec::new(),
            listening: BTreeSet::new(),
            hung: BTreeSet::new(),
            metadata_unloaded_at: Duration::ZERO,
            reload_ends_at: Duration::ZERO,
            syncs_while_reloading: false,
            failed_at: None,
            has_id_clash: false,
            full_sync_at: Duration::ZERO,
            deleted: BTreeMap::new(),
            stopped_at: Duration::ZERO,
        }
    }

    pub fn is_answering(&self, port: u64) -> bool {
        self.listening.contains(&port) && !self.hung.contains(&port)
    }

    pub fn node_address(&self) -> Ipv4Addr {
        Ipv4Addr::new(10, 0, 0, self.address.octets()[3])
    }

    pub fn node_id(&self) -> String {
        format!("{}-{}", self.address, self.generation)
    }

    pub fn member_status(&self, now: Duration) -> u8 {
        match self.liveness {
            Liveness::Left => LEFT,
            Liveness::Paused | Liveness::Crashed if now >= self.stopped_at + GOSSIP_NOTICES_IN => {
                FAILED
            }
            _ => ALIVE,
        }
    }

    pub fn stop(&mut self, how: Liveness, now: Duration) {
        (self.liveness, self.stopped_at) = (how, now);
    }

    /// One that restarts syncs at once. One that was only paused does not know that it has anything to restore.
    pub fn resume(&mut self, now: Duration) {
        if std::mem::replace(&mut self.liveness, Liveness::Running) == Liveness::Paused {
            return;
        }
        (self.full_sync_at, self.reload_ends_at) = (now + Duration::from_secs(1), now);
        self.deleted.clear();
        self.load_files(now);
        self.starts += 1;
        self.failed_at = None;
        for local in self.services.values_mut() {
            local.unloaded = Range::default();
            let Some(check) = &mut local.check else {
                continue;
            };
            (check.due_at, check.changed_at) = (now + check.period, now);
            // A TTL comes back with its saved status.
            if check.kind == CheckKind::Tcp || !check.is_passing {
                (check.is_passing, check.output) = (false, "");
            }
        }
    }

    /// Unloads its services in any order, loads them in the order of their files, and last of all loads the checks.
    pub fn reload(&mut self, now: Duration, lasts: Duration, random: &mut fastrand::Rng) {
        self.load_files(now);
        let count = self.services.len() as f64;
        for (place, local) in self.services.values_mut().enumerate() {
            let loaded = 0.4 + 0.5 * (place + 1) as f64 / count;
            let unloaded = now + lasts.mul_f64(0.4 * random.f64());
            local.unloaded =
                (if local.is_loaded(now) { unloaded } else { now })..now + lasts.mul_f64(loaded);
        }
        self.metadata_unloaded_at = if self.failed_at.take().is_some() {
            now
        } else {
            now + lasts.mul_f64(0.4).min(Duration::from_millis(100))
        };
        self.reload_ends_at = now + lasts;
    }

    pub(super) fn load_files(&mut self, now: Duration) {
        for mut local in self.in_files.clone() {
            self.deleted.remove(&local.service.id);
            local
                .check
                .iter_mut()
                .for_each(|check| check.changed_at = now);
            self.services
                .entry(local.service.id.clone())
                .or_insert(local);
        }
    }

    /// It has unloaded everything, and loads nothing.
    pub fn fail_to_reload(&mut self, now: Duration) {
        self.failed_at = Some(now);
        self.services
            .values_mut()
            .for_each(|local| local.unloaded = now..Duration::MAX);
    }

    pub fn has_metadata(&self, now: Duration) -> bool {
        self.failed_at.is_none() && !(self.metadata_unloaded_at..self.reload_ends_at).contains(&now)
    }

    pub fn is_reloading(&self, now: Duration) -> bool {
        now < self.reload_ends_at
    }

    /// A reload brings the checks back last.
    pub fn shows_checks_of(&self, local: &Local, now: Duration) -> bool {
        !self.is_reloading(now) && local.is_loaded(now) || now < local.unloaded.start
    }

    /// Returns what went, which includes a nested sidecar.
    pub(super) fn remove(&mut self, id: &str) -> Vec<Service> {
        let Some(local) = self.services.remove(id) else {
            return Vec::new();
        };
        self.deleted
            .insert(id.into(), (local.service.token.clone(), false));
        let sidecar = format!("{id}-sidecar-proxy");
        let is_nested = self
            .services
            .get(&sidecar)
            .is_some_and(|it| it.service.is_nested);
        [
            vec![local.service],
            if is_nested {
                self.remove(&sidecar)
            } else {
                Vec::new()
            },
        ]
        .concat()
    }

    pub(super) fn forget_everything(&mut self) {
        self.deleted.clear();
        self.generation += 1;
    }

    /// Returns the IDs that the reaper takes.
    pub(super) fn run_checks(&mut self, now: Duration) -> Vec<String> {
        let mut reaped = Vec::new();
        if self.liveness != Liveness::Running || self.is_reloading(now) {
            return reaped;
        }
        for local in self.services.values_mut().filter(|it| it.is_loaded(now)) {
            if let Some(check) = local.ejection.as_mut().filter(|it| it.due_at <= now) {
                check.due_at = now + Duration::from_secs(1);
                let is_open = check.port.map_or(check.is_passing, |port| {
                    self.listening.contains(&port) && !self.hung.contains(&port)
                });
                local.is_synced &= std::mem::replace(&mut check.is_passing, is_open) == is_open;
            }
            if local
                .failing_check
                .as_ref()
                .is_some_and(|it| now >= it.added_at + FAILING_CHECK_REAPS_IN)
            {
                reaped.push(local.service.id.clone());
            }
            let Some(check) = &mut local.check else {
                continue;
            };
            let is_up = self.listening.contains(&local.service.port)
                && !self.hung.contains(&local.service.port);
            if check.due_at <= now || check.kind == CheckKind::Ttl && is_up {
                check.due_at = now + check.period;
                check.output = match (is_up, check.kind) {
                    (true, _) => "ok",
                    (false, CheckKind::Tcp) => "connection refused",
                    (false, CheckKind::Ttl) => "TTL expired",
                };
                if std::mem::replace(&mut check.is_passing, is_up) != is_up {
                    (check.changed_at, local.is_synced) = (now, false);
                }
            }
            if !check.is_passing
                && check
                    .reap_after
                    .is_some_and(|it| now >= check.changed_at + it)
            {
                reaped.push(local.service.id.clone());
            }
        }
        reaped
    }
}
