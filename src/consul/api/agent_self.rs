//! Asks an agent who it is, once for each of its starts.

use std::collections::BTreeMap;
use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::Duration;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::consul::client::{Call, parse};
use crate::consul::wire::or_default;
use crate::consul::{Client, Error, Identity, Reply};
use crate::model::Id;
use crate::model::NodeName;
use crate::upstream::Epoch;

/// A proxy in between can keep its connections open while the agent restarts.
const KNOWN_THROUGH_A_PROXY: Duration = Duration::from_secs(30);

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct AgentSelf {
    config: SelfConfig,
    #[serde(default)]
    debug_config: DebugConfig,
    #[serde(default)]
    member: SelfMember,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct SelfMember {
    addr: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct SelfMeta {
    meta: Option<BTreeMap<String, IgnoredAny>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct SelfConfig {
    node_name: NodeName,
    #[serde(rename = "NodeID", default)]
    node_id: String,
    datacenter: String,
    #[serde(default)]
    partition: String,
    version: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct DebugConfig {
    #[serde(rename = "ACLsEnabled")]
    acls: Option<bool>,
    #[serde(rename = "DiscardCheckOutput")]
    discards_check_output: bool,
    #[serde(rename = "HTTPMaxConnsPerClient")]
    connection_limit: Option<i64>,
    #[serde(rename = "AllowWriteHTTPFrom")]
    allows_writes_from: Value,
    #[serde(rename = "VersionMetadata")]
    edition: String,
    #[serde(rename = "HTTPAddrs", deserialize_with = "or_default")]
    http_addresses: Vec<String>,
    #[serde(rename = "HTTPSAddrs", deserialize_with = "or_default")]
    https_addresses: Vec<String>,
    #[serde(rename = "Services")]
    services: Option<Box<RawValue>>,
}

#[derive(Deserialize)]
struct ServiceInFile {
    #[serde(rename = "ID")]
    id: String,
    #[serde(rename = "Name")]
    name: String,
}

/// This part of the reply may change its form in any version, which must not hide the rest.
fn ids_in_files(services: Option<&RawValue>) -> BTreeSet<Id> {
    let services: Option<Vec<ServiceInFile>> =
        services.and_then(|raw| serde_json::from_str(raw.get()).ok());
    let id_of = |service: ServiceInFile| Id::new(&service.id).or_else(|| Id::new(&service.name));
    services.into_iter().flatten().filter_map(id_of).collect()
}

impl Client {
    /// Asks only if the agent may have restarted since it last said. With many services in its
    /// configuration files, that call is the costliest that it has.
    pub async fn identity_of_this_start(&self) -> Result<Identity, Error> {
        let _turn = self.agent.identity.turn().await;
        match self.known_identity() {
            Some(identity) => Ok(identity),
            None => self.identity().await,
        }
    }

    /// What it last said, unless a reply since then may have come from a new process.
    pub fn known_identity(&self) -> Option<Identity> {
        let said = self.agent.identity.latest()?;
        let is_recent = said.age() < KNOWN_THROUGH_A_PROXY;
        let (identity, _) = said.value;
        (identity.is_dialled_directly || is_recent).then_some(identity)
    }

    /// `None` if it may have restarted since it last said.
    pub fn node_id_of_this_start(&self) -> Option<String> {
        self.agent
            .identity
            .latest()
            .map(|said| said.value.0.node_id)
    }

    /// As of its latest reply.
    pub fn epoch(&self) -> Epoch {
        *self.agent.epoch.lock()
    }

    /// Every exchange with the agent shows whether it may have restarted.
    pub(in crate::consul) fn note_exchange(&self, outcome: &Result<Reply, Error>) {
        let epoch: Option<&Epoch> = outcome
            .as_ref()
            .ok()
            .and_then(|reply| reply.0.extensions().get());
        if let Some(epoch) = epoch {
            *self.agent.epoch.lock() = *epoch;
        }
        self.agent.identity.forget_if(|said| match outcome {
            Ok(_) => epoch != Some(&said.value.1),
            Err(error) => matches!(error, Error::Transport(_)),
        });
    }

    pub fn forget_identity(&self) {
        self.agent.identity.forget_if(|_| true);
    }

    /// Needs `agent:read`.
    pub async fn identity(&self) -> Result<Identity, Error> {
        let (identity, epoch) = match self.accepted(Call::get("/v1/agent/self")).await {
            Ok(reply) => {
                let epoch = reply.0.extensions().get().copied().unwrap_or_default();
                (self.identity_in(reply).await?, epoch)
            }
            Err(blocked @ Error::Blocked(_)) => (
                self.identity_by_checks().await?.ok_or(blocked)?,
                self.epoch(),
            ),
            Err(error) => return Err(error),
        };
        self.agent.identity.keep((identity.clone(), epoch));
        Ok(identity)
    }

    /// `false` during a reload, but for its first moment, and after one that has failed. Every agent gives
    /// its node some metadata, which a reload unloads after the services and loads again last of all.
    pub async fn is_loaded(&self) -> Result<bool, Error> {
        let (SelfMeta { meta }, _) = self.read(Call::get("/v1/agent/self")).await?;
        Ok(meta.is_none_or(|meta| !meta.is_empty()))
    }

    /// An agent's checks name its node, and the member list has most of the rest. `None` if it has no check.
    async fn identity_by_checks(&self) -> Result<Option<Identity>, Error> {
        let Some(check) = self.all_agent_checks().await?.items.pop() else {
            return Ok(None);
        };
        let members = self.members().await?;
        let Some(member) = members.named(&check.node) else {
            return Ok(None);
        };
        let version = member.tags.build.split(':').next().unwrap_or_default();
        Ok(Some(Identity {
            node: check.node,
            node_id: member.node_id().to_owned(),
            address: member.addr.to_string(),
            datacenter: member.tags.datacenter.clone(),
            partition: Some(member.tags.partition.clone()).filter(|it| !it.is_empty()),
            version: version.to_owned(),
            enterprise: version.contains("+ent"),
            acls: !self.acls_are_off().await?,
            ..Identity::default()
        }))
    }

    async fn identity_in(&self, reply: Reply) -> Result<Identity, Error> {
        let AgentSelf {
            config,
            debug_config: debug,
            member,
        } = parse(reply.0.into_body()).await?;
        let without_scheme =
            |address: &str| address.split_once("://").map(|(_, rest)| rest.to_owned());
        let dialled = without_scheme(&self.address().to_string());
        let listeners = || debug.http_addresses.iter().chain(&debug.https_addresses);
        // A remote agent behind a local balancer may listen on the same loopback address as that, among others.
        let is_remote = |it: &String| {
            without_scheme(it)
                .and_then(|it| it.parse::<SocketAddr>().ok())
                .is_some_and(|it| !it.ip().is_loopback())
        };
        let may_be_remote = listeners().any(is_remote) && !is_remote(&self.address().to_string());
        Ok(Identity {
            is_dialled_directly: !may_be_remote
                && listeners().any(|it| without_scheme(it) == dialled),
            ids_in_files: ids_in_files(debug.services.as_deref()).into(),
            node: config.node_name,
            node_id: config.node_id,
            address: member.addr,
            datacenter: config.datacenter,
            partition: Some(config.partition).filter(|it| !it.is_empty()),
            enterprise: config.version.contains("+ent") || debug.edition.starts_with("ent"),
            version: config.version,
            acls: debug.acls.unwrap_or(true),
            discards_check_output: debug.discards_check_output,
            connection_limit: debug.connection_limit.map(|it| it.try_into().unwrap_or(0)),
            // This part of the reply may change its form in any version, which must not hide the rest.
            allows_writes_from: serde_json::from_value(debug.allows_writes_from).ok(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_header_about_acls_changed_its_meaning_in_several_releases() {
        let has_changed = |version: &str| {
            Identity {
                version: version.into(),
                enterprise: version.ends_with("+ent"),
                ..Identity::default()
            }
            .reports_anything_hidden()
        };
        assert!(
            [
                "1.20.2",
                "1.21.0",
                "2.0.0",
                "1.15.16+ent",
                "1.18.6+ent",
                "1.19.4+ent"
            ]
            .into_iter()
            .all(has_changed)
        );
        assert!(
            ![
                "",
                "1.20.1",
                "1.16.3",
                "1.19.4",
                "1.15.15+ent",
                "1.17.9+ent"
            ]
            .into_iter()
            .any(has_changed)
        );
    }
}
