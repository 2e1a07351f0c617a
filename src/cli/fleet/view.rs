//! Puts the shims' records and the member list together into one view.

use std::collections::{BTreeMap, BTreeSet};
use std::error::Error;

use jiff::Timestamp;
use serde::Serialize;

use crate::cli::connect;
use crate::config::ServeSettings;
use crate::consul::{Access, CallOptions, Member, Members, Resource};
use crate::fleet::{NODES_PREFIX, NodeRecord, PAUSE_KEY, read_pause};
use crate::store::Pause;
use crate::store::departures::Departure;
use crate::telemetry::{AroundRow, EjectedRow, PendingRemoval, Status, SuspectRow};

/// A shim has obeyed a pause by then, and has published that.
const PAUSE_SHOWS_WITHIN: jiff::SignedDuration = jiff::SignedDuration::from_secs(30);

#[derive(Default, Serialize)]
pub struct Fleet {
    pub paused: Option<Pause>,
    /// Those in the most need of attention come first.
    pub hosts: Vec<Host>,
    pub stuck: Vec<PendingRemoval>,
    pub pending: Vec<PendingRemoval>,
    pub ejected: Vec<EjectedRow>,
    pub suspects: Vec<SuspectRow>,
    pub around_the_shim: Vec<AroundRow>,
    /// Oldest first.
    #[serde(skip)]
    pub history: Vec<Entry>,
}

