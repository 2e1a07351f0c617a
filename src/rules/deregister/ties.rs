//! An ID that the agent does not have may still be about this node. Only one with no such tie is sought elsewhere.

use super::own_call::{Look, OwnCall};
use crate::model::Instance;
use crate::rules::policy::AgentStatus;
use crate::store::Presence;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Tie {
    /// It was removed through the shim in the last ten minutes, or may have been.
    Repeat,
    /// It was on this node, so the caller means that instance and no other.
    WasHere,
    /// An old agent says 200 whether this had been reaped or was only unloaded. Its links go either way.
    WasHereUntilNow(Instance),
    /// The agent's 200 was for an instance that the shim never saw. This is to be remembered.
    RemovedUnseen(Presence),
    /// An old agent's 200 says nothing, and the look failed. This call goes no further.
    CannotTell {
        /// If so, the shim remembers nothing of the call, and a repeat may search.
        lists_never_had_it: bool,
    },
    None,
}

/// What ties the ID to the node, going by the shim's record and the agent's answer.
pub fn tie(call: &OwnCall, status: &AgentStatus, lists_are_whole: bool) -> Tie {
    let instance = call.earlier.instance.as_ref();
    let presence = call.earlier.presence();
    match (presence, instance) {
        (Some(_), Some(_)) | (Some(Presence::Removed { .. }), None) if call.repeats.is_some() => {
            Tie::Repeat
        }
        (Some(Presence::Present), Some(instance)) if call.was_accepted() => {
            Tie::WasHereUntilNow(instance.clone())
        }
        // A removal that was sent blind shows nothing about the ID, once the time for its repeats is over.
        (Some(Presence::MaybeRemoved), None) if call.repeats.is_none() => {
            by_answer(call, status, lists_are_whole)
        }
        (Some(_), _) => Tie::WasHere,
        (None, _) => by_answer(call, status, lists_are_whole),
    }
}

fn by_answer(call: &OwnCall, status: &AgentStatus, lists_are_whole: bool) -> Tie {
    match &call.look {
        _ if !call.was_accepted() => Tie::None,
        // Until the agent has said what it is, its 200 may be an old version's.
        _ if !status.knows_version => Tie::RemovedUnseen(Presence::MaybeRemoved),
        _ if !status.accepts_unknown_ids => {
            Tie::RemovedUnseen(Presence::Removed { links_done: true })
        }
        Look::Failed(_) => Tie::CannotTell {
            lists_never_had_it: lists_are_whole,
        },
        _ => Tie::None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::consul::{Error, Verdict};
    use crate::engine::cases::facts::*;
    use crate::engine::cases::scene::{Scene, instance, key};
    use crate::rules::records::presence::recent_removal;

    #[test]
    fn what_ties_an_id_to_this_node() {
        let failed = || Look::Failed(Error::Unaddressable);
        for (facts, look, verdict, lists_are_whole, expected) in [
            (&[][..], Look::Absent, Verdict::Unknown, true, Tie::None),
            (
                &[Saw(Here, "web", Removed)],
                Look::Absent,
                Verdict::Unknown,
                true,
                Tie::Repeat,
            ),
            (
                &[Saw(Here, "web", Vanish)],
                Look::Absent,
                Verdict::Unknown,
                true,
                Tie::WasHere,
            ),
            (
                &[Saw(Here, "web", Present), AclsAreOff],
                Look::Absent,
                Verdict::Accepted,
                true,
                Tie::WasHereUntilNow(instance("web")),
            ),
            (
                &[],
                Look::Absent,
                Verdict::Accepted,
                true,
                Tie::RemovedUnseen(Presence::Removed { links_done: true }),
            ),
            (
                &[AclsAreOff],
                Look::Absent,
                Verdict::Accepted,
                true,
                Tie::None,
            ),
            (
                &[AclsAreOff],
                failed(),
                Verdict::Accepted,
                true,
                Tie::CannotTell {
                    lists_never_had_it: true,
                },
            ),
            (
                &[AclsAreOff],
                failed(),
                Verdict::Accepted,
                false,
                Tie::CannotTell {
                    lists_never_had_it: false,
                },
            ),
        ] {
            let scene = Scene::new(facts);
            let earlier = scene.tables.record(&key(Here, "web")).clone();
            let call = OwnCall {
                repeats: recent_removal(&earlier, Scene::now()),
                earlier,
                look,
                outcome: Some(Ok(verdict)),
            };
            assert_eq!(
                tie(&call, &scene.status, lists_are_whole),
                expected,
                "{facts:?}"
            );
        }
    }
}
