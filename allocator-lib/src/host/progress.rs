//! What a loader prints, as lines for the person who waits for it.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::model::printable;

/// Of a longer line, only this many bytes are shown.
const MAX_LINE: usize = 200;

/// The lines that are shown of one stream, besides one in each [`INTERVAL`].
const MAX_LINES: usize = 100;

/// How often a line is shown that the tool keeps redrawing, as a progress bar is.
const INTERVAL: Duration = Duration::from_secs(1);

/// Hears how a load goes, a printable line at a time. It must not block, or the load would.
#[derive(Clone)]
pub struct Progress(Arc<dyn Fn(&str) + Send + Sync>);

impl Progress {
    /// One that calls `listener`.
    pub fn new(listener: impl Fn(&str) + Send + Sync + 'static) -> Self {
        Self(Arc::new(listener))
    }

    /// Passes `line` on.
    pub fn tell(&self, line: &str) {
        (self.0)(line);
    }

    /// One whose lines begin with `subject`.
    pub(crate) fn about(&self, subject: impl fmt::Display) -> Self {
        let (all, subject) = (self.clone(), subject.to_string());
        Self::new(move |line| all.tell(&format!("{subject}: {line}")))
    }
}

impl fmt::Debug for Progress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Progress")
    }
}

/// Cuts one stream of a tool into lines, and passes on as many as a person can read.
pub(crate) struct Lines {
    progress: Progress,
    unfinished: Vec<u8>,
    last_shown: String,
    shown: usize,
    /// When the last of those was shown that wait for an interval.
    ticked: Option<Instant>,
}

impl Lines {
    pub(crate) fn new(progress: Progress) -> Self {
        Self { progress, unfinished: Vec::new(), last_shown: String::new(), shown: 0, ticked: None }
    }

    pub(crate) fn add(&mut self, bytes: &[u8]) {
        for (at, byte) in bytes.iter().enumerate() {
            match byte {
                b'\r' if bytes.get(at + 1) == Some(&b'\n') => {}
                b'\r' | b'\n' => {
                    self.show(*byte == b'\n');
                    self.unfinished.clear();
                }
                _ if self.unfinished.len() < MAX_LINE => self.unfinished.push(*byte),
                _ => {}
            }
        }
    }

    /// The tool is silent, so the line that it has begun says what it is doing.
    pub(crate) fn pause(&mut self) {
        self.show(false);
    }

    fn show(&mut self, is_final: bool) {
        let must_wait = !is_final || self.shown >= MAX_LINES;
        if must_wait && self.ticked.is_some_and(|it| it.elapsed() < INTERVAL) {
            return;
        }
        let line = printable(without_styles(&String::from_utf8_lossy(&self.unfinished)).trim());
        if !line.is_empty() && line != self.last_shown {
            self.progress.tell(&line);
            self.ticked = must_wait.then(Instant::now).or(self.ticked);
            (self.last_shown, self.shown) = (line, self.shown + 1);
        }
    }
}

/// `text` with spaces for its tabs, and without the sequences that colour it or move the cursor.
pub(super) fn without_styles(text: &str) -> String {
    let mut parts = text.split("\x1b[");
    let first = parts.next();
    let rest = parts.filter_map(|part| Some(part.split_once(|c| ('@'..='~').contains(&c))?.1));
    first.into_iter().chain(rest).collect::<String>().replace('\t', " ")
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    fn shown(chunks: &[&[u8]]) -> Vec<String> {
        let (sender, receiver) = mpsc::channel();
        let mut lines = Lines::new(Progress::new(move |line| _ = sender.send(line.to_owned())));
        chunks.iter().for_each(|chunk| lines.add(chunk));
        receiver.try_iter().collect()
    }

    #[test]
    fn lines_lose_their_colours_and_cannot_steer_the_terminal() {
        let printed: [&[u8]; 2] = [b"Parse \x1b[32mDO", b"NE\x1b[0m\r\n\n\x1b]0;title\x07\n"];
        assert_eq!(shown(&printed), ["Parse DONE", r"\u{1b}]0;title\u{7}"]);
    }

    #[test]
    fn a_bar_or_a_flood_is_thinned_out() {
        let bar: String = (1..=1000).map(|done| format!("\rLoad: {done}")).collect();
        let lines = shown(&[bar.as_bytes(), b"\n"]);
        assert!(lines.len() < 100, "{lines:?}");
        assert_eq!((&*lines[0], &**lines.last().unwrap()), ("Load: 1", "Load: 1000"));
        assert!(shown(&[bar.replace('\r', "\n").as_bytes()]).len() < 2 * MAX_LINES);
    }

    #[test]
    fn fuzz_progress_lines() {
        devlease_fuzz::seeds(["\x1b[32mLoad:\t10%\x1b[0m\r20%\r\nDone\n"]).bytes(|bytes| {
            let mut lines =
                Lines::new(Progress::new(|line| assert!(!line.contains(char::is_control))));
            bytes.chunks(7).for_each(|part| lines.add(part));
            lines.shown > 0
        });
    }
}
