//! What `top` shows. On a wide screen each row has its bar of the timeline beside it. On a narrow
//! one the bars come below.

use std::time::SystemTime;

use allocator_lib::{DeviceState, DeviceStatus, LeaseStatus, Status, age};
use anstyle::Effects;
use anyhow::Result;
use ratatui::Frame;
use ratatui::crossterm::event::KeyCode;
use ratatui::layout::{Constraint, Layout};
use ratatui::style::{Color, Modifier, Style};
use ratatui::text::{Line, Span};
use ratatui::widgets::Paragraph;

use super::timeline::{self, Bar, HOURS, Timeline};
use crate::cli::output::{BAD, BOLD, DIM, GOOD, WARNING, colour_of};
use crate::cli::status::tables;
use crate::cli::status::words::{self, Holders, label, moment};
use crate::cli::table::{Cell, Table};

/// From this width on, the timeline is beside the tables.
const WIDE: usize = 160;
/// A sweep of hundreds must not push all else off the screen.
const MOST_WAITERS: usize = 10;
/// The width of a holder's name, and of what stands in front of a timeline that is by itself.
const NAME_WIDTH: usize = 20;

type Row = Vec<Cell>;

pub(super) struct View {
    status: Status,
    /// Why the status is not the latest.
    error: Option<String>,
    /// The index in [`HOURS`], once a key has chosen one.
    zoom: Option<usize>,
    scrolled: usize,
    height: usize,
}

/// A table, and for each of its rows a name and its time.
struct Section {
    title: String,
    table: Table,
    bars: Vec<(String, Option<Bar>)>,
}

impl View {
    pub(super) fn new(status: Status) -> Self {
        Self { status, error: None, zoom: None, scrolled: 0, height: 0 }
    }

    pub(super) fn update(&mut self, look: Result<Status>) {
        self.error = look.map(|status| self.status = status).err().map(|it| format!("{it:#}"));
    }

    pub(super) fn press(&mut self, key: KeyCode) {
        let scroll = |by: isize| self.scrolled.saturating_add_signed(by);
        match key {
            KeyCode::Down | KeyCode::Char('j') => self.scrolled = scroll(1),
            KeyCode::Up | KeyCode::Char('k') => self.scrolled = scroll(-1),
            KeyCode::PageDown | KeyCode::Char(' ') => {
                self.scrolled = scroll(self.height.cast_signed())
            }
            KeyCode::PageUp => self.scrolled = scroll(-self.height.cast_signed()),
            KeyCode::Home => self.scrolled = 0,
            KeyCode::End => self.scrolled = usize::MAX,
            KeyCode::Char('+' | '=') => self.zoom = Some(self.zoom().saturating_sub(1)),
            KeyCode::Char('-') => self.zoom = Some((self.zoom() + 1).min(HOURS.len() - 1)),
            _ => {}
        }
    }

    pub(super) fn draw(&mut self, frame: &mut Frame<'_>) {
        let parts = [Constraint::Length(1), Constraint::Fill(1), Constraint::Length(1)];
        let [top, middle, bottom] = Layout::vertical(parts).areas(frame.area());
        let rows = self.rows(middle.width.into());
        self.height = middle.height.into();
        self.scrolled = self.scrolled.min(rows.len().saturating_sub(self.height));
        let below = rows.len().saturating_sub(self.scrolled + self.height);
        let shown: Vec<_> =
            rows.into_iter().skip(self.scrolled).take(self.height).map(line).collect();
        frame.render_widget(line(self.summary()), top);
        frame.render_widget(Paragraph::new(shown), middle);
        frame.render_widget(line(self.footer(below)), bottom);
    }

    pub(super) fn as_text(&self, width: usize) -> String {
        let rows = [self.summary()].into_iter().chain(self.rows(width));
        let text =
            |row: Row| row.iter().map(Cell::to_string).collect::<String>().trim_end().to_owned();
        rows.map(text).collect::<Vec<_>>().join("\n")
    }

