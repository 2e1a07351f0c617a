//! The instances that have left, which `consul-shim history` shows. A thread of their own writes them.

mod entry;
mod files;
mod search;

use std::io;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

use tokio::sync::oneshot;

pub use self::entry::{Cause, Departure, shortened};
use self::files::Files;
pub use self::files::Location;
pub use self::search::{Filter, Found, MAX_FOUND, Snapshot};
use crate::live::Live;

/// Beyond this, entries are dropped: a slow disk must not hold up a deregister.
const MAX_WAITING: usize = 8192;

enum Request {
    Add(Box<Departure>),
    Open(oneshot::Sender<io::Result<Snapshot>>),
}

/// The default one keeps nothing, as befits a command.
#[derive(Default)]
pub struct Departures(Option<SyncSender<Request>>);

impl Departures {
    /// `on_loss` is told of each entry that the disk does not take.
    pub fn open(
        location: Location,
        max_bytes: Live<u64>,
        on_loss: impl Fn(io::Error) + Send + 'static,
    ) -> io::Result<Self> {
        let (sender, requests) = sync_channel(MAX_WAITING);
        let files = Files::new(location, max_bytes);
        std::thread::Builder::new()
            .name("history".to_owned())
            .spawn(move || serve(files, &requests, on_loss))?;
        Ok(Self(Some(sender)))
    }

    /// Never waits. Fails if too many entries are waiting for the disk.
    pub fn add(&self, entry: Departure) -> io::Result<()> {
        self.submit(Request::Add(Box::new(entry)))
    }

    /// Ends when all that has been added is written.
    pub async fn snapshot(&self) -> io::Result<Snapshot> {
        let (answer, answered) = oneshot::channel();
        self.submit(Request::Open(answer))?;
        answered.await.map_err(io::Error::other)?
    }

    fn submit(&self, request: Request) -> io::Result<()> {
        let sent = self
            .0
            .as_ref()
            .map_or(Ok(()), |sender| sender.try_send(request));
        sent.map_err(|_| io::Error::other("the disk is too slow"))
    }
}

fn serve(mut files: Files, requests: &Receiver<Request>, on_loss: impl Fn(io::Error)) {
    for request in requests {
        match request {
            Request::Add(entry) => {
                let line = serde_json::to_string(&entry).map_err(io::Error::from);
                line.and_then(|line| files.append(&(line + "\n")))
                    .unwrap_or_else(&on_loss);
            }
            Request::Open(answer) => drop(answer.send(files.open_all().map(Snapshot))),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File};
    use std::io::Write;

    use jiff::Timestamp;

    use super::files::NAMES;
    use super::*;
    use crate::model::build::{key, service};

    fn open(location: Location) -> Departures {
        Departures::open(location, Live::new(20_000), |error| panic!("{error}")).unwrap()
    }

    fn add(history: &Departures, number: i64) {
        let (id, at) = (
            format!("web-{number}"),
            Timestamp::from_second(number).unwrap(),
        );
        let entry = Departure::new(at, &"n".into(), Cause::Outside);
        history
            .add(entry.of(
                &key("n", &id),
                Some(&service(&id, "web")),
                &["x".repeat(10_000)],
            ))
            .unwrap();
    }

    fn times(found: &Found) -> Vec<i64> {
        found
            .entries()
            .map(|entry| entry.unwrap().at.as_second())
            .collect()
    }

    async fn all(history: &Departures) -> Found {
        history
            .snapshot()
            .await
            .unwrap()
            .search(&Filter::default())
            .unwrap()
    }

    #[tokio::test]
    async fn the_files_stay_within_their_size_and_keep_the_newest() {
        let dir = tempfile::tempdir().unwrap();
        for location in [
            Location::Directory(dir.path().into()),
            Location::Memory {
                older_entries_in: None,
            },
        ] {
            let history = open(location);
            (0..100).for_each(|number| add(&history, number));
            let kept = times(&all(&history).await);
            assert!(
                (11..30).contains(&kept.len()) && kept.iter().copied().eq(kept[0]..100),
                "{kept:?}"
            );
            let filter = Filter {
                since: Timestamp::from_second(95).ok(),
                limit: Some(2),
                ..Filter::default()
            };
            let found = history.snapshot().await.unwrap().search(&filter).unwrap();
            assert_eq!((times(&found), found.left_out), (vec![98, 99], 3));
        }
        assert!(
            NAMES
                .iter()
                .map(|it| dir.path().join(it).metadata().unwrap().len())
                .sum::<u64>()
                <= 20_000
        );
    }

    #[tokio::test]
    async fn a_torn_line_costs_no_other_entry() {
        let dir = tempfile::tempdir().unwrap();
        for number in 0..2 {
            let history = open(Location::Directory(dir.path().into()));
            add(&history, number);
            assert!(times(&all(&history).await).into_iter().eq(0..=number));
            File::options()
                .append(true)
                .open(dir.path().join(NAMES[1]))
                .unwrap()
                .write_all(b"{\"at\":\xff")
                .unwrap();
        }
    }

    #[tokio::test]
    async fn what_was_found_can_be_read_after_its_files_have_been_replaced() {
        let dir = tempfile::tempdir().unwrap();
        let history = open(Location::Directory(dir.path().into()));
        (0..2).for_each(|number| add(&history, number));
        let mut found = all(&history).await;
        (2..100).for_each(|number| add(&history, number));
        history.snapshot().await.unwrap();
        let list = [b"[", &found.take_json().unwrap()[..], b"]"].concat();
        let entries: Vec<Departure> = serde_json::from_slice(&list).unwrap();
        assert!(entries.iter().map(|it| it.at.as_second()).eq(0..2));
    }

    #[tokio::test]
    async fn a_history_in_memory_follows_the_one_on_disk_and_leaves_it_as_it_is() {
        let dir = tempfile::tempdir().unwrap();
        let on_disk = open(Location::Directory(dir.path().into()));
        add(&on_disk, 0);
        on_disk.snapshot().await.unwrap();
        let before = fs::read(dir.path().join(NAMES[1])).unwrap();
        let in_memory = open(Location::Memory {
            older_entries_in: Some(dir.path().into()),
        });
        add(&in_memory, 1);
        assert_eq!(times(&all(&in_memory).await), [0, 1]);
        assert_eq!(fs::read(dir.path().join(NAMES[1])).unwrap(), before);
    }
}
