//! What a restore changes in the records. It counts as a register by whoever made the last one.

use crate::clock::Moment;
use crate::consul::write::settle_times;
use crate::model::{Key, NodeName};
use crate::store::{
    Change, Definition, Edit, InstanceState, LedgerEntry, Occasion, Presence, Restore,
    RestoreStage, SeenAt, Tables,
};

pub fn changes(
    tables: &Tables,
    key: &Key,
    restore: &Restore,
    own_node: Option<&NodeName>,
    now: Moment,
) -> Vec<Change> {
    let Some(definition) = tables.definitions.get(key) else {
        return Vec::new();
    };
    let at_agent = definition.is_at_agent();
    let entry = LedgerEntry {
        token: definition.registrant,
        at_agent,
        check_settle_times: settle_times(definition.body.as_ref().map_or(&[], |body| &body.checks)),
        registered_at: now,
        first_registered_at: Some(definition.since),
        registered_from: None,
        has_listened: false,
        unconfirmed_since: None,
    };
    // An open port does not show whose it is, so a service that turns out to have taken it must still displace this one.
    let since = match restore.occasion {
        Occasion::Heartbeat | Occasion::Command => now,
        _ => definition.since,
    };
    let state = (at_agent && key.is_on_this_agent())
        .then(|| InstanceState::new(Presence::Present, since, own_node));
    let edits = [
        Edit::Instance(definition.instance.clone(), SeenAt::Agent),
        Edit::Tags(definition.tags.clone()),
        Edit::State(state),
        Edit::Ledger(Some(entry)),
        Edit::Removal(None),
        Edit::Ejection(None),
    ];
    // The servers themselves accept a catalog register.
    let stage = if at_agent {
        RestoreStage::Accepted
    } else {
        RestoreStage::Verified
    };
    let restored = Definition {
        critical_since: None,
        is_withdrawn: false,
        absence: None,
        restore: Some(
            Restore {
                stage,
                ..restore.clone()
            }
            .into(),
        ),
        ..definition.clone()
    };
    edits
        .into_iter()
        .map(|edit| edit.of(key))
        .chain([restored.of(key)])
        .collect()
}
