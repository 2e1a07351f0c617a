//! Takes the definitions from a report of `sweep` or `purge`, in place of a running shim's.

use std::error::Error;
use std::path::Path;
use std::time::Duration;

use serde::Deserialize;
use serde_json::Value;

use crate::body::Place;
use crate::config;
use crate::consul::write::read_back;
use crate::engine::Engine;
use crate::model::{Id, Instance, NodeName, Scope};
use crate::store::{Absence, AbsenceCause, Definition};
use crate::triggers::commands::restore::{Line, RestorePlan, Selection};

/// A report of about 100,000 instances.
const MAX_REPORT_MIB: u64 = 256;
const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Deserialize)]
struct Report {
    instances: Vec<Reported>,
}

#[derive(Deserialize)]
struct Reported {
    node: NodeName,
    id: Id,
    service: String,
    reason: String,
    remove_at: String,
    result: String,
    definition: Value,
}

pub(super) async fn plan(
    engine: &Engine,
    path: &Path,
    selection: &Selection,
) -> Result<RestorePlan, Box<dyn Error>> {
    // serde's own message could quote a value, and a check's headers may be among them.
    let report: Report = serde_json::from_str(&config::read_text_up_to(path, MAX_REPORT_MIB)?).map_err(|error| {
        let line = error.line();
let column = error.column();
        format!("{path:?} is no whole report of sweep --json or purge --json: see line {line}, column {column}")
    })?;
    match engine.cluster.identify(None, TIMEOUT).await {
        Err(error) if !error.is_withheld() => return Err(error.into()),
        _ => {}
    }
    let is_selected = |reported: &Reported| {
        matches!(&*reported.result, "removed" | "queued")
            && selection
                .id
                .iter()
                .all(|id| id.matches(reported.id.as_str()))
            && selection
                .service
                .iter()
                .all(|name| name.matches(&reported.service))
    };
    let selected = report.instances.into_iter().filter(is_selected);
    Ok(RestorePlan {
        instances: selected.map(|reported| take_in(engine, reported)).collect(),
        is_cut_short: false,
    })
}

fn take_in(
    engine: &Engine,
    Reported {
        node,
        id,
        service,
        reason,
        remove_at,
        definition,
        ..
    }: Reported,
) -> Line {
    let stated = |field: &str| {
        definition["Service"][field]
            .as_str()
            .filter(|it| !it.is_empty())
            .map(Into::into)
    };
    let own_partition = engine
        .cluster
        .identity()
        .and_then(|identity| identity.partition.clone());
    let scope = Scope {
        datacenter: None,
        partition: stated("Partition"),
        namespace: stated("Namespace"),
    };
    let scope = scope.simplified(own_partition.as_deref());
    let place = if remove_at == "agent" {
        Place::Agent
    } else {
        Place::Catalog
    };
    let Some(read) = read_back(place, definition).filter(|read| read.instance.id == id) else {
        let obstacle = Some("the report has no definition of it".to_owned());
        return Line {
            obstacle,
            ..Line::new(node, &scope, &Instance::named(id, &service))
        };
    };
    let definition = Definition {
        absence: Some(Absence::new(engine.now(), AbsenceCause::Deregistered)),
        ..Definition::new(read.instance, read.tags, place, read.body, engine.now())
    };
    let line = Line {
        cause: Some(reason),
        ..Line::new(node, &scope, &definition.instance).with(&definition)
    };
    engine.update(|_| vec![definition.of(&line.chosen.key(engine))]);
    line
}
