//! Collections that allocate nothing for a device of which there is little to say.
//!
//! Every start is a new process, where memory that is touched costs more than the work done in it.

use std::ops::{Deref, DerefMut, Index, IndexMut};

/// A list that seldom has more than one item.
#[derive(Clone)]
pub(super) enum Few<T> {
    One([T; 1]),
    Any(Vec<T>),
}

impl<T> Default for Few<T> {
    fn default() -> Self {
        Self::Any(Vec::new())
    }
}

impl<T: Copy> Few<T> {
    pub(super) fn push(&mut self, item: T) {
        match self {
            Self::One([first]) => *self = Self::Any(vec![*first, item]),
            Self::Any(items) if items.is_empty() => *self = Self::One([item]),
            Self::Any(items) => items.push(item),
        }
    }
}

impl<T> Deref for Few<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        match self {
            Self::One(item) => item,
            Self::Any(items) => items,
        }
    }
}

impl<T> DerefMut for Few<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        match self {
            Self::One(item) => item,
            Self::Any(items) => items,
        }
    }
}

/// A value for each position, which is the default until it is written to.
#[derive(Default)]
pub(crate) struct Sparse<T> {
    written: Vec<Option<Box<T>>>,
    blank: T,
}

impl<T> Sparse<T> {
    /// Those that have been written to, each after its position.
    pub(super) fn written(&self) -> impl Iterator<Item = (usize, &T)> {
        self.written.iter().enumerate().filter_map(|(at, it)| Some((at, it.as_deref()?)))
    }
}

impl<T> Index<usize> for Sparse<T> {
    type Output = T;

    fn index(&self, position: usize) -> &T {
        self.written.get(position).and_then(Option::as_deref).unwrap_or(&self.blank)
    }
}

impl<T: Default> IndexMut<usize> for Sparse<T> {
    fn index_mut(&mut self, position: usize) -> &mut T {
        if self.written.len() <= position {
            self.written.resize_with(position + 1, || None);
        }
        self.written[position].get_or_insert_default()
    }
}
