//! The history: each event goes to the log as one line, and to files of bounded size.

mod kept;
mod notify;

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

pub use self::kept::History;
use super::folders::Store;
use crate::host::{clock, files};
use crate::model::{Event, EventKind};

/// The `log` target of events.
pub const EVENT_TARGET: &str = "devlease::event";

/// Each file has about this size at most.
const FILE_LIMIT: usize = 4 << 20;
const CURRENT: &str = "history.jsonl";
const PREVIOUS: &str = "history.1.jsonl";
/// What came before that, less its refusals, so that a flood of those pushes out nothing else.
const OLDEST: &str = "history.2.jsonl";

/// Never fails: a lease matters more than the account of it.
pub(crate) fn record(store: &Store, kind: EventKind) {
    log(&kind);
    let event = Event { time: clock::now(), kind };
    let _ = append(&store.root, &event);
    notify::tell(store, &event);
}

pub(crate) fn log(kind: &EventKind) {
    let level = match kind {
        EventKind::Refused { .. }
        | EventKind::Cordoned { .. }
        | EventKind::Quarantined { .. }
        | EventKind::Cleared { error: Some(_), .. }
        | EventKind::Programmed { error: Some(_), .. } => log::Level::Warn,
        _ => log::Level::Info,
    };
    log::log!(target: EVENT_TARGET, level, "{kind}");
}

fn append(folder: &Path, event: &Event) -> io::Result<()> {
    let path = folder.join(CURRENT);
    let mut file = File::options().read(true).append(true).create(true).mode(0o644).open(&path)?;
    let metadata = file.metadata()?;
    // A full disk leaves half a line, which must not swallow this one.
    let mut last = [b'\n'];
    file.read_at(&mut last, metadata.len().saturating_sub(1))?;
    let mut line = if last == [b'\n'] { Vec::new() } else { vec![b'\n'] };
    serde_json::to_writer(&mut line, event)?;
    line.push(b'\n');
    file.write_all(&line)?;
    if metadata.mode() & 0o777 != 0o644 {
        file.set_permissions(fs::Permissions::from_mode(0o644))?;
    }
    if metadata.len() >= FILE_LIMIT as u64 {
        // Of several writers that pass the limit together, only one may move the file.
        let lock = files::open_lock(&folder.join("history.lock"))?;
        if lock.try_lock().is_ok() && path.metadata()?.ino() == metadata.ino() {
            let kept = keep_previous(folder);
            fs::rename(&path, folder.join(PREVIOUS))?;
            return kept;
        }
    }
    Ok(())
}

fn keep_previous(folder: &Path) -> io::Result<()> {
    let read = |name| files::read_optional(&folder.join(name)).map(Option::unwrap_or_default);
    let both = [read(OLDEST)?, read(PREVIOUS)?].concat();
    let both = String::from_utf8_lossy(&both);
    let mut room = FILE_LIMIT;
    let fits =
        |line: &&str| room.checked_sub(line.len() + 1).inspect(|left| room = *left).is_some();
    let newest_first = both.lines().rev().filter(|line| !line.contains(r#""event":"refused""#));
    let mut lines: Vec<&str> = newest_first.take_while(fits).collect();
    lines.reverse();
    files::replace(&folder.join(OLDEST), (lines.join("\n") + "\n").as_bytes(), 0o644, |_| Ok(()))
}

pub(crate) fn read(store: &Store) -> io::Result<Vec<Event>> {
    Ok(History::read(&store.root)?.events().collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::OwnerName;

    #[test]
    fn history_stays_bounded_and_refusals_push_out_only_refusals() {
        let dir = tempfile::tempdir().unwrap();
        let store = Store::open(dir.path().into()).unwrap();
        let uncordon = EventKind::Uncordoned { pool: "gpu".parse().unwrap(), id: None };
        let refusal = |n: usize| EventKind::Refused {
            who: OwnerName { owner: n.to_string(), name: None, user: None, verified: false },
            request: "gpu".into(),
            reason: "x".repeat(100_000),
            waited_seconds: 0.0,
        };
        record(&store, uncordon.clone());
        (0..200).for_each(|n| record(&store, refusal(n)));
        let events = read(&store).unwrap();
        assert!((42..=88).contains(&events.len()), "{}", events.len());
        assert_eq!((&events[0].kind, &events.last().unwrap().kind), (&uncordon, &refusal(199)));
    }
}
