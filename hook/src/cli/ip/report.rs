//! A build and the cards that it fits, as a table's row, in full and as JSON.

use std::collections::BTreeMap;
use std::sync::Arc;

use allocator_lib::{Capabilities, DeviceRef, Inventory, IpId, Pool, printable};
use anstyle::Style;
use anyhow::Result;
use bytesize::ByteSize;
use devlease_ip::{Build, BuildState};
use serde::Serialize;

use crate::cli::Context;
use crate::cli::output::{self, BAD, BOLD, PLAIN, WARNING, listed};
use crate::cli::table::{Cell, Table};

/// The most cards that are named in one line.
const MOST: usize = 8;

/// The pools that can be programmed.
pub(in crate::cli) struct Cards(Vec<(Pool, Capabilities, Arc<Inventory>)>);

impl Cards {
    /// A pool that can't be discovered is complained of, and left out.
    pub(in crate::cli) fn find(context: &Context) -> Result<Self> {
        let allocator = context.allocator()?;
        let pools = allocator.pools().iter().filter_map(|pool| {
            let inventory =
                allocator.inventory(pool).map_err(|e| output::complain(&e.into())).ok()?;
            let capabilities = pool.vendor.capabilities(&inventory.facts);
            capabilities.programs.then(|| (pool.clone(), capabilities, inventory))
        });
        Ok(Self(pools.collect()))
    }

    pub(in crate::cli) fn pools(&self) -> impl Iterator<Item = &Pool> {
        self.0.iter().map(|(pool, ..)| pool)
    }

    pub(super) fn judge(&self, build: Build) -> Report {
        let (mut fits, mut misfits) = (Vec::new(), Vec::new());
        for (pool, capabilities, inventory) in &self.0 {
            for device in &inventory.devices {
                let card = DeviceRef { pool: pool.name.clone(), id: device.id.clone() };
                match build.fits(&*pool.vendor, capabilities, device) {
                    Ok(()) => fits.push(card),
                    Err(reason) => misfits.push(Misfit { card, reason }),
                }
            }
        }
        let Build { ip, url, size, state, .. } = build;
        let (state, error) = match state {
            BuildState::Ready => (State::Ready, None),
            BuildState::NotFetched => (State::NotFetched, None),
            BuildState::BadHeader(problem) => (State::Invalid, Some(problem)),
            BuildState::Unsigned(problem) => (State::Unsigned, Some(problem)),
            BuildState::Unreadable(problem) => (State::Unreadable, Some(problem)),
        };
        Report {
            name: ip.id,
            path: ip.path.to_string_lossy().into_owned(),
            url,
            format: ip.format,
            size,
            sha256: Some(ip.sha256).filter(|sha256| !sha256.is_empty()),
            digest: ip.digest,
            board: ip.board,
            identity: ip.identity,
            details: ip.details,
            state,
            error,
            fits,
            misfits,
        }
    }
}

#[derive(Serialize)]
pub(super) struct Report {
    name: IpId,
    path: String,
    url: Option<String>,
    format: String,
    size: Option<u64>,
    sha256: Option<String>,
    digest: Option<String>,
    board: Option<String>,
    identity: Option<String>,
    details: BTreeMap<String, String>,
    state: State,
    error: Option<String>,
    fits: Vec<DeviceRef>,
    misfits: Vec<Misfit>,
}

#[derive(Serialize, Clone, Copy)]
#[serde(rename_all = "snake_case")]
enum State {
    Ready,
    NotFetched,
    Invalid,
    Unsigned,
    Unreadable,
}

impl State {
    fn look(self) -> (&'static str, Style) {
        match self {
            Self::Ready => ("ready", PLAIN),
            Self::NotFetched => ("not fetched", WARNING),
            Self::Invalid => ("invalid", BAD),
            Self::Unsigned => ("unsigned", BAD),
            Self::Unreadable => ("unreadable", BAD),
        }
    }
}

#[derive(Serialize)]
struct Misfit {
    #[serde(flatten)]
    card: DeviceRef,
    reason: String,
}

impl Report {
    /// What is wrong with the file, if anything is.
    pub(super) fn complaint(&self) -> Option<String> {
        let place = self.url.as_ref().unwrap_or(&self.path);
        Some(printable(&format!("{place}: {}", self.error.as_ref()?)))
    }

    pub(super) fn fitting(&self) -> String {
        match self.fits.split_at_checked(MOST) {
            _ if self.fits.is_empty() => "no card here".to_owned(),
            Some((first, rest @ [_, ..])) => format!("{} and {} more", listed(first), rest.len()),
            _ => listed(&self.fits),
        }
    }

    pub(super) fn in_full(&self) -> String {
        let size = self.size.map(|size| ByteSize(size).to_string());
        let facts = [
            ("name", Some(self.name.to_string())),
            ("path", Some(self.path.clone()).filter(|path| !path.is_empty())),
            ("url", self.url.clone()),
            ("state", Some(self.state.look().0.to_owned())),
            ("size", size),
            ("sha256", self.sha256.clone()),
            ("digest", self.digest.clone()),
            ("board", self.board.clone()),
            ("identity", self.identity.clone()),
        ];
        let facts = facts.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?)));
        let fits = self.fits.iter().map(|card| (card.to_string(), "fits".to_owned()));
        let misfits = self.misfits.iter().filter(|_| self.error.is_none());
        let misfits = misfits.map(|it| (it.card.to_string(), format!("no: {}", it.reason)));
        let mut table = Table::new(["", ""]);
        for (key, value) in facts.chain(self.details.clone()).chain(fits).chain(misfits) {
            table.row([Cell::styled(key, BOLD), Cell::new(value)]);
        }
        table.to_string()
    }
}

/// A row for each, and below them what is wrong with any.
pub(super) fn table(reports: &[Report]) -> String {
    let mut table = Table::new(["NAME", "FORMAT", "BOARD", "SIZE", "STATE", "FITS"]);
    for report in reports {
        let (state, style) = report.state.look();
        let known = matches!(report.state, State::Ready) || !report.fits.is_empty();
        table.row([
            Cell::new(&report.name),
            Cell::maybe(Some(&report.format).filter(|format| !format.is_empty())),
            Cell::maybe(report.board.as_ref()),
            Cell::maybe(report.size.map(ByteSize)),
            Cell::styled(state, style),
            Cell::maybe(known.then(|| report.fitting())),
        ]);
    }
    let complaints: String =
        reports.iter().filter_map(Report::complaint).map(|text| format!("\n{text}")).collect();
    format!("{table}{}{complaints}", if complaints.is_empty() { "" } else { "\n" })
}

pub(super) fn json(reports: &[Report]) -> Result<()> {
    output::json(&BTreeMap::from([("files", reports)]))
}
