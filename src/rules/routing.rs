//! Takes a removal to the agent of another live node, once that has shown itself to be the right one.

use super::facts::Query;
use super::intent::{Agent, NodeRoute};
use super::situation::Situation;
use super::step::Flow;
use crate::consul::{Error, Identity, ServiceEntry};
use crate::model::Instance;

/// What the agent at a node's address has under the intent's ID.
pub enum AtOwner<'a> {
    Has(&'a Instance),
    Lacks,
    /// It has another instance than the catalog's.
    Changed,
    WrongAgent,
    Failed(&'a Error),
}

/// How far a removal on another node may go.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    Catalog,
    /// If a live agent cannot be reached, nothing is queued: a later register there would go unseen, and cancel nothing.
    Agent,
    /// The caller gets that agent's error, and the removal is queued as for its own agent.
    AgentOrQueue,
}

/// A call with no token would take the other agent's default token, which its caller may have no way to use.
pub fn has_own_authority(s: &Situation) -> bool {
    s.standing.acls_are_off || s.intent.caller.token.is_some()
}

/// `entry` is what the catalog has for the node.
pub fn ask_owner<'a>(
    s: &Situation<'a>,
    site: &NodeRoute,
    agent: Agent,
    entry: Option<&Instance>,
) -> Flow<AtOwner<'a>> {
    // This goes first, as any reply shows whether the agent has restarted since it last said who it is.
    let found =
        s.try_read::<Option<ServiceEntry>>(Query::Service(agent, s.intent.key.id.clone()))?;
    // Several agents can share an address. A token that may not ask settles for the instance matching.
    let is_owner = match s.try_read::<Identity>(Query::Identity(agent))? {
        Err(error) if error.is_withheld() => Ok(None),
        identity => identity.map(|it| Some(site.node.as_ref() == Some(&it.value.node))),
    };
    Ok(
        match is_owner.and_then(|is_owner| Ok((is_owner, found?.value))) {
            Ok((Some(true) | None, Some(row))) if Some(&row.instance) == entry => {
                AtOwner::Has(&row.instance)
            }
            Ok((Some(true), Some(row))) if entry.is_none() => AtOwner::Has(&row.instance),
            Ok((Some(true), Some(_))) => AtOwner::Changed,
            Ok((Some(true), None)) => AtOwner::Lacks,
            Ok(_) => AtOwner::WrongAgent,
            Err(error) => AtOwner::Failed(error),
        },
    )
}
