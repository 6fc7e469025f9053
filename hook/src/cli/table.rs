//! Tables in the manner of kubectl: aligned columns, capital headings and no rules.

use std::fmt::{self, Display};

use allocator_lib::printable;
use anstyle::Style;
use unicode_width::UnicodeWidthStr;

use super::output::{BOLD, PLAIN};

/// The spaces between columns.
const GAP: usize = 2;
/// No column is cut to less than this.
const NARROWEST: usize = 12;

/// One value. Whatever it is made from, it stays on one line and can't drive the terminal.
#[derive(Clone, Default)]
pub(super) struct Cell {
    pub(super) text: String,
    pub(super) style: Style,
}

impl Cell {
    pub(super) fn new(text: impl Display) -> Self {
        Self::styled(text, PLAIN)
    }

    pub(super) fn styled(text: impl Display, style: Style) -> Self {
        Self { text: printable(&text.to_string()), style }
    }

    /// An empty cell for `None`.
    pub(super) fn maybe(text: Option<impl Display>) -> Self {
        text.map(Self::new).unwrap_or_default()
    }

    pub(super) fn width(&self) -> usize {
        self.text.width()
    }

    /// Ends it with `…` if it is wider than `width`.
    pub(super) fn cut(&mut self, width: usize) {
        if self.width() > width {
            self.text = self.text.chars().take(width).collect();
            while self.width() >= width && self.text.pop().is_some() {}
            self.text.push('…');
        }
    }

    /// Its words, on lines of at most `width` unless one word is wider.
    fn wrapped(&self, width: usize) -> Vec<Self> {
        let mut lines: Vec<Self> = Vec::new();
        for word in self.text.split(' ') {
            match lines.last_mut().filter(|line| line.width() + 1 + word.width() <= width) {
                Some(line) => line.text.extend([" ", word]),
                None => lines.push(Self { text: word.to_owned(), style: self.style }),
            }
        }
        lines
    }
}

impl Display for Cell {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let style = if self.text.is_empty() { PLAIN } else { self.style };
        write!(f, "{style}{}{style:#}", self.text)
    }
}

/// Rows under headings. A column that is empty in every row is left out, and so is the line of
/// headings if they are all empty. Printed, it has no final line break.
pub(super) struct Table {
    headings: Vec<Cell>,
    rows: Vec<Vec<Cell>>,
    /// The room for each column's cells. Wider ones are cut.
    room: Vec<usize>,
    width: Option<usize>,
}

impl Table {
    pub(super) fn new(headings: impl IntoIterator<Item = impl Display>) -> Self {
        let headings = Vec::from_iter(headings.into_iter().map(|it| Cell::styled(it, BOLD)));
        Self { room: vec![0; headings.len()], headings, rows: Vec::new(), width: None }
    }

    /// Adds a row. Cells that it lacks at the end are empty.
    pub(super) fn row(&mut self, cells: impl IntoIterator<Item = Cell>) {
        let cells = cells.into_iter().chain(std::iter::repeat_with(Cell::default));
        let cells = Vec::from_iter(cells.take(self.headings.len()));
        self.make_room(&cells);
        self.rows.push(cells);
    }

    /// Widens the columns for a row that is not kept, but given to [`text`](Self::text).
    pub(super) fn make_room(&mut self, row: &[Cell]) {
        self.room.iter_mut().zip(row).for_each(|(room, cell)| *room = cell.width().max(*room));
    }

    /// Makes it at most `width` wide, if there is a limit: by leaving out the `spare` columns, then by
    /// cutting the widest. What doesn't fit of the last column goes under its row.
    pub(super) fn within(mut self, width: Option<usize>, spare: &[&str]) -> Self {
        let Some(width) = width else { return self };
        let (last, mut spare) = (self.headings.len() - 1, spare.iter());
        loop {
            let columns = || self.columns().filter(|(index, _)| *index != last);
            let taken: usize = columns().map(|(_, width)| width + GAP).sum();
            let excess = taken.saturating_sub(width + GAP);
            let can_be_cut = |(index, width): &(usize, usize)| {
                *width > self.headings[*index].width().max(NARROWEST)
            };
            let widest = columns().filter(can_be_cut).max_by_key(|(_, width)| *width);
            match (excess, spare.next(), widest) {
                (0, ..) | (_, None, None) => return Self { width: Some(width), ..self },
                (_, Some(name), _) => {
                    let index = self.headings.iter().position(|heading| heading.text == *name);
                    index.into_iter().for_each(|index| self.room[index] = 0);
                }
                (_, None, Some((index, widest))) => self.room[index] = widest - 1,
            }
        }
    }

    /// The headings and then the rows, each cell with the spaces that follow it.
    pub(super) fn lines(&self) -> Vec<Vec<Cell>> {
        [&self.headings].into_iter().chain(&self.rows).map(|row| self.spaced(row)).collect()
    }

    /// The headings and then `rows`, as they are printed.
    pub(super) fn text(
        &self,
        rows: impl IntoIterator<Item = impl AsRef<[Cell]>>,
    ) -> impl Iterator<Item = String> {
        let headings = Some(self.fitted(&self.headings).0).filter(|line| !line.is_empty());
        headings.into_iter().chain(rows.into_iter().map(|row| {
            let (mut text, below) = self.fitted(row.as_ref());
            let width = self.width.unwrap_or(usize::MAX).saturating_sub(2 * GAP);
            let parts = below.iter().flat_map(|cell| cell.wrapped(width));
            text.extend(parts.map(|part| format!("\n{:1$}{part}", "", 2 * GAP)));
            text
        }))
    }

    /// A row's line, and its last cell if that doesn't fit on it.
    fn fitted(&self, row: &[Cell]) -> (String, Option<Cell>) {
        let mut cells = self.spaced(row);
        while cells.pop_if(|cell| cell.text.trim().is_empty()).is_some() {}
        let is_too_wide = self.width.is_some_and(|most| most < cells.iter().map(Cell::width).sum());
        let below = cells.pop_if(|_| is_too_wide);
        (cells.iter().map(Cell::to_string).collect::<String>().trim_end().to_owned(), below)
    }

    fn spaced(&self, row: &[Cell]) -> Vec<Cell> {
        let cells = |(index, width): (usize, usize)| {
            let mut cell = row[index].clone();
            cell.cut(width);
            let gap = Cell { text: " ".repeat(width + GAP - cell.width()), style: PLAIN };
            [cell, gap]
        };
        self.columns().flat_map(cells).collect()
    }

    /// Each column that is shown, and its width.
    fn columns(&self) -> impl Iterator<Item = (usize, usize)> {
        let shown = self.room.iter().enumerate().filter(|(_, room)| **room > 0);
        shown.map(|(index, room)| (index, self.headings[index].width().max(*room)))
    }
}

impl Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&Vec::from_iter(self.text(&self.rows)).join("\n"))
    }
}
