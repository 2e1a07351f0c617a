//! `restore`: which of the instances that have left an operator means, and what comes of each.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use crate::body::Place;
use crate::consul::Token;
use crate::engine::{Engine, NotRestored, RestoreOrder};
use crate::model::{Id, Instance, Key, Kind, NodeKey, NodeName, Scope};
use crate::pattern::Pattern;
use crate::rules::restore::occasion::{self, Obstacle};
use crate::store::{AbsenceCause, Definition, Occasion, Presence, Sender, Tables};

pub const MAX_PLANNED: usize = 10_000;
/// For the catalog to show what its agent has accepted.
const VERIFIED_WITHIN: Duration = Duration::from_secs(5);
const VERIFY_EVERY: Duration = Duration::from_millis(250);
/// An instance that came back this lately has come with another one of the same plan.
const CAME_ALONG_WITHIN: Duration = Duration::from_secs(60);

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Selection {
    /// Also takes what went with this ID.
    pub id: Option<Pattern>,
    pub service: Option<Pattern>,
    pub since: Option<Timestamp>,
}

/// Names one instance of a plan.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Chosen {
    pub node: NodeName,
    pub id: Id,
    pub datacenter: Option<Arc<str>>,
    pub partition: Option<Arc<str>>,
    pub namespace: Option<Arc<str>>,
}

/// It has nothing of a definition that could be a secret.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Line {
    #[serde(flatten)]
    pub chosen: Chosen,
    pub service: String,
    pub address: String,
    pub port: i64,
    pub is_proxy: bool,
    /// `agent` or `catalog`. `None` without a definition.
    pub restore_at: Option<String>,
    pub checks: usize,
    pub left_at: Option<Timestamp>,
    pub cause: Option<String>,
    /// Why it cannot be restored, if that is known beforehand.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub obstacle: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct RestorePlan {
    /// In the order in which they left.
    pub instances: Vec<Line>,
    /// Older ones match too.
    pub is_cut_short: bool,
}

impl Selection {
    fn takes(&self, instance: &Instance, cause: Option<&AbsenceCause>, left_at: Timestamp) -> bool {
        let went_with = |id: &Pattern| matches!(cause, Some(AbsenceCause::Linked(leader)) if id.matches(leader.as_str()));
        self.id
            .iter()
            .all(|id| id.matches(instance.id.as_str()) || went_with(id))
            && self.service.iter().all(|name| name.matches(&instance.name))
            && self.since.is_none_or(|since| left_at >= since)
    }
}

impl Chosen {
    pub fn key(&self, engine: &Engine) -> Key {
        let Self {
            datacenter,
            partition,
            namespace,
            ..
        } = self.clone();
        let scope = Scope {
            datacenter,
            partition,
            namespace,
        };
        let node = match scope.is_local() {
            true if self.node == engine.name_of(&NodeKey::ThisAgent) => NodeKey::ThisAgent,
            _ => NodeKey::Node(self.node.clone()),
        };
        Key::new(&scope, &node, Kind::Service, &self.id)
    }
}

impl Line {
    pub fn new(node: NodeName, scope: &Scope, instance: &Instance) -> Self {
        let Scope {
            datacenter,
            partition,
            namespace,
        } = scope.clone();
        Self {
            chosen: Chosen {
                node,
                id: instance.id.clone(),
                datacenter,
                partition,
                namespace,
            },
            service: instance.name.clone(),
            address: instance.address.clone(),
            port: instance.port,
            is_proxy: instance.destination.is_some(),
            restore_at: None,
            checks: 0,
            left_at: None,
            cause: None,
            obstacle: None,
        }
    }

    pub fn with(self, definition: &Definition) -> Self {
        let place = if definition.is_at_agent() {
            "agent"
        } else {
            "catalog"
        };
        Self {
            restore_at: Some(place.to_owned()),
            checks: definition.check_ids().count(),
            ..self
        }
    }
}

pub fn plan(engine: &Engine, selection: &Selection) -> RestorePlan {
    let mut instances: Vec<Line> = engine.read(|tables| {
        let mut lines = with_definitions(engine, tables, selection);
        without_definitions(engine, tables, selection, &mut lines);
        lines.into_values().collect()
    });
    instances.sort_by_key(|line| line.left_at);
    let surplus = instances.len().saturating_sub(MAX_PLANNED);
    instances.drain(..surplus);
    RestorePlan {
        instances,
        is_cut_short: surplus > 0,
    }
}

