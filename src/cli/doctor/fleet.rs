//! The checks of what the shim needs in the KV store.

use super::{Diagnoses, Grade};
use crate::cli::tables;
use crate::config::ServeSettings;
use crate::consul::{Access, Client, Identity, Resource};
use crate::fleet::{NODES_PREFIX, PAUSE_KEY, read_pause};

/// `consul` has the fallback token.
pub(super) async fn check_fleet(
    settings: &ServeSettings,
    consul: &Client,
    identity: Option<&Identity>,
    found: &mut Diagnoses,
) {
    match consul.key(PAUSE_KEY).await {
        Ok(None) => found.ok(
            "pause",
            "the fleet is not paused, and this shim would obey a pause",
        ),
        Ok(Some(entry)) => found.flag(
            Grade::Warn,
            "pause",
            tables::describe_pause(&read_pause(&entry)),
            "run consul-shim resume when that is over",
        ),
        Err(error) => found.flag(
            Grade::Warn,
            "pause",
            format!("this shim would not obey consul-shim pause: {error}"),
            &format!(
                r#"give the fallback token key "{PAUSE_KEY}" read, as in fallback-policy.hcl"#
            ),
        ),
    }
    if !settings.publish {
        return;
    }
    let key = format!(
        "{NODES_PREFIX}{}",
        identity.map_or("", |it| it.node.as_str())
    );
    let may = async |client: &Client, resource: Resource, name: &str, access: Access| {
        client
            .authorize(&[(resource, name, access)])
            .await
            .is_ok_and(|answers| answers == [true])
    };
    let anybody = consul.with_token(None);
    let may_write = may(consul, Resource::Key, &key, Access::Write).await;
    if !may_write {
        let grade = if consul.blocked_endpoints().is_empty() {
            Grade::Fail
        } else {
            Grade::Warn
        };
        let fix = format!(
            r#"give the fallback token key_prefix "{NODES_PREFIX}" write, as in fallback-policy.hcl"#
        );
        found.flag(
            grade,
            "publish",
            format!("the shim is not known to have the right to write {key}"),
            &fix,
        );
    } else if may(&anybody, Resource::Key, &key, Access::Read).await
        && !may(&anybody, Resource::Service, "", Access::Read).await
    {
        let fix =
            format!(r#"deny key_prefix "{NODES_PREFIX}" to the anonymous and default tokens"#);
        found.flag(
            Grade::Warn,
            "publish",
            format!("callers with no token may read {key}, which names services that they may not"),
            &fix,
        );
    } else {
        found.ok("publish", format!("the shim may write {key}"));
    }
}
