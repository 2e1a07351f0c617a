//! Every step of every repair, with every fault between the shim and its agent.

use std::sync::Arc;
use std::sync::atomic::{AtomicIsize, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use crate::support::*;

/// Marks a caller's own request, to tell it from the shim's.
const CALLER: &str = "X-Test-Caller";
/// How long the shim lets a repair hold up the reply.
const REPLY_BUDGET: Duration = secs(2);

#[derive(Clone, Copy, Debug)]
enum Fault {
    ResetBefore,
    ResetAfter,
    Stall,
    Truncate,
    Status429,
    Status500,
}

impl Fault {
    const ALL: [Self; 6] = [
        Self::ResetBefore,
        Self::ResetAfter,
        Self::Stall,
        Self::Truncate,
        Self::Status429,
        Self::Status500,
    ];

    fn strike(self, exchange: &Exchange) -> Reaction {
        let response = matches!(self, Self::ResetAfter | Self::Truncate)
            .then(|| exchange.forward().unwrap().to_bytes());
        match self {
            Self::ResetBefore | Self::ResetAfter => Reaction::Reset,
            Self::Stall => Reaction::Stall,
            Self::Truncate => {
                Reaction::Close(response.map(|it| it[..it.len() - 1].to_vec()).unwrap())
            }
            Self::Status429 => {
                Reaction::Answer(Message::response(429, "too many concurrent connections"))
            }
            Self::Status500 => Reaction::Answer(Message::response(500, "No cluster leader")),
        }
    }
}

/// One try of a repair. Every ID and name that is to go contains `id`.
struct Case<'a> {
    consul: &'a Consul,
    double: &'a Double,
    shim: &'a Shim,
    id: &'a str,
}

impl Case<'_> {
    fn caller(&self) -> Api {
        self.shim.token(ROOT)
    }

    /// A client whose token is deleted once it has done `first`.
    fn bereaved(&self, first: impl Fn(&Api)) -> Api {
        let token = self
            .consul
            .issue(json!({ "Policies": [{ "Name": "global-management" }] }));
        first(&self.shim.token(&token));
        self.consul.revoke(&token);
        self.shim.token(token)
    }

    fn is_gone(&self) -> bool {
        let lists = [
            "agent/services",
            "agent/checks",
            "catalog/services",
            "health/state/any",
        ];
        lists.iter().all(|list| {
            !self
                .consul
                .get(&format!("/v1/{list}"))
                .ok()
                .text()
                .contains(self.id)
        })
    }
}

fn is_polling(request: &Message) -> bool {
    let target = request.target();
    target == "/v1/agent/services"
        || target.ends_with("/server?consistent=")
        || target.contains("/acl/authorize")
}

fn only_services_with(text: &str, exchange: &Exchange) -> Reaction {
    let Some(response) = exchange.forward() else {
        return Reaction::Reset;
    };
    let mut services = response.json();
    services
        .as_object_mut()
        .unwrap()
        .retain(|id, _| id.contains(text));
    Reaction::Answer(response.with_body(services.to_string()))
}

/// A client that is told neither "done" nor "queued" tries again. Returns every answer.
fn ask_until_promised(case: &Case, request: &Message) -> Vec<Message> {
    let (mut answers, mut failures) = (Vec::new(), 0);
    let mut was_under_way = false;
    eventually(&format!("{} gets a promise", request.first_line), || {
        assert!(failures < 3, "{}: {answers:?}", request.first_line);
        let (asked_at, answer) = (Instant::now(), case.shim.send(request));
        let is_promise = answer.status() == 200 || answer.summary().contains("queued");
        // On a busy machine a repair can still be under way at the deadline, and has not failed.
        let is_under_way =
            answer.summary().contains("partial") && asked_at.elapsed() >= REPLY_BUDGET;
        failures += usize::from(!is_under_way);
        was_under_way |= is_under_way;
        answers.push(answer);
        // Once such a repair has removed a check, Consul's refusal is all that its dead token can get.
        is_promise || was_under_way && case.is_gone()
    });
    answers
}

/// `arrange` returns the caller's request, or `None` if the repair begins by itself.
fn survives_every_fault(
    consul: &Consul,
    flags: &str,
    arrange: impl Fn(&Case) -> Option<Message> + Sync,
) {
    consul.register(pair("bystander"));
    consul.register_in_catalog("k8s-sync", pair("bystander"));
    let try_every_step = |fault: Fault| {
        let double = Double::to(&consul.net, consul.address);
        let own_ids = format!("{fault:?}at").to_lowercase();
        // The shims share one agent, and one's watcher must not do another's work.
        let pass = move |it: &Exchange| match it.request.target() {
            "/v1/agent/services" => only_services_with(&own_ids, it),
            _ => it.pass(),
        };
        double.script(pass.clone());
        let shim = consul
            .shim_for(double.address, &format!("--write-timeout 3s {flags}"))
            .identified();
        for step in 0.. {
            let id = format!("{fault:?}at{step}x").to_lowercase();
            let case = Case {
                consul,
                double: &double,
                shim: &shim,
                id: &id,
            };
            let request = arrange(&case);
            let countdown = Arc::new(AtomicIsize::new(step));
            let (armed, otherwise) = (countdown.clone(), pass.clone());
            double.forget();
            double.script(move |it| {
                match !is_polling(&it.request) && armed.fetch_sub(1, Relaxed) == 0 {
                    true => fault.strike(it),
                    false => otherwise(it),
                }
            });

            let mut answers = Vec::new();
            if let Some(request) = request.map(|it| it.with(CALLER, "1")) {
                answers = ask_until_promised(&case, &request);
                let sent = double
                    .seen("")
                    .iter()
                    .filter(|it| it.header(CALLER).is_some())
                    .count();
                assert!(
                    sent <= answers.len(),
                    "{id}: the caller's request was sent twice"
                );
            }
            eventually(&format!("{id} is gone after {answers:?}"), || {
                case.is_gone()
            });
            // The other shims' removals look like a reload, so a watch can last until they have all finished.
            eventually_within(secs(240), "nothing is queued", || {
                shim.metric("pending_removals") == 0.0
            });
            double.script(pass.clone());
            if countdown.load(Relaxed) >= 0 {
                return assert!(step > 1, "the faults never struck");
            }
        }
    };
    thread::scope(|scope| {
        Fault::ALL
            .map(|fault| scope.spawn(move || try_every_step(fault)))
            .map(|it| it.join().unwrap())
    });
    consul.has(["bystander", "bystander-proxy"]);
    assert_eq!(consul.rows("k8s-sync"), ["bystander", "bystander-proxy"]);
}