fn with_definitions(
    engine: &Engine,
    tables: &Tables,
    selection: &Selection,
) -> BTreeMap<Key, Line> {
    let describe = |key: &Key, definition: &Definition| Line {
        left_at: definition
            .absence
            .as_ref()
            .map(|absence| engine.clock.time_of_day(absence.since)),
        cause: definition
            .absence
            .as_ref()
            .map(|absence| <&str>::from(&absence.cause).to_owned()),
        ..Line::new(engine.name_of(&key.node), &key.scope, &definition.instance).with(definition)
    };
    let mut lines = BTreeMap::new();
    for (since, key) in tables.definitions.absent().rev() {
        let is_selected = |definition: &&Definition| {
            let cause = definition.absence.as_ref().map(|absence| &absence.cause);
            selection.takes(
                &definition.instance,
                cause,
                engine.clock.time_of_day(*since),
            )
        };
        let Some(definition) = tables.definitions.get(key).filter(is_selected) else {
            continue;
        };
        let obstacle = occasion::obstacle(tables, key, definition);
        let line = Line {
            obstacle: obstacle.map(|it| it.to_string()),
            ..describe(key, definition)
        };
        lines.entry(key.clone()).or_insert(line);
        let is_parent = definition.place == Place::Agent && obstacle.is_none();
        if let Some(sidecar) =
            occasion::sidecar_of(tables, key, definition, Occasion::Command).filter(|_| is_parent)
        {
            let key = key.neighbour(&sidecar.instance.id);
            lines.insert(key.clone(), describe(&key, sidecar));
        }
        if lines.len() > MAX_PLANNED {
            break;
        }
    }
    lines
}

/// An operator has to learn what will not come back.
fn without_definitions(
    engine: &Engine,
    tables: &Tables,
    selection: &Selection,
    lines: &mut BTreeMap<Key, Line>,
) {
    for (since, key) in tables
        .departed(true)
        .rev()
        .chain(tables.departed(false).rev())
    {
        let record = tables.record(key);
        let left_at = engine.clock.time_of_day(*since);
        let has_left = matches!(
            record.presence(),
            Some(Presence::Vanished | Presence::Removed { .. })
        );
        let instance = record
            .instance
            .as_ref()
            .filter(|it| has_left && selection.takes(it, None, left_at));
        if let Some(instance) =
            instance.filter(|_| tables.definitions.get(key).is_none() && lines.len() <= MAX_PLANNED)
        {
            let line = Line {
                left_at: Some(left_at),
                obstacle: Some(Obstacle::NoDefinition.to_string()),
                ..Line::new(engine.name_of(&key.node), &key.scope, instance)
            };
            lines.insert(key.clone(), line);
        }
    }
}

/// Restores one instance with the operator's token, and waits until the catalog has it. Fails with the reason.
pub async fn apply(
    engine: &Engine,
    key: Key,
    token: Option<Token>,
    sender: Option<Sender>,
) -> Result<(), String> {
    let order = RestoreOrder {
        key,
        occasion: Occasion::Command,
        token,
        sender: sender.map(Arc::new),
    };
    let came_along = || {
        let restore = engine.read(|tables| tables.definitions.get(&order.key)?.restore.clone());
        restore.is_some_and(|restore| restore.at.age(engine.now()) < CAME_ALONG_WITHIN)
    };
    match engine.restore(&order).await {
        Ok(()) => {}
        Err(NotRestored::AlreadyThere | NotRestored::Obstacle(Obstacle::Nested))
            if came_along() => {}
        Err(NotRestored::Failed(error)) => return Err(error.with_advice()),
        Err(why) => return Err(why.to_string()),
    }
    let give_up_at = Instant::now() + VERIFIED_WITHIN;
    loop {
        match engine.verify_restore(&order).await {
            Err(_) if Instant::now() < give_up_at => sleep(VERIFY_EVERY).await,
            outcome => return outcome.map_err(|error| format!("it was registered, but: {error}")),
        }
    }
}
