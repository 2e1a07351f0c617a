//! What a queued removal obliges the shim to do.

use std::time::Duration;

use crate::clock::Moment;
use crate::model::{Instance, Key};
use crate::rules::policy::Policy;
use crate::store::{Proof, QueuedRemoval, Record, Stage, Tables};

/// After this, the rest of a repair is as old as any other queued removal.
const BEGUN_BINDS_FOR: Duration = Duration::from_secs(10 * 60);

/// What this process has seen of the agent since the removal was queued.
#[derive(Clone, Copy, Debug)]
pub struct Witnessed {
    /// It was running when the agent came back, so it has missed no register.
    pub agents_return: bool,
    pub reload: bool,
}

/// Whether the instance goes even if it is alive.
pub fn is_binding(
    removal: &QueuedRemoval,
    instance: &Instance,
    witnessed: Witnessed,
    policy: &Policy,
    now: Moment,
) -> bool {
    let is_spared_destination =
        policy.spare_healthy && removal.follows.is_some() && instance.destination.is_none();
    // Had the repair not been cut short, it would have asked no check.
    let is_recent = removal.recorded_at.age(now) < BEGUN_BINDS_FOR;
    let is_rest_of_a_repair = removal.was_begun && is_recent;
    // The shim would have removed it at the node that it chose, had that agent not been reloading.
    let was_hidden = removal.met_reload && is_recent && !policy.spare_healthy;
    // The caller will not ask again, and the instance may look alive only because another process has taken the port.
    let was_promised =
        removal.acknowledged && witnessed.agents_return && (!removal.node_was_chosen || was_hidden);
    // What the agent lacked and has again is a new instance, unless a reload explains that.
    let may_be_new =
        removal.stage == Stage::Unconfirmed && !removal.met_reload && !witnessed.reload;
    (is_rest_of_a_repair || was_promised && !may_be_new)
        && !is_spared_destination
        && !removal.may_be_cancelled
}

/// Whether what the agent has under the ID is not what the removal was queued for.
pub fn is_another_instance(record: &Record, found: &Instance) -> bool {
    let removal = record.removal.as_deref();
    // Once the agent has let an instance go, one with that ID is a new one.
    let has_left = removal.is_some_and(QueuedRemoval::has_left);
    // The catalog may have been behind the agent. A register since then would have cancelled the removal.
    let was_registered = record.ledger.is_some() && record.is_of(found);
    let differs =
        |meant: &Instance| !(meant.describes(found) || was_registered && meant.name == found.name);
    let was_unsynced = removal
        .and_then(|removal| removal.registered_as.as_ref())
        .is_some_and(|registered| registered.describes(found));
    has_left || record.to_be_removed().is_some_and(differs) && !was_unsynced
}

/// A record holds one removal. The rest of an earlier call gives way to a later call's instance, which has yet to go.
pub fn is_superseded(record: &Record, instance: Option<&Instance>, new: &QueuedRemoval) -> bool {
    let is_later = |queued: &QueuedRemoval| queued.recorded_at > new.recorded_at;
    let pending = record.removal.as_deref().filter(|it| !it.has_left());
    new.has_left() && pending.is_some_and(is_later) && !is_queued_for(record, instance)
}

/// An instance that the shim never saw could be any.
fn is_queued_for(record: &Record, instance: Option<&Instance>) -> bool {
    instance
        .zip(record.to_be_removed())
        .is_none_or(|(meant, queued)| queued.describes(meant) || meant.describes(queued))
}

/// A removal that is queued already is never weakened, and a client that retries does not restart its 72 hours.
pub fn merge(
    tables: &Tables,
    key: &Key,
    instance: Option<&Instance>,
    new: QueuedRemoval,
) -> QueuedRemoval {
    let record = tables.record(key);
    let is_same = is_queued_for(record, instance);
    let agent_has_accepted = matches!(new.stage, Stage::LeftAgent | Stage::FailingCheck);
    let has_proof = |removal: &QueuedRemoval| removal.proof != Proof::CallersToken;
    let still_counts = |earlier: &QueuedRemoval| match earlier.has_left() {
        // Consul accepts only the first call, so its repeat may lack the proof that outlasts a restart.
        true => new.has_left() && has_proof(earlier) && !has_proof(&new),
        false => !agent_has_accepted,
    };
    let earlier = record.removal.as_deref();
    let Some(earlier) = earlier.filter(|earlier| is_same && still_counts(earlier)) else {
        // What a caller has named does not become a link, which its leader's return would spare.
        let was_named = earlier
            .is_some_and(|earlier| is_same && earlier.follows.is_none() && !earlier.has_left());
        return QueuedRemoval {
            follows: new.follows.filter(|_| !was_named),
            ..new
        };
    };
    // Links that were registered between the two calls go with the second.
    let root = key.neighbour(instance.map_or(&key.id, Instance::family_id));
    let mut family = tables
        .proxies_of(&root)
        .map(|(_, proxy)| proxy)
        .chain([tables.record(&root)]);
    let starts_anew = new.stage == Stage::Unconfirmed
        || family.any(|member| member.is_registered_since(earlier.recorded_at));
    let strength = |removal: &QueuedRemoval| {
        (
            !removal.has_left(),
            has_proof(removal),
            removal.follows.is_none(),
            removal.stage != Stage::Unconfirmed,
        )
    };
    QueuedRemoval {
        recorded_at: if starts_anew {
            new.recorded_at
        } else {
            earlier.recorded_at
        },
        acknowledged: earlier.acknowledged
            || new.acknowledged && (has_proof(&new) || !has_proof(earlier)),
        node_was_chosen: earlier.node_was_chosen && new.node_was_chosen,
        takes_links: earlier.takes_links || new.takes_links,
        met_reload: earlier.met_reload || new.met_reload,
        registered_as: new.registered_as.clone().or(earlier.registered_as.clone()),
        // The later call is about the machine that has the name now.
        node_id: new.node_id.clone(),
        ..if strength(&new) >= strength(earlier) {
            new
        } else {
            earlier.clone()
        }
    }
}

