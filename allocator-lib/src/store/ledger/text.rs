//! The ledger's text, which is one JSON object and can be read and written in parts.
//!
//! ```text
//! {"index":{…},
//! "version":2,…,"leases":[A,B,C],"waiting":[…]}
//! ```
//!
//! The index has the length of every part, so those that concern an operation are parsed, and the
//! others copied. A file that it doesn't fit, as after an edit, is read whole.

use std::fs::{File, Metadata};
use std::io::{self, BufRead, BufReader, Write};
use std::mem::take;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use super::focus::Focus;
use super::index::{Entry, Index};
use crate::host::fence::Held;
use crate::model::{Lease, LeaseId, Ledger, Waiter};

const BEFORE_INDEX: &[u8] = br#"{"index":"#;
const AFTER_INDEX: &[u8] = b",\n";
const NO_LEASES: &[u8] = br#""leases":[],"waiting":[]}"#;
const BEFORE_LEASES: &[u8] = br#""leases":["#;
const BEFORE_QUEUE: &[u8] = br#"],"waiting":"#;
const END: &[u8] = b"}";

/// The parts of a ledger that have not been read. Its file is replaced, and so never changes.
pub(in crate::store) struct Unread {
    file: File,
    pub(super) index: Index,
    /// From the first lease's text to the end of the last one's.
    leases: Range<u64>,
    /// Those that have been read, each with its place among all.
    read: Vec<(usize, LeaseId)>,
}

/// A lease in its place.
enum Part<'a> {
    Read(usize),
    Unread(Entry<'a>, Range<u64>),
}

impl Unread {
    pub(super) fn open(path: &Path) -> Option<Self> {
        let (file, mut line) = (File::open(path).ok()?, Vec::new());
        BufReader::new(&file).read_until(b'\n', &mut line).ok()?;
        let text = line.strip_prefix(BEFORE_INDEX)?.strip_suffix(AFTER_INDEX)?;
        let index = Index::parse(text)?;
        let [before, after] = index.around;
        let start = before.checked_add(line.len() as u64)?;
        let end = file.metadata().ok()?.len().checked_sub(after)?;
        let last = index.entries().try_fold(start, |at, it| at.checked_add(it.length() + 1))?;
        (end + u64::from(last > start) == last).then_some(Self {
            file,
            index,
            leases: start..end,
            read: Vec::new(),
        })
    }

    /// Whether its file is still the one at `path`. While it is open, no other can get its number.
    pub(super) fn is_at(&self, path: &Path) -> bool {
        let identity = |file: io::Result<Metadata>| file.ok().map(|it| (it.dev(), it.ino()));
        identity(path.metadata()).is_some_and(|it| Some(it) == identity(self.file.metadata()))
    }

    /// The ledger without the queue, and without the ordinary leases that are outside `focus`.
    pub(super) fn read(&mut self, focus: &Focus) -> Option<Ledger> {
        let mut text = b"{".to_vec();
        self.append(self.leases.start - self.index.around[0]..self.leases.start, &mut text).ok()?;
        let chosen = self.entries().enumerate().filter(|(_, (entry, _))| focus.includes(*entry));
        let (places, ranges): (Vec<_>, Vec<_>) = chosen.map(|(at, (_, range))| (at, range)).unzip();
        self.append_list(ranges, &mut text).ok()?;
        text.extend([BEFORE_QUEUE, b"[]", END].concat());
        let ledger: Ledger = serde_json::from_str(str::from_utf8(&text).ok()?).ok()?;
        self.read = places.into_iter().zip(ledger.leases.iter().map(|it| it.id.clone())).collect();
        Some(ledger)
    }

    /// Whether the ledger lacks anything.
    pub(in crate::store) fn has_any(&self) -> bool {
        self.has_queue() || self.index.entries().count() > self.read.len()
    }

