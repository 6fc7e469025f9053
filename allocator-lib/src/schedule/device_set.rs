//! A set of one pool's devices, a bit for each, so that those which stand alike are dealt with at once.

use std::ops::{BitAnd, BitOr, Sub};

const WORD: usize = u64::BITS as usize;

/// Positions in a pool.
#[derive(Debug, Clone, Default)]
pub(crate) struct DeviceSet(Vec<u64>);

impl DeviceSet {
    /// Every device of a pool of this size.
    pub(super) fn all(size: usize) -> Self {
        let mut words = vec![u64::MAX; size / WORD];
        words.push((1 << (size % WORD)) - 1);
        Self(words)
    }

    pub(super) fn insert(&mut self, position: usize) {
        if self.0.len() <= position / WORD {
            self.0.resize(position / WORD + 1, 0);
        }
        self.0[position / WORD] |= 1 << (position % WORD);
    }

    pub(super) fn remove(&mut self, position: usize) {
        if let Some(word) = self.0.get_mut(position / WORD) {
            *word &= !(1 << (position % WORD));
        }
    }

    pub(crate) fn contains(&self, position: usize) -> bool {
        self.word(position / WORD) & (1 << (position % WORD)) != 0
    }

    pub(crate) fn len(&self) -> usize {
        self.0.iter().map(|word| word.count_ones() as usize).sum()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.iter().all(|word| *word == 0)
    }

    /// In ascending order.
    pub(crate) fn iter(&self) -> Positions {
        self.clone().into_iter()
    }

    fn word(&self, index: usize) -> u64 {
        self.0.get(index).copied().unwrap_or(0)
    }

    fn combine(mut self, other: &Self, each: impl Fn(u64, u64) -> u64) -> Self {
        for (index, word) in self.0.iter_mut().enumerate() {
            *word = each(*word, other.word(index));
        }
        self
    }
}

impl BitAnd<&Self> for DeviceSet {
    type Output = Self;

    fn bitand(self, other: &Self) -> Self {
        self.combine(other, |ours, theirs| ours & theirs)
    }
}

impl BitOr<&Self> for DeviceSet {
    type Output = Self;

    fn bitor(mut self, other: &Self) -> Self {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        self.combine(other, |ours, theirs| ours | theirs)
    }
}

impl Sub<&Self> for DeviceSet {
    type Output = Self;

    fn sub(self, other: &Self) -> Self {
        self.combine(other, |ours, theirs| ours & !theirs)
    }
}

impl Extend<usize> for DeviceSet {
    fn extend<I: IntoIterator<Item = usize>>(&mut self, positions: I) {
        positions.into_iter().for_each(|position| self.insert(position));
    }
}

impl FromIterator<usize> for DeviceSet {
    fn from_iter<I: IntoIterator<Item = usize>>(positions: I) -> Self {
        let mut set = Self::default();
        set.extend(positions);
        set
    }
}

impl IntoIterator for DeviceSet {
    type Item = usize;
    type IntoIter = Positions;

    fn into_iter(self) -> Positions {
        Positions { words: self.0, index: 0 }
    }
}

/// The members of a set, in ascending order.
pub(crate) struct Positions {
    words: Vec<u64>,
    index: usize,
}

impl Iterator for Positions {
    type Item = usize;

    fn next(&mut self) -> Option<usize> {
        while *self.words.get(self.index)? == 0 {
            self.index += 1;
        }
        let word = &mut self.words[self.index];
        let lowest = word.trailing_zeros() as usize;
        *word &= *word - 1;
        Some(self.index * WORD + lowest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sets_of_different_lengths_combine_across_words() {
        let members = |set: DeviceSet| Vec::from_iter(set);
        let (short, long) = (DeviceSet::from_iter([0, 63]), DeviceSet::from_iter([63, 64, 200]));
        assert_eq!(members(short.clone() | &long), [0, 63, 64, 200]);
        assert_eq!(members(long.clone() & &short), [63]);
        assert_eq!(members(long.clone() - &short), [64, 200]);
        assert_eq!(members(short - &long), [0]);
        for size in [0, 1, 63, 64, 65, 128] {
            assert_eq!(members(DeviceSet::all(size)), Vec::from_iter(0..size));
        }
    }
}