/// Whether the record has not been queued anew. The watcher may have noted another instance in it.
pub fn is_same_request(now: &QueuedRemoval, then: &QueuedRemoval) -> bool {
    *now == QueuedRemoval {
        other_instance: now.other_instance.clone(),
        ..then.clone()
    }
}

/// What a deregister for a dead member finds in the shim's record, when the catalog has no entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Promise {
    /// The instance has left its agent, or a caller has been promised that it will.
    pub is_made: bool,
    /// Its links are promised too.
    pub is_whole: bool,
}

pub fn promise(tables: &Tables, key: &Key, has_left_agent: bool) -> Promise {
    let removal = tables.removal(key);
    // A link stays if its leader stays, so it is as good as promised only while that is queued too.
    let is_led = |removal: &QueuedRemoval| {
        let leader = removal.follows.as_ref();
        leader.is_none_or(|id| tables.removal(&key.neighbour(id)).is_some())
    };

    Promise {
        is_made: has_left_agent
            || removal.is_some_and(|removal| removal.is_promised() && is_led(removal)),
        is_whole: removal
            .is_some_and(|removal| removal.stage == Stage::Unsent && removal.takes_links),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::cases::facts::*;
    use crate::engine::cases::scene::{Scene, instance, key, removal};

    #[test]
    fn what_goes_although_it_is_alive() {
        for (details, saw_return, facts, expected) in [
            (&[Got200][..], true, &[][..], true),
            (&[Got200], false, &[], false),
            (&[Got200, NodeWasChosen], true, &[], false),
            (&[Got200, After("p")], true, &[SpareHealthy], false),
            (&[Got200, Begun], false, &[], true),
            (&[Got200, Begun, LongAgo], false, &[], false),
            (&[Got200, Begun, MayBeCancelled], true, &[], false),
            (&[Got200, Unconfirmed], true, &[], false),
            (&[Got200, Unconfirmed], true, &[Reloading], true),
            (&[Got200, Unconfirmed, MetReload], true, &[], true),
            (&[], true, &[], false),
            (&[], false, &[], false),
        ] {
            let removal = removal(details, Scene::caller(), Scene::now());
            let witnessed = Witnessed {
                agents_return: saw_return,
                reload: facts.contains(&Reloading),
            };
            let verdict = is_binding(
                &removal,
                &instance("web"),
                witnessed,
                &Scene::new(facts).policy,
                Scene::now(),
            );
            assert_eq!(verdict, expected, "{details:?} {saw_return}");
        }
    }

    #[test]
    fn a_queued_removal_is_never_weakened() {
        for (earlier, new, expected) in [
            (&[Got200][..], &[JustNow][..], &[Got200][..]),
            (&[], &[Got200, Unconfirmed, JustNow], &[Got200, JustNow]),
            (&[After("p")], &[JustNow], &[]),
            (&[NodeWasChosen], &[JustNow], &[]),
            (&[BeforeAWipe], &[Unconfirmed], &[]),
            (&[Got200], &[LeftCatalog, WithLinks], &[Got200]),
            (&[Got200], &[LeftAgent, JustNow], &[LeftAgent, JustNow]),
            (&[LeftAgent], &[JustNow], &[JustNow]),
            (&[LeftAgent], &[LeftAgent, NoProof, JustNow], &[LeftAgent]),
            (&[LeftCatalog], &[LeftCatalog, NoProof], &[LeftCatalog]),
            (&[LeftAgent, NoProof], &[LeftAgent], &[LeftAgent]),
        ] {
            let scene = Scene::new(&[Queued(Here, "web", earlier)]);
            let [new, expected] =
                [new, expected].map(|details| removal(details, Scene::caller(), Scene::now()));
            assert_eq!(
                merge(
                    &scene.tables,
                    &key(Here, "web"),
                    Some(&instance("web")),
                    new
                ),
                expected,
                "{earlier:?}"
            );
        }
    }
}