    /// Adds all that is unread to `ledger`, which may have been changed.
    pub(in crate::store) fn add_to(&self, ledger: &mut Ledger) -> io::Result<()> {
        let (mut list, mut queue) = (b"[".to_vec(), Vec::new());
        let parts = Vec::from_iter(self.parts(&ledger.leases));
        self.append_list(parts.iter().filter_map(Part::range), &mut list)?;
        list.push(b']');
        self.append(self.queue(), &mut queue)?;
        let mut unread = serde_json::from_slice::<Vec<Lease>>(&list)?.into_iter();
        ledger.waiting = serde_json::from_slice::<Vec<Waiter>>(&queue)?;
        let is_read = Vec::from_iter(parts.iter().map(|part| matches!(part, Part::Read(_))));
        let mut read = take(&mut ledger.leases).into_iter();
        let next = |is_read| if is_read { read.next() } else { unread.next() };
        ledger.leases = is_read.into_iter().filter_map(next).collect();
        Ok(())
    }

    /// What the unread leases hold.
    pub(in crate::store) fn held(&self) -> impl Iterator<Item = Held<'_>> {
        let entries = self.parts(&[]).filter_map(|part| match part {
            Part::Unread(entry, _) => Some(entry),
            Part::Read(_) => None,
        });
        entries.flat_map(Entry::held)
    }

    fn has_queue(&self) -> bool {
        self.queue().end - self.queue().start > 2
    }

    fn queue(&self) -> Range<u64> {
        let end = self.leases.end + self.index.around[1];
        self.leases.end + BEFORE_QUEUE.len() as u64..end.saturating_sub(END.len() as u64)
    }

    fn entries(&self) -> impl Iterator<Item = (Entry<'_>, Range<u64>)> {
        self.index.entries().scan(self.leases.start, |next, entry| {
            let range = *next..*next + entry.length();
            *next = range.end + 1;
            Some((entry, range))
        })
    }

    /// The unread leases and `leases` in their order. A ledger only drops leases, and adds at its end.
    fn parts<'a>(&'a self, leases: &'a [Lease]) -> impl Iterator<Item = Part<'a>> {
        let (mut read, mut next) = (self.read.iter().peekable(), 0);
        let mut entries = self.entries().enumerate();
        std::iter::from_fn(move || {
            for (place, (entry, range)) in entries.by_ref() {
                match read.next_if(|(at, _)| *at == place) {
                    None => return Some(Part::Unread(entry, range)),
                    Some((_, id)) if leases.get(next).is_some_and(|it| it.id == *id) => break,
                    Some(_) => {}
                }
            }
            next += 1;
            (next <= leases.len()).then(|| Part::Read(next - 1))
        })
    }

    /// Appends the leases at `ranges`, with commas between them.
    fn append_list(
        &self,
        ranges: impl IntoIterator<Item = Range<u64>>,
        text: &mut Vec<u8>,
    ) -> io::Result<()> {
        let mut runs = Vec::new();
        ranges.into_iter().for_each(|range| extend_runs(&mut runs, Piece::Copied(range)));
        for (count, run) in runs.into_iter().enumerate() {
            text.extend((count > 0).then_some(b','));
            if let Piece::Copied(range) = run {
                self.append(range, text)?;
            }
        }
        Ok(())
    }

    fn append(&self, range: Range<u64>, text: &mut Vec<u8>) -> io::Result<()> {
        let length = usize::try_from(range.end.saturating_sub(range.start));
        let start = text.len();
        text.resize(start + length.map_err(io::Error::other)?, 0);
        self.file.read_exact_at(&mut text[start..], range.start)
    }

    /// Not by `io::copy`, which has some file systems write the ledger to disk to share its blocks.
    fn copy(&self, range: Range<u64>, to: &mut impl Write) -> io::Result<()> {
        const STEP: u16 = 32 << 10;
        let length =
            |start| u16::try_from(range.end.saturating_sub(start)).unwrap_or(STEP).min(STEP);
        let mut buffer = vec![0; length(range.start).into()];
        for start in range.clone().step_by(STEP.into()) {
            let bytes = &mut buffer[..length(start).into()];
            self.file.read_exact_at(bytes, start)?;
            to.write_all(bytes)?;
        }
        Ok(())
    }
}

impl Part<'_> {
    fn range(&self) -> Option<Range<u64>> {
        match self {
            Self::Unread(_, range) => Some(range.clone()),
            Self::Read(_) => None,
        }
    }
}

/// Some text of a new ledger.
enum Piece {
    New(Vec<u8>),
    Copied(Range<u64>),
}

