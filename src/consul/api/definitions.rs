//! Instances as the catalog has them, with every field that this version of Consul gives.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use super::catalog::path_with_name;
use crate::consul::client::Call;
use crate::consul::{Client, Error, escape};
use crate::model::{Id, NodeName};

impl Client {
    /// By ID, the body of a `/v1/catalog/register` that would put each of a node's instances back, or `only` one.
    pub async fn definitions(
        &self,
        name: &NodeName,
        only: Option<&Id>,
    ) -> Result<HashMap<String, Value>, Error> {
        let read = |path: String, field: &str| {
            let filter = only.map(|id| format!("{field}=={}", escape::literal(id.as_str())));
            self.read::<Value>(
                Call::get(path)
                    .with("filter", filter.as_deref())
                    .consistent(),
            )
        };
        let paths = ["/v1/catalog/node-services/", "/v1/health/node/"]
            .map(|it| path_with_name(it, name.as_str()));
        let (node, services, checks) = match paths {
            [Some(services), Some(checks)] => {
                let (mut listed, _) = read(services, "ID").await?;
                let (checks, _) = read(checks, "ServiceID").await?;
                (
                    take(&mut listed, "Node"),
                    take(&mut listed, "Services"),
                    checks,
                )
            }
            _ => {
                let filter = format!("Node=={}", escape::literal(name.as_str()));
                let call = Call::get("/v1/internal/ui/nodes").with("filter", Some(&filter));
                let mut node = self
                    .list::<Value>(call)
                    .await?
                    .items
                    .into_iter()
                    .next()
                    .unwrap_or_default();
                let services = take(&mut node, "Services");
                let checks = take(&mut node, "Checks");
                (node, services, checks)
            }
        };
        let mut checks_of: HashMap<&str, Vec<&Value>> = HashMap::new();
        for check in checks.as_array().into_iter().flatten() {
            checks_of
                .entry(check["ServiceID"].as_str().unwrap_or_default())
                .or_default()
                .push(check);
        }
        let define = |service: &Value| {
            let id = service["ID"].as_str()?;
            let body = json!({
                "Node": node["Node"],
                "Address": node["Address"],
                "TaggedAddresses": node["TaggedAddresses"],
                "NodeMeta": node["Meta"],
                "SkipNodeUpdate": true,
                "Service": service,
                "Checks": checks_of.get(id).map_or(&[][..], Vec::as_slice),
            });
            Some((id.to_owned(), body))
        };
        Ok(services
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(define)
            .collect())
    }
}

fn take(object: &mut Value, field: &str) -> Value {
    object
        .as_object_mut()
        .and_then(|it: &mut Map<String, Value>| it.remove(field))
        .unwrap_or_default()
}