#[derive(Serialize)]
pub struct Host {
    pub node: String,
    pub state: HostState,
    pub version: Option<String>,
    pub published_at: Option<Timestamp>,
    pub dry_run: bool,
    pub problems: Vec<String>,
    /// Where its version or its settings are not those of most hosts.
    pub differences: Vec<String>,
    /// The time of the oldest entry of its history that is here.
    pub history_since: Option<Timestamp>,
    /// By the name of a list, how many rows only the host itself has.
    pub left_out: BTreeMap<String, usize>,
    #[serde(skip)]
    settings: BTreeSet<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum HostState {
    /// Its agent has failed or left, and this is its shim's last word.
    Dead,
    Silent,
    Unreadable,
    Degraded,
    /// A live member with no record. It may have a shim that does not publish.
    NoShim,
    Ok,
}

#[derive(Serialize)]
pub struct Entry {
    /// The node whose shim tells of it.
    pub seen_on: String,
    #[serde(flatten)]
    pub departure: Departure,
}

impl Fleet {
    pub async fn read(settings: &ServeSettings) -> Result<Self, Box<dyn Error>> {
        let pool = connect::pool(&settings.consul.upstream, &settings.consul)?;
        let consul = connect::client(pool, &CallOptions::within(connect::CATALOG_TIMEOUT));
        let consul = consul.with_token(connect::commands_token(
            settings.fallback_token_file.as_deref(),
        )?);
        let (rights, entries, members, pause) = tokio::join!(
            consul.authorize(&[
                (Resource::Key, NODES_PREFIX, Access::Read),
                (Resource::Node, "", Access::Read)
            ]),
            consul.keys_under(NODES_PREFIX),
            consul.members(),
            consul.key(PAUSE_KEY),
        );
        // Consul answers such a token with empty lists, which would pass for a fleet with no shims.
        let is_hidden = rights.as_ref().is_ok_and(|it| it.contains(&false))
            && (entries.as_ref().is_ok_and(Vec::is_empty)
                || members.as_ref().is_ok_and(|it| it.iter().next().is_none()));
        if is_hidden
            || [
                rights.as_ref().err(),
                entries.as_ref().err(),
                pause.as_ref().err(),
            ]
            .into_iter()
            .flatten()
            .any(|it| it.is_denial())
        {
            consul.confirm_denial().await?;
            return Err(r#"this token may not read the fleet; set CONSUL_HTTP_TOKEN to one that has key_prefix "consul-shim/" read and node_prefix "" read"#.into());
        }
        rights?;
        let mut fleet = Self {
            paused: pause?.as_ref().map(read_pause),
            ..Self::default()
        };
        let members = members?;
        for entry in entries? {
            // Consul's UI makes a folder by writing a key with its name.
            if let Some(node) = entry
                .key
                .strip_prefix(NODES_PREFIX)
                .filter(|node| !node.is_empty())
            {
                match NodeRecord::read(&entry.value()) {
                    Ok(record) => fleet.add(node, record, members.named(&node.into())),
                    Err(why) => fleet.hosts.push(Host {
                        problems: vec![why.to_string()],
                        ..Host::new(node, HostState::Unreadable)
                    }),
                }
            }
        }
        fleet.add_the_rest_of(&members);
        Ok(fleet.finished())
    }

    pub fn of_one(record: NodeRecord) -> Self {
        let mut fleet = Self {
            paused: record.status.paused.clone(),
            ..Self::default()
        };
        fleet.add(
            &record.status.node.clone().unwrap_or_default(),
            record,
            None,
        );
        fleet.finished()
    }

    fn add(&mut self, node: &str, record: NodeRecord, member: Option<&Member>) {
        let mut problems = self.problems_of(&record);
        let state = match member {
            Some(member) if !member.is_alive() => HostState::Dead,
            _ if record.is_silent() => HostState::Silent,
            _ if !problems.is_empty() => HostState::Degraded,
            _ => HostState::Ok,
        };
        // Its checks outlast it, and nothing takes them away at a pause.
        if state == HostState::Silent && !record.status.ejected.is_empty() {
            let ids = Vec::from_iter(record.status.ejected.iter().map(|row| &*row.id));
            problems.push(format!("it had ejected {}", ids.join(", ")));
        }
        let NodeRecord {
            published_at,
            settings,
            status,
            history,
            left_out,
            ..
        } = record;
        self.hosts.push(Host {
            version: Some(status.version.to_string()),
            published_at: Some(published_at),
            dry_run: status.dry_run,
            problems,
            history_since: history.iter().map(|entry| entry.at).min(),
            left_out,
            settings: settings.into_iter().collect(),
            ..Host::new(node, state)
        });
        self.history
            .extend(history.into_iter().rev().map(|departure| Entry {
                seen_on: node.to_owned(),
                departure,
            }));
        // What a shim said before it stopped may have ended since.
        if state > HostState::Silent {
            self.add_rows(
                status,
                Timestamp::now()
                    .duration_since(published_at)
                    .as_secs()
                    .max(0)
                    .unsigned_abs(),
            );
        }
    }

    fn problems_of(&self, NodeRecord { status, .. }: &NodeRecord) -> Vec<String> {
        let is_overdue = |pause: &Pause| {
            pause
                .at
                .is_none_or(|at| Timestamp::now().duration_since(at) > PAUSE_SHOWS_WITHIN)
        };
        let ignores_pause = status.paused.is_none() && self.paused.as_ref().is_some_and(is_overdue);
        let causes = [
            ("it cannot eject", &status.cannot_eject),
            ("it cannot read the pause", &status.cannot_read_pause),
            ("the brake holds", &status.brake),
            ("not every suspect is known", &status.suspects_unknown),
        ];
        let causes = causes
            .into_iter()
            .filter_map(|(what, cause)| Some(format!("{what}: {}", cause.as_ref()?)));
        let about_pause = ignores_pause.then(|| "it has not said that it is paused".to_owned());
        status
            .problems
            .iter()
            .cloned()
            .chain(causes)
            .chain(about_pause)
            .collect()
    }

    /// `age` is that of the record, in seconds.
    fn add_rows(&mut self, status: Status, age: u64) {
        self.stuck.extend(status.stuck);
        self.pending.extend(status.pending);
        self.around_the_shim.extend(status.around_the_shim);
        self.ejected
            .extend(status.ejected.into_iter().map(|row| EjectedRow {
                seconds: row.seconds.saturating_add(age),
                ..row
            }));
        self.suspects
            .extend(status.suspects.into_iter().map(|row| SuspectRow {
                seconds: row.seconds.saturating_add(age),
                seconds_left: row.seconds_left.map(|left| left.saturating_sub(age)),
                ..row
            }));
    }

    fn add_the_rest_of(&mut self, members: &Members) {
        let with_a_key: BTreeSet<String> =
            self.hosts.iter().map(|host| host.node.clone()).collect();
        let without = members
            .iter()
            .filter(|member| member.is_alive() && !with_a_key.contains(member.name.as_str()));
        self.hosts
            .extend(without.map(|member| Host::new(member.name.as_str(), HostState::NoShim)));
    }

    fn finished(mut self) -> Self {
        self.note_differences();
        self.hosts.sort_by_cached_key(|host| {
            (host.state, host.differences.is_empty(), host.node.clone())
        });
        self.history.sort_by_key(|entry| entry.departure.at);
        // Every shim sees the same dead nodes, and the one that would reap them first decides.
        self.suspects.sort_by_cached_key(|row| {
            (
                row.node.clone(),
                row.id.clone(),
                row.seconds_left.unwrap_or(u64::MAX),
                u64::MAX - row.seconds,
            )
        });
        self.suspects
            .dedup_by(|later, first| (&later.node, &later.id) == (&first.node, &first.id));
        self
    }

    fn note_differences(&mut self) {
        let published = || self.hosts.iter().filter(|host| host.version.is_some());
        let version = most_common(published().map(|host| &host.version)).flatten();
        let settings = most_common(published().map(|host| &host.settings)).unwrap_or_default();
        let name = |line: &String| line.split(' ').next().unwrap_or_default().to_owned();
        for host in self.hosts.iter_mut().filter(|host| host.version.is_some()) {
            let own_version = host
                .version
                .iter()
                .filter(|own| Some(*own) != version.as_ref());
            let stated: BTreeSet<String> = host.settings.iter().map(name).collect();
            let defaults = settings
                .iter()
                .map(name)
                .filter(|name| !stated.contains(name));
            host.differences = own_version
                .map(|own| format!("version {own}"))
                .chain(host.settings.difference(&settings).cloned())
                .chain(defaults.map(|name| format!("{name} is not set")))
                .collect();
        }
    }
}

impl Host {
    fn new(node: &str, state: HostState) -> Self {
        Self {
            node: node.to_owned(),
            state,
            version: None,
            published_at: None,
            dry_run: false,
            problems: Vec::new(),
            differences: Vec::new(),
            history_since: None,
            left_out: BTreeMap::new(),
            settings: BTreeSet::new(),
        }
    }
}

fn most_common<'a, T: Ord + Clone + 'a>(values: impl Iterator<Item = &'a T>) -> Option<T> {
    let mut counts = BTreeMap::<&T, usize>::new();
    values.for_each(|value| *counts.entry(value).or_default() += 1);
    counts
        .into_iter()
        .max_by_key(|(_, count)| *count)
        .map(|(value, _)| value.clone())
}
