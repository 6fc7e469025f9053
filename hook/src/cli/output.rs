//! Printing. Colour reaches only a terminal, and only without `NO_COLOR`.

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use allocator_lib::DeviceState;
use anstyle::{AnsiColor, Style};
use anyhow::{Context, Result};
use serde::Serialize;

pub(super) const PLAIN: Style = Style::new();
pub(super) const BOLD: Style = Style::new().bold();
pub(super) const DIM: Style = Style::new().dimmed();
pub(super) const GOOD: Style = AnsiColor::Green.on_default();
pub(super) const BUSY: Style = AnsiColor::Cyan.on_default();
pub(super) const WARNING: Style = AnsiColor::Yellow.on_default();
pub(super) const BAD: Style = AnsiColor::Red.on_default();

/// The colour in which a device's state is shown.
pub(super) fn colour_of(state: DeviceState) -> Style {
    match state {
        DeviceState::Free => GOOD,
        DeviceState::Leased | DeviceState::Shared | DeviceState::Kept => BUSY,
        DeviceState::Releasing | DeviceState::Cordoned | DeviceState::Occupied => WARNING,
        _ => BAD,
    }
}

/// Prints `text`, which may have styles in it, and a line break.
pub(super) fn say(text: impl Display) -> Result<()> {
    write_raw(&for_stdout(format!("{text}\n")))
}

/// Like [`say`], for more lines than should be in memory at once.
pub(super) fn say_each(lines: impl IntoIterator<Item = String>) -> Result<()> {
    let mut lines = lines.into_iter().peekable();
    while lines.peek().is_some() {
        say(Vec::from_iter(lines.by_ref().take(256)).join("\n"))?;
    }
    Ok(())
}

/// `text` with its styles if stdout wants colour, and otherwise without.
pub(super) fn for_stdout(text: String) -> String {
    match anstream::AutoStream::choice(&io::stdout()) {
        anstream::ColorChoice::Never => anstream::adapter::strip_str(&text).to_string(),
        _ => text,
    }
}

/// How many columns text for people should keep to: those of `COLUMNS`, or else the terminal's.
pub(super) fn width() -> Option<usize> {
    let of_terminal = || Some(rustix::termios::tcgetwinsize(io::stdout()).ok()?.ws_col.into());
    let asked = std::env::var("COLUMNS").ok().and_then(|text| text.trim().parse().ok());
    asked.or_else(of_terminal).filter(|width| *width > 0)
}

/// Prints what `--json` asks for.
pub(super) fn json(value: &impl Serialize) -> Result<()> {
    let mut stdout = io::BufWriter::with_capacity(1 << 16, io::stdout());
    let written = serde_json::to_writer_pretty(&mut stdout, value).map_err(io::Error::from);
    let written = written.and_then(|()| writeln!(stdout)).and_then(|()| stdout.flush());
    written.context("cannot write the output")
}

/// Prints `text` byte for byte.
pub(super) fn write_raw(text: &str) -> Result<()> {
    let mut stdout = io::stdout();
    let written = stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush());
    written.context("cannot write the output")
}

/// Prints an error and its causes to stderr.
pub(super) fn complain(error: &anyhow::Error) {
    let mut causes = error.chain().filter_map(|cause| cause.downcast_ref::<io::Error>());
    let needs_root = causes.any(|cause| cause.kind() == io::ErrorKind::PermissionDenied)
        && !rustix::process::geteuid().is_root();
    let advice = if needs_root { ". Run as root" } else { "" };
    let _ = writeln!(anstream::stderr(), "{BAD}devlease:{BAD:#} {error:#}{advice}");
}

/// Does `work` for every item, and goes on past errors. Any of them makes the result a failure.
pub(super) fn for_each<T>(
    items: impl IntoIterator<Item = T>,
    work: impl FnMut(T) -> Result<()>,
) -> ExitCode {
    let failures = items.into_iter().map(work).filter_map(Result::err).inspect(complain).count();
    exit_code(failures == 0)
}

pub(super) fn exit_code(success: bool) -> ExitCode {
    if success { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// `1 device`, `2 devices`.
pub(super) fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// The items, with commas between them.
pub(super) fn listed(items: impl IntoIterator<Item = impl Display>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}