    fn summary(&self) -> Row {
        let mut row = vec![
            Cell::styled("devlease", BOLD),
            Cell::new(format_args!("  {}", moment(SystemTime::now()))),
        ];
        for (pool, devices) in words::by_pool(&self.status) {
            let free = devices.iter().filter(|device| device.state == DeviceState::Free).count();
            row.push(match pool.error {
                Some(_) => Cell::styled(format_args!("  {}: unusable", pool.name), BAD),
                None => {
                    Cell::new(format_args!("  {}: {free} of {} free", pool.name, devices.len()))
                }
            });
        }
        row.push(Cell::new(format_args!("  {} waiting", self.status.waiting.len())));
        row
    }

    fn footer(&self, below: usize) -> Row {
        let more = (below > 0).then(|| Cell::styled(format_args!("↓ {below} more  "), WARNING));
        let mut keys = format!("q quit  ↑↓ scroll  +- zoom ({}h)", HOURS[self.zoom()]);
        if words::has_unverified(&self.status) {
            keys += "  ? unverified user";
        }
        let rest = self.error.as_ref().map_or(Cell::styled(keys, DIM), |it| Cell::styled(it, BAD));
        more.into_iter().chain([rest]).collect()
    }

    fn zoom(&self) -> usize {
        let Status { leases, waiting, bookings, .. } = &self.status;
        let bars = (leases.iter().map(Bar::of_lease))
            .chain(waiting.iter().take(MOST_WAITERS).filter_map(Bar::of_waiter))
            .chain(bookings.iter().map(Bar::of_booking));
        self.zoom.unwrap_or_else(|| timeline::fitting(bars, SystemTime::now()))
    }

    fn rows(&self, width: usize) -> Vec<Row> {
        let is_wide = width >= WIDE;
        let (for_tables, for_names) =
            if is_wide { (width * 3 / 4, width * 3 / 4) } else { (width, NAME_WIDTH) };
        let (now, hours) = (SystemTime::now(), HOURS[self.zoom()]);
        let timeline = Timeline { now, hours, width: width.saturating_sub(for_names + 1) };
        let (mut rows, mut below) = (Vec::new(), Vec::new());
        for Section { title, table, bars } in sections(&self.status) {
            // Notes are cut at the edge, so they get some room first.
            let room = for_tables.saturating_sub(if is_wide { 32 } else { 16 });
            let table = table.within(Some(room), &["MODEL", "AGE", "USED", "POWER", "MEMORY"]);
            let mut lines = table.lines().into_iter();
            rows.push(Row::new());
            rows.extend((!title.is_empty()).then(|| vec![Cell::styled(title, BOLD)]));
            let axis = is_wide.then(|| timeline.axis());
            rows.push(beside(lines.next().unwrap_or_default(), for_tables, axis));
            for (cells, (name, bar)) in lines.zip(bars) {
                let bar = bar.map(|bar| timeline.draw(bar));
                rows.push(beside(cells, for_tables, bar.clone().filter(|_| is_wide)));
                below.extend(bar.map(|bar| beside(vec![Cell::new(name)], for_names, Some(bar))));
            }
        }
        if !below.is_empty() {
            rows.push(Row::new());
            if !is_wide {
                rows.push(beside(
                    vec![Cell::styled("Ahead", BOLD)],
                    for_names,
                    Some(timeline.axis()),
                ));
                rows.extend(below);
            }
            rows.push([vec![Cell::new(" ".repeat(for_names + 1))], timeline::legend()].concat());
        }
        rows
    }
}

/// Those that have rows.
fn sections(status: &Status) -> Vec<Section> {
    let first = &status.waiting[..status.waiting.len().min(MOST_WAITERS)];
    let name = |(index, it): (usize, &allocator_lib::WaiterStatus)| {
        (format!("#{} {}", index + 1, it.name.as_ref().unwrap_or(&it.owner)), Bar::of_waiter(it))
    };
    let queue = Section {
        title: match status.waiting.len() {
            all if all > first.len() => format!("Queue: the first {} of {all}", first.len()),
            _ => "Queue".into(),
        },
        table: tables::queue(first),
        bars: first.iter().enumerate().map(name).collect(),
    };
    let bookings = Section {
        title: "Bookings".into(),
        table: tables::bookings(status),
        bars: status
            .bookings
            .iter()
            .map(|it| (it.name.to_string(), Some(Bar::of_booking(it))))
            .collect(),
    };
    [devices(status), queue, bookings].into_iter().filter(|it| !it.bars.is_empty()).collect()
}

