//! Reads the history. Events take several times the room of their text, so they are parsed one by one.

use std::io;
use std::path::Path;
use std::time::SystemTime;

use serde::Deserialize;

use super::{CURRENT, OLDEST, PREVIOUS};
use crate::host::files;
use crate::model::Event;

/// What had happened when it was read, as far back as that is kept.
pub struct History([Vec<u8>; 3]);

#[derive(Deserialize)]
struct Stamp {
    #[serde(with = "humantime_serde")]
    time: SystemTime,
}

impl History {
    /// The history of the store in `state_dir`.
    pub fn read(state_dir: &Path) -> io::Result<Self> {
        let read =
            |name| files::read_optional(&state_dir.join(name)).map(Option::unwrap_or_default);
        Ok(Self([read(OLDEST)?, read(PREVIOUS)?, read(CURRENT)?]))
    }

    /// Its events, oldest first, without any line that a crash tore.
    pub fn events(&self) -> impl DoubleEndedIterator<Item = Event> {
        self.since(SystemTime::UNIX_EPOCH)
    }

    /// Those from `start` on. Of the others only the time is read.
    pub fn since(&self, start: SystemTime) -> impl DoubleEndedIterator<Item = Event> {
        let lines = self.0.iter().flat_map(|file| file.split(|byte| *byte == b'\n'));
        lines.filter_map(move |line| {
            let line = str::from_utf8(line).ok()?;
            let Stamp { time } = serde_json::from_str(line).ok()?;
            let kind = serde_json::from_str(Some(line).filter(|_| time >= start)?).ok()?;
            Some(Event { time, kind })
        })
    }
}
