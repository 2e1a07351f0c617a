//! Removes catalog entries and nodes with check-and-set.

use super::item::{ItemResult, REGISTERED_AGAIN};
use crate::consul::{Client, Conflict, Error, MAX_TXN_OPERATIONS, Removal, ServiceEntry};
use crate::model::{NodeName, SERF_HEALTH};

type Removals<'a> = Vec<(&'a NodeName, &'a ServiceEntry, &'a mut ItemResult)>;

pub(super) async fn remove_entries(catalog: &Client, mut entries: Removals<'_>) {
    while !entries.is_empty() {
        remove_unchanged(
            catalog,
            entries.split_off(entries.len().saturating_sub(MAX_TXN_OPERATIONS)),
        )
        .await;
    }
}

/// A transaction is all or nothing, so whatever stands in its way is taken out and the rest sent again.
async fn remove_unchanged(catalog: &Client, mut entries: Removals<'_>) {
    while !entries.is_empty() {
        let removals: Vec<Removal> = entries
            .iter()
            .map(|(node, entry, _)| Removal::Service(node, &entry.instance, entry.modify_index))
            .collect();
        let conflicts = match catalog.remove_unchanged(&removals).await {
            Ok(conflicts) if !conflicts.is_empty() => conflicts,
            outcome => {
                let result = outcome.map_or_else(ItemResult::from, |_| ItemResult::Removed);
                for (.., of_entry) in entries {
                    *of_entry = result.clone();
                }
                return;
            }
        };
        let mut positions = 0..;
        entries.retain_mut(|(.., result)| {
            let position = positions.next();
            let conflict = conflicts.iter().find(|it| Some(it.position) == position);
            conflict.inspect(|it| **result = result_of(it)).is_none()
        });
    }
}

/// A node's index does not move when it gains an instance, so it is read first.
pub(super) async fn remove_node(
    catalog: &Client,
    name: &NodeName,
    has_namespaces: bool,
) -> Result<ItemResult, Error> {
    let serf = catalog.catalog_checks(name, Some(SERF_HEALTH)).await?;
    let listing = match has_namespaces {
        true => catalog.node_in_every_namespace(name).await?,
        false => catalog.catalog_node(name, None).await?,
    };
    let Some(node) = listing.items.first() else {
        return Ok(ItemResult::Removed);
    };
    if !serf.is_empty() || !node.services.is_empty() || listing.partial {
        return Ok(ItemResult::Changed(
            "it still has instances, or has gained an agent",
        ));
    }
    Ok(catalog
        .remove_unchanged(&[Removal::Node(node)])
        .await?
        .first()
        .map_or(ItemResult::Removed, result_of))
}

fn result_of(conflict: &Conflict) -> ItemResult {
    if conflict.is_stale() {
        ItemResult::Changed(REGISTERED_AGAIN)
    } else {
        ItemResult::Failed(conflict.reason.clone())
    }
}
