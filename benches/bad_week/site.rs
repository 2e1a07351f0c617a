//! One side of the comparison: a server, a worker with its apps, and a shim or none.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle, sleep};
use std::time::Duration;

use super::consumer::{self, SERVICE};
use crate::support::*;

#[derive(Clone, Copy, Debug, PartialEq, strum::Display)]
pub enum Check {
    #[strum(serialize = "None")]
    Without,
    #[strum(serialize = "TCP, 10 s")]
    Tcp,
    /// With a heartbeat each second, and `DeregisterCriticalServiceAfter` at its minimum.
    #[strum(serialize = "TTL, 5 s")]
    Ttl,
}

pub struct Site {
    /// The ID of each is [`id`] of its index.
    pub apps: Vec<App>,
    pub shim: Option<Shim>,
    pub worker: Agent,
    pub consul: Consul,
    pub token: Token,
    /// The shim if there is one, or else the worker, with the apps' token.
    pub caller: Api,
    /// The IDs whose apps send heartbeats.
    pub beating: Arc<Mutex<BTreeSet<String>>>,
    check: Check,
}

pub fn id(app: usize) -> String {
    format!("{SERVICE}-{app}")
}

impl Site {
    pub fn new(has_shim: bool, check: Check) -> Self {
        let consul = Consul::with_acls();
        let (worker, token) = (consul.join("worker", 2), consul.token_for(""));
        let shim = has_shim.then(|| consul.shim_for(worker.address, ""));
        let caller =
            Api::at(shim.as_ref().map_or(worker.address, |shim| shim.address)).token(&token);
        let beating = Arc::<Mutex<BTreeSet<String>>>::default();
        let (api, ids) = (caller.clone(), Arc::downgrade(&beating));
        thread::spawn(move || {
            while let Some(ids) = ids.upgrade().map(|ids| ids.lock().unwrap().clone()) {
                for id in ids {
                    let heartbeat =
                        api.request("PUT", &format!("/v1/agent/check/pass/service:{id}"));
                    let _the_app_goes_on = api.try_send(&heartbeat.with_body(""));
                }
                sleep(secs(1));
            }
        });
        Self {
            apps: Vec::new(),
            shim,
            worker,
            consul,
            token,
            caller,
            beating,
            check,
        }
    }

    /// Starts an app, registers it there, and waits until it takes traffic.
    pub fn deploy(&mut self, at: &Api) {
        let (app, id) = (
            App::named(SERVICE, self.consul.net.unused_address()),
            id(self.apps.len()),
        );
        let check = match self.check {
            Check::Without => json!({}),
            Check::Tcp => json!({ "Check": { "TCP": app.address, "Interval": "10s" } }),
            Check::Ttl => {
                json!({ "Check": { "TTL": "5s", "DeregisterCriticalServiceAfter": "1m" } })
            }
        };
        at.register([app.service(&id, SERVICE).and(check)]);
        self.beating
            .lock()
            .unwrap()
            .extend((self.check == Check::Ttl).then(|| id.clone()));
        self.apps.push(app);
        eventually("it passes", || {
            self.consul
                .passing(SERVICE)
                .iter()
                .any(|it| it.ends_with(&id))
        });
    }

    /// As an app that exits whatever the answer is.
    pub fn stop(&mut self, app: usize) {
        let _it_exits_anyway = self.caller.try_send(&self.caller.deregistration(&id(app)));
        sleep(secs(1));
        self.apps[app].kill();
    }

    pub fn start_traffic(&self, lasts: Duration) -> JoinHandle<usize> {
        consumer::start(self.consul.token(ROOT), lasts)
    }
}