/// So that the watcher does not hide a repair's failure.
const NO_WATCHER: &str = "--orphan-grace 1h";

#[test]
fn fan_out_from_a_destination() {
    survives_every_fault(&Consul::start(), NO_WATCHER, |case| {
        case.caller().register([
            with_sidecar(case.id, case.id),
            proxy(&format!("{}2", case.id), case.id, case.id),
        ]);
        Some(case.caller().deregistration(case.id))
    });
}

#[test]
fn fan_out_from_a_proxy() {
    survives_every_fault(&Consul::with_acls(), NO_WATCHER, |case| {
        case.caller().register(pair(case.id));
        Some(case.caller().deregistration(&format!("{}-proxy", case.id)))
    });
}

#[test]
fn catalog_fallback_with_acls_on() {
    catalog_fallback(&Consul::with_acls());
}

#[test]
fn catalog_fallback_with_acls_off() {
    catalog_fallback(&Consul::start());
}

fn catalog_fallback(consul: &Consul) {
    survives_every_fault(consul, NO_WATCHER, |case| {
        case.consul.register_in_catalog("k8s-sync", pair(case.id));
        Some(case.caller().deregistration(case.id))
    });
}

#[test]
fn a_catalog_deregister() {
    survives_every_fault(&Consul::start(), NO_WATCHER, |case| {
        case.caller().register_in_catalog("k8s-sync", pair(case.id));
        let body = json!({ "Node": "k8s-sync", "ServiceID": case.id });
        Some(
            case.caller()
                .request("PUT", "/v1/catalog/deregister")
                .with_body(body.to_string()),
        )
    });
}

#[test]
fn the_rescue() {
    survives_every_fault(&Consul::with_acls(), NO_WATCHER, |case| {
        Some(
            case.bereaved(|it| it.register(pair(case.id)))
                .deregistration(case.id),
        )
    });
}

#[test]
fn a_row_that_the_agent_leaves() {
    survives_every_fault(&Consul::with_acls(), NO_WATCHER, |case| {
        case.bereaved(|it| it.register([service(case.id, case.id)]));
        Some(case.caller().deregistration(case.id))
    });
}

#[test]
fn a_checks_rescue() {
    survives_every_fault(&Consul::with_acls(), NO_WATCHER, |case| {
        let check = json!({ "Name": case.id, "ServiceID": "bystander", "TTL": "1h" });
        let caller = case.bereaved(|it| drop(it.put("/v1/agent/check/register", &check).ok()));
        Some(caller.request("PUT", &format!("/v1/agent/check/deregister/{}", case.id)))
    });
}

#[test]
fn a_dead_members_removal() {
    let consul = Consul::start();
    let mut worker = consul.join("worker", 2);
    consul.crash(&mut worker);
    survives_every_fault(&consul, NO_WATCHER, |case| {
        case.consul.register_in_catalog("worker", pair(case.id));
        Some(case.caller().deregistration(case.id))
    });
}

#[test]
fn a_routed_removal() {
    let consul = Consul::with_acls();
    let worker = consul.join("worker", 2);
    survives_every_fault(&consul, "--route-to-owner", |case| {
        worker.register(pair(case.id));
        Some(case.caller().deregistration(case.id))
    });
    worker.has([]);
}

#[test]
fn a_queued_removal() {
    survives_every_fault(&Consul::with_acls(), NO_WATCHER, |case| {
        let caller = case.bereaved(|it| it.register([service(case.id, case.id)]));
        case.double.script(|_| Reaction::Reset);
        caller.deregister(case.id).is(502).did("queued");
        None
    });
}

#[test]
fn an_orphans_removal() {
    survives_every_fault(&Consul::start(), "--orphan-grace 1ms", |case| {
        // On a busy machine the agent can take longer than these shims' short write timeout.
        let register = || {
            case.caller()
                .put("/v1/agent/service/register", with_sidecar(case.id, case.id))
        };
        eventually("it is registered", || register().status() == 200);
        case.consul
            .deregister(&format!("{}-sidecar-proxy", case.id))
            .ok();
        None
    });
}

#[test]
fn a_register_is_never_sent_twice() {
    let consul = Consul::start();
    let double = Double::to(&consul.net, consul.address);
    let shim = consul.shim_for(double.address, "--write-timeout 1s");
    for fault in Fault::ALL {
        double.script(move |it| {
            if it.is("PUT", "/") {
                fault.strike(it)
            } else {
                it.pass()
            }
        });
        shim.get("/v1/status/leader").ok();
        double.forget();
        assert_ne!(
            shim.put("/v1/agent/service/register", service("web", "web"))
                .status(),
            200
        );
        assert_eq!(double.seen("PUT ").len(), 1, "{fault:?}");
    }
}
