//! Sets of CPUs or nodes, in the kernel's list format: see cpuset(7).

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use serde::Deserialize;

/// Kernels are built for at most 8,192 CPUs.
const MAX_ID: u32 = 8191;

/// A set of CPUs or nodes, written like `0-3,8`. It may be empty.
#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct IdList(pub(crate) BTreeSet<u32>);

/// Why a text is no list, and what to write instead.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct IdListError(String);

impl IdList {
    /// The ids, in ascending order.
    pub fn iter(&self) -> impl Iterator<Item = u32> {
        self.0.iter().copied()
    }

    /// The ids that `other` has too.
    pub fn intersection(&self, other: &Self) -> Self {
        Self(&self.0 & &other.0)
    }
}

impl FromIterator<u32> for IdList {
    fn from_iter<I: IntoIterator<Item = u32>>(ids: I) -> Self {
        Self(ids.into_iter().collect())
    }
}

impl FromStr for IdList {
    type Err = IdListError;

    fn from_str(text: &str) -> Result<Self, IdListError> {
        let id = |text: &str| text.trim().parse().ok().filter(|&id: &u32| id <= MAX_ID);
        let mut ranges = Vec::new();
        for item in text.split(',').map(str::trim).filter(|item| !item.is_empty()) {
            let (first, last) = item.split_once('-').unwrap_or((item, item));
            match (id(first), id(last)) {
                (Some(first), Some(last)) if first <= last => ranges.push((first, last)),
                _ => {
                    return Err(IdListError(format!(
                        "{item:?} is not a number up to {MAX_ID} or a rising range of them: \
                         write a list such as \"0-3,8\""
                    )));
                }
            }
        }
        // A container writes this, and may repeat a wide range: each id is visited only once.
        ranges.sort_unstable();
        let mut ids = BTreeSet::new();
        for (first, last) in ranges {
            let unseen = ids.last().map_or(first, |highest| first.max(highest + 1));
            ids.extend(unseen..=last);
        }
        Ok(Self(ids))
    }
}

impl TryFrom<String> for IdList {
    type Error = IdListError;

    fn try_from(text: String) -> Result<Self, IdListError> {
        text.parse()
    }
}

impl fmt::Display for IdList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ids: Vec<u32> = self.0.iter().copied().collect();
        let runs = ids.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
        f.pad(&runs.collect::<Vec<_>>().join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_may_overlap_and_repeat_in_any_order() {
        let list = |text: &str| text.parse::<IdList>().unwrap().to_string();
        assert_eq!(list("9,2-3,0-5,4-6,9,11"), "0-6,9,11");
        assert_eq!(list(&"0-8191,".repeat(10_000)), "0-8191");
    }

    #[test]
    fn fuzz_id_list() {
        devlease_fuzz::seeds(["0-3, 8,2-5\n"]).text(|text| {
            let Ok(list) = text.parse::<IdList>() else { return false };
            assert_eq!(list.to_string().parse(), Ok(list));
            true
        });
    }
}
