//! The instances that have left, which `consul-shim history` shows. They are lines of JSON
//! in two files, of which the older is dropped when the newer is full.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use super::Sender;
use crate::model::{Instance, Key, NodeName};

const FILES: [&str; 2] = ["history.old.jsonl", "history.jsonl"];
/// Beyond this, entries are dropped: a slow disk must not hold up a deregister.
const MAX_WAITING: usize = 8192;
/// For each piece of a caller's text, so that no entry can crowd out many others.
const MAX_CHARACTERS: usize = 512;
const MAX_TAGS: usize = 64;
pub const MAX_FOUND: usize = 10_000;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Departure {
    pub at: Timestamp,
    pub node: String,
    /// `None` for a whole node.
    pub id: Option<String>,
    /// This and the address and port are `None` if the shim could not look at the instance.
    pub service: Option<String>,
    pub address: Option<String>,
    pub port: Option<i64>,
    pub tags: Vec<String>,
    pub datacenter: Option<Arc<str>>,
    pub partition: Option<Arc<str>>,
    pub namespace: Option<Arc<str>>,
    pub cause: Cause,
    /// The header's words for a repair, or why the reaper took it.
    pub details: Vec<String>,
    /// The ID of the instance that took this one along.
    pub followed: Option<String>,
    pub caller: Option<Arc<Sender>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cause {
    /// The caller's own call removed it.
    Deregister,
    /// The shim removed it, on a caller's word.
    Repair,
    /// The same, by a queued removal.
    Queued,
    /// The other side of its link had gone.
    Orphan,
    Reaper,
    /// It left the agent, and not through the shim.
    Outside,
}

impl Departure {
    pub fn new(at: Timestamp, node: &NodeName, cause: Cause) -> Self {
        let (id, service, address, port, tags, datacenter, partition, namespace, details, followed, caller) =
            Default::default();
        let node = shortened(node.as_str());
        Self {
            at,
            node,
            id,
            service,
            address,
            port,
            tags,
            datacenter,
            partition,
            namespace,
            cause,
            details,
            followed,
            caller,
        }
    }

    /// Consul has accepted a deregister, as it may for what it never had.
    pub fn unverified(at: Timestamp, node: &NodeName) -> Self {
        Self { details: vec!["unverified".to_owned()], ..Self::new(at, node, Cause::Deregister) }
    }

    pub fn of(self, key: &Key, instance: Option<&Instance>, tags: &[String]) -> Self {
        let scope = key.scope.clone();
        Self {
            id: Some(shortened(key.id.as_str())),
            service: instance.map(|it| shortened(&it.name)),
            address: instance.map(|it| shortened(&it.address)),
            port: instance.map(|it| it.port),
            tags: tags.iter().take(MAX_TAGS).map(|it| shortened(it)).collect(),
            datacenter: scope.datacenter,
            partition: scope.partition,
            namespace: scope.namespace,
            ..self
        }
    }
}

pub fn shortened(text: &str) -> String {
    text.chars().take(MAX_CHARACTERS).collect()
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Filter {
    /// Also finds what followed this ID.
    pub id: Option<String>,
    pub service: Option<String>,
    pub since: Option<Timestamp>,
    /// The newest so many, and at most [`MAX_FOUND`].
    pub limit: Option<usize>,
}

impl Filter {
    fn takes(&self, entry: &Departure) -> bool {
        let is = |wanted: &Option<String>, found: &Option<String>| wanted.as_deref().map(shortened) == *found;
        (self.id.is_none() || is(&self.id, &entry.id) || is(&self.id, &entry.followed))
            && (self.service.is_none() || is(&self.service, &entry.service))
            && self.since.is_none_or(|since| entry.at >= since)
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Found {
    /// Oldest first.
    pub entries: VecDeque<Departure>,
    /// How many older ones match too.
    pub left_out: usize,
    /// The time of the oldest entry that is kept, whether or not it matches.
    pub kept_since: Option<Timestamp>,
}

enum Request {
    Add(Box<Departure>),
    Find(Filter, oneshot::Sender<io::Result<Found>>),
    Flush(oneshot::Sender<()>),
}

/// The default one keeps nothing, as befits a command.
#[derive(Default)]
pub struct Departures(Option<SyncSender<Request>>);

impl Departures {
    /// `on_loss` is told of each entry that the disk does not take.
    pub fn open(dir: &Path, max_bytes: u64, on_loss: impl Fn(io::Error) + Send + 'static) -> io::Result<Self> {
        let (sender, requests) = sync_channel(MAX_WAITING);
        let files = Files { paths: FILES.map(|it| dir.join(it)), max_bytes, newer: None };
        std::thread::Builder::new().name("history".to_owned()).spawn(move || files.serve(&requests, on_loss))?;
        Ok(Self(Some(sender)))
    }

    /// Never waits. Fails if too many entries are waiting for the disk.
    pub fn add(&self, entry: Departure) -> io::Result<()> {
        self.submit(Request::Add(Box::new(entry)))
    }

    pub async fn find(&self, filter: Filter) -> io::Result<Found> {
        let (answer, answered) = oneshot::channel();
        self.submit(Request::Find(filter, answer))?;
        answered.await.map_err(io::Error::other)?
    }

    /// Ends when all that has been added is written.
    pub async fn flush(&self) {
        let (answer, answered) = oneshot::channel();
        let _or_it_is_lost = (self.submit(Request::Flush(answer)), answered.await);
    }

    fn submit(&self, request: Request) -> io::Result<()> {
        let sent = self.0.as_ref().map_or(Ok(()), |sender| sender.try_send(request));
        sent.map_err(|_| io::Error::other("the disk is too slow"))
    }
}

struct Files {
    /// The older, and the newer.
    paths: [PathBuf; 2],
    max_bytes: u64,
    /// With its length. `None` after a failure, which may have left half a line.
    newer: Option<(File, u64)>,
}

impl Files {
    fn serve(mut self, requests: &Receiver<Request>, on_loss: impl Fn(io::Error)) {
        for request in requests {
            match request {
                Request::Add(entry) => self.append(&entry).unwrap_or_else(&on_loss),
                Request::Find(_, answer) if answer.is_closed() => {}
                Request::Find(filter, answer) => drop(answer.send(self.find(&filter))),
                Request::Flush(answer) => _ = answer.send(()),
            }
        }
    }

    fn append(&mut self, entry: &Departure) -> io::Result<()> {
        let line = serde_json::to_string(entry)? + "\n";
        let (mut file, mut length) = self.newer.take().map_or_else(|| self.open_newer(), Ok)?;
        if length > 0 && length + line.len() as u64 > self.max_bytes / 2 {
            fs::rename(&self.paths[1], &self.paths[0])?;
            (file, length) = self.open_newer()?;
        }
        file.write_all(line.as_bytes())?;
        self.newer = Some((file, length + line.len() as u64));
        Ok(())
    }

    /// Ends a line that a crash has torn, so that it does not spoil the next.
    fn open_newer(&self) -> io::Result<(File, u64)> {
        let mut file = File::options().read(true).append(true).create(true).mode(0o600).open(&self.paths[1])?;
        let (length, mut last) = (file.metadata()?.len(), [b'\n']);
        file.read_at(&mut last, length.saturating_sub(1))?;
        let ending: &[u8] = if last == *b"\n" { b"" } else { b"\n" };
        file.write_all(ending)?;
        Ok((file, length + ending.len() as u64))
    }

    fn find(&self, filter: &Filter) -> io::Result<Found> {
        let (mut found, limit) = (Found::default(), filter.limit.unwrap_or(MAX_FOUND).min(MAX_FOUND));
        for path in &self.paths {
            let file = match File::open(path) {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                file => file?,
            };
            for line in BufReader::new(file).split(b'\n') {
                let Ok(entry) = serde_json::from_slice::<Departure>(&line?) else { continue };
                found.kept_since.get_or_insert(entry.at);
                found.entries.extend(filter.takes(&entry).then_some(entry));
                if found.entries.len() > limit {
                    found.entries.pop_front();
                    found.left_out += 1;
                }
            }
        }
        Ok(found)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::build::{key, service};

    fn add(history: &Departures, number: i64) {
        let (id, at) = (format!("web-{number}"), Timestamp::from_second(number).unwrap());
        let entry = Departure::new(at, &"n".into(), Cause::Outside);
        history.add(entry.of(&key("n", &id), Some(&service(&id, "web")), &["x".repeat(10_000)])).unwrap();
    }

    async fn times(history: &Departures, filter: Filter) -> Vec<i64> {
        history.find(filter).await.unwrap().entries.iter().map(|it| it.at.as_second()).collect()
    }

    #[tokio::test]
    async fn the_files_stay_within_their_size_and_keep_the_newest() {
        let dir = tempfile::tempdir().unwrap();
        let history = Departures::open(dir.path(), 20_000, |error| panic!("{error}")).unwrap();
        (0..100).for_each(|number| add(&history, number));
        let kept = times(&history, Filter::default()).await;
        assert!(kept.len() > 10 && kept.iter().copied().eq(kept[0]..100), "{kept:?}");
        assert!(FILES.iter().map(|it| dir.path().join(it).metadata().unwrap().len()).sum::<u64>() <= 20_000);
        let since = Timestamp::from_second(95).ok();
        let found = history.find(Filter { since, limit: Some(2), ..Filter::default() }).await.unwrap();
        assert_eq!((found.entries[0].at.as_second(), found.left_out), (98, 3));
    }

    #[tokio::test]
    async fn a_torn_line_costs_no_other_entry() {
        let dir = tempfile::tempdir().unwrap();
        for number in 0..2 {
            let history = Departures::open(dir.path(), 20_000, |error| panic!("{error}")).unwrap();
            add(&history, number);
            assert!(times(&history, Filter::default()).await.into_iter().eq(0..=number));
            File::options().append(true).open(dir.path().join(FILES[1])).unwrap().write_all(b"{\"at\":\xff").unwrap();
        }
    }
}
