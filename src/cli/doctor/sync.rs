//! The two states in which an agent answers as usual, and yet its services do not reach the catalog.

use super::{Diagnoses, Grade};
use crate::consul::{Client, Identity};
use crate::model::Id;
use crate::rules::life::absence::UNLOADED;
use crate::rules::reaping::out_of_sync::{NODE_ID_CLASH, has_another_node_id};

pub(super) async fn check_sync(agent: &Client, identity: &Identity, found: &mut Diagnoses) {
    if agent.is_loaded().await.is_ok_and(|is_loaded| !is_loaded) {
        found.flag(
            Grade::Fail,
            "reload",
            format!("{UNLOADED}, so some of its services are missing"),
            "run consul reload, mend what that reports, and run it again",
        );
    }
    // Only the node is wanted, and no service has this ID.
    let listing = agent
        .catalog_node(&identity.node, Some(&Id::serf_health()))
        .await;
    let Some(listed) = listing.ok().and_then(|mut listing| listing.items.pop()) else {
        return;
    };
    if !has_another_node_id(&listed, &identity.node_id) {
        return found.ok("node-id", "the catalog has the agent's own");
    }
    let fix = format!(
        "if another host has the name {}, rename one. If this agent was wiped, give it back its ID with -node-id {}, \
        or stop it until it is listed as failed, and start it again",
        identity.node, listed.id
    );
    found.flag(Grade::Fail, "node-id", NODE_ID_CLASH, &fix);
}