/// A row for each holder of each device, and one for a device that has none.
fn devices(status: &Status) -> Section {
    let mut table = Table::new([
        "DEVICE", "MODEL", "BUSY", "MEMORY", "POWER", "HOLDER", "USER", "AGE", "UNTIL", "USED",
        "NOTE",
    ]);
    let (holders, mut bars) = (Holders::new(status), Vec::new());
    for device in &status.devices {
        let (leases, note) = (holders.of(device), words::device_note(device));
        let mut own = vec![
            Cell::new(label(device)),
            Cell::maybe(device.model.as_ref()),
            gauge(device),
            Cell::maybe(words::memory(device)),
            Cell::maybe(words::power(device)),
        ];
        if leases.is_empty() {
            own.push(Cell::styled(device.state, colour_of(device.state)));
            own.extend(vec![Cell::default(); 4]);
            table.row(own.drain(..).chain([Cell::styled(&note, WARNING)]));
            bars.push((String::new(), None));
        }
        for lease in leases {
            table.row(own.iter_mut().map(std::mem::take).chain(of_lease(lease, &note)));
            bars.push((format!("{} {}", label(device), name(lease)), Some(Bar::of_lease(lease))));
        }
    }
    Section { title: String::new(), table, bars }
}

fn of_lease(lease: &LeaseStatus, of_device: &str) -> [Cell; 6] {
    let note = match words::lease_note(lease) {
        own if of_device.is_empty() => own,
        own => Cell::styled(format!("{of_device}; {}", own.text).trim_end_matches("; "), WARNING),
    };
    let mut holder = Cell::new(name(lease));
    holder.cut(NAME_WIDTH);
    [
        holder,
        words::user(&lease.user, lease.verified),
        Cell::new(age(lease.since)),
        Cell::maybe(lease.until.map(moment)),
        Cell::maybe(words::used([lease])),
        note,
    ]
}

fn name(lease: &LeaseStatus) -> String {
    lease.name.clone().unwrap_or_else(|| words::holder(lease).to_string())
}

/// `▇▇▇▁▁  60%`
fn gauge(device: &DeviceStatus) -> Cell {
    let Some(busy) = device.busy else { return Cell::default() };
    let bar: String = (0..5).map(|it| if busy * 5.0 > f64::from(it) { '▇' } else { '▁' }).collect();
    Cell::styled(
        format_args!("{bar} {:>4}", words::percent(busy)),
        if busy > 0.0 { GOOD } else { DIM },
    )
}

/// The cells, cut or filled to `width`, and then a part of the timeline.
fn beside(mut cells: Row, width: usize, right: Option<Cell>) -> Row {
    let mut left = width;
    cells.retain_mut(|cell| {
        let fits = left > 0 && (cell.width() <= left || !cell.text.trim().is_empty());
        cell.cut(left);
        left -= if fits { cell.width().min(left) } else { 0 };
        fits
    });
    cells.extend(right.into_iter().flat_map(|it| [Cell::new(" ".repeat(left + 1)), it]));
    cells
}

fn line(row: Row) -> Line<'static> {
    let span = |Cell { text, style }| {
        let has = |effect, modifier| {
            if style.get_effects().contains(effect) { modifier } else { Modifier::empty() }
        };
        let plain = Style::new()
            .add_modifier(has(Effects::BOLD, Modifier::BOLD) | has(Effects::DIMMED, Modifier::DIM));
        match style.get_fg_color() {
            Some(anstyle::Color::Ansi(colour)) => {
                Span::styled(text, plain.fg(Color::Indexed(colour as u8)))
            }
            _ => Span::styled(text, plain),
        }
    };
    row.into_iter().map(span).collect()
}