/// Leases that follow each other in the old file are taken from it in one piece, with their comma.
fn extend_runs(runs: &mut Vec<Piece>, piece: Piece) {
    match (runs.last_mut(), piece) {
        (Some(Piece::Copied(last)), Piece::Copied(next)) if last.end + 1 == next.start => {
            last.end = next.end;
        }
        (_, piece) => runs.push(piece),
    }
}

/// Writes `ledger`, with what is `unread` of it.
pub(super) fn write(
    ledger: &mut Ledger,
    unread: Option<&Unread>,
    to: &mut impl Write,
) -> io::Result<()> {
    let (leases, waiting) = (take(&mut ledger.leases), take(&mut ledger.waiting));
    let rest = serde_json::to_vec(ledger);
    (ledger.leases, ledger.waiting) = (leases, waiting);
    let rest = rest?;
    let rest = rest[1..].strip_suffix(NO_LEASES).expect("the leases and the queue come last");

    let mut index = Index::of_queue(&ledger.waiting);
    unread.inspect(|it| index.make_room_for(&it.index));
    let mut pieces = Vec::new();
    let alone = (0..ledger.leases.len()).filter(|_| unread.is_none()).map(Part::Read);
    for part in unread.into_iter().flat_map(|it| it.parts(&ledger.leases)).chain(alone) {
        match part {
            Part::Read(position) => {
                let text = serde_json::to_vec(&ledger.leases[position])?;
                index.add(&ledger.leases[position], text.len());
                pieces.push(Piece::New(text));
            }
            Part::Unread(entry, range) => {
                index.carry_over(entry);
                extend_runs(&mut pieces, Piece::Copied(range));
            }
        }
    }
    let (queue, length) = match unread {
        Some(unread) => {
            index.wanted.clone_from(&unread.index.wanted);
            (Piece::Copied(unread.queue()), unread.index.around[1])
        }
        None => {
            let text = serde_json::to_vec(&ledger.waiting)?;
            let length = BEFORE_QUEUE.len() + text.len() + END.len();
            (Piece::New(text), length as u64)
        }
    };
    index.around = [(rest.len() + BEFORE_LEASES.len()) as u64, length];

    let put = |piece, to: &mut _| match piece {
        Piece::New(text) => Write::write_all(to, &text),
        Piece::Copied(range) => unread.map_or(Ok(()), |unread| unread.copy(range, to)),
    };
    to.write_all(BEFORE_INDEX)?;
    index.write(to)?;
    to.write_all(&[AFTER_INDEX, rest, BEFORE_LEASES].concat())?;
    for (count, piece) in pieces.into_iter().enumerate() {
        to.write_all(if count > 0 { b"," } else { b"" })?;
        put(piece, to)?;
    }
    to.write_all(BEFORE_QUEUE)?;
    put(queue, to)?;
    to.write_all(END)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lease(id: &str, owner: &str, state: &str) -> serde_json::Value {
        let device = serde_json::json!({ "pool": "cam", "id": owner, "numbers": [["c", 60, 0]] });
        serde_json::json!({
            "id": id.repeat(32), "state": state, "request": "cam", "devices": [device],
            "owner": { "kind": "container", "id": owner, "life": {} }, "since": "2026-01-01T00:00:00Z",
        })
    }

    /// Whatever can be read in part is written out again with an index that fits.
    #[test]
    fn fuzz_ledger_in_parts() {
        let leases = [("1", "a", "active"), ("2", "b", "active"), ("3", "c", "reserved")];
        let leases = leases.map(|(id, owner, state)| lease(id, owner, state));
        let leases = serde_json::from_value(leases.into()).unwrap();
        let mut seed = Vec::new();
        write(&mut Ledger { leases, ..Ledger::default() }, None, &mut seed).unwrap();
        let again = tempfile::NamedTempFile::new().unwrap();
        devlease_fuzz::seeds([seed]).file(|path| {
            let Some(mut unread) = Unread::open(path) else { return false };
            let Some(mut ledger) = unread.read(&Focus::name("b")) else { return false };
            let mut text = Vec::new();
            if write(&mut ledger, Some(&unread), &mut text).is_ok() {
                std::fs::write(again.path(), text).unwrap();
                assert!(Unread::open(again.path()).is_some());
            }
            unread.held().for_each(drop);
            unread.add_to(&mut ledger).is_ok()
        });
    }
}
