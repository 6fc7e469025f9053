//! glibc's /etc/ld.so.cache. It comes from an image, so nothing in it is believed.
//!
//! The format is that of glibc's sysdeps/generic/dl-cache.h, in this machine's byte order.

use std::env::consts::ARCH;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::Result;

/// The largest cache that is read. A desktop's has a fiftieth of that.
pub(super) const MAX_BYTES: usize = 8 << 20;

const MAGIC: &[u8] = b"glibc-ld.so.cache1.1";
const HEADER: usize = 48;
const ENTRY: usize = 24;

/// Before glibc 2.32, a table in this format comes first. Every loader reads a file without it too.
const OLD_MAGIC: &[u8] = b"ld.so-1.7.0";
const OLD_HEADER: usize = 16;
const OLD_ENTRY: usize = 12;

const EXTENSION_MAGIC: u32 = 0xeaa4_2174;
const HWCAPS_SECTION: usize = 1;

#[derive(Debug, Default, PartialEq)]
pub(super) struct Cache<'a> {
    /// In the order of their names, the greatest first. The loader takes the first that suits it.
    entries: Vec<Entry<'a>>,
    /// The subfolders for newer processors, such as `x86-64-v3`, which entries refer to by position.
    hwcaps: Vec<&'a [u8]>,
}

#[derive(Debug, PartialEq)]
struct Entry<'a> {
    /// The architecture.
    flags: u32,
    name: &'a [u8],
    path: &'a [u8],
    /// The kernel and the processor that it needs.
    needs: [u8; 12],
}

/// Reads within bounds. Entries can share one long string, so strings are limited in their sum.
struct Reader<'a> {
    bytes: &'a [u8],
    budget: usize,
}

impl<'a> Reader<'a> {
    fn array<const N: usize>(&self, at: usize) -> Option<[u8; N]> {
        self.bytes.get(at..)?.first_chunk().copied()
    }

    fn number(&self, at: usize) -> Option<usize> {
        u32::from_ne_bytes(self.array(at)?).try_into().ok()
    }

    /// The string whose distance from `base` is the number at `at`.
    fn string(&mut self, base: usize, at: usize) -> Option<&'a [u8]> {
        let rest = self.bytes.get(base.checked_add(self.number(at)?)?..)?;
        let length = rest.iter().take(self.budget).position(|byte| *byte == 0)?;
        self.budget -= length + 1;
        Some(&rest[..length])
    }

    fn entry(&mut self, base: usize, at: usize, needs: [u8; 12]) -> Option<Entry<'a>> {
        let flags = u32::from_ne_bytes(self.array(at)?);
        Some(Entry {
            flags,
            name: self.string(base, at + 4)?,
            path: self.string(base, at + 8)?,
            needs,
        })
    }

    fn hwcaps(&mut self, base: usize) -> Option<Vec<&'a [u8]>> {
        let at = self.number(base + 32)?;
        (at != 0 && self.array(at)? == EXTENSION_MAGIC.to_ne_bytes()).then_some(())?;
        let mut sections = (0..self.number(at + 4)?.min(64)).map(|index| at + 8 + 16 * index);
        let section = sections.find(|at| self.number(*at) == Some(HWCAPS_SECTION))?;
        let (start, size) = (self.number(section + 8)?, self.number(section + 12)?);
        (0..size / 4).map(|index| self.string(base, start + 4 * index)).collect()
    }
}

impl<'a> Cache<'a> {
    /// `None` if it is damaged, or no cache.
    pub(super) fn parse(bytes: &'a [u8]) -> Option<Self> {
        let mut reader = Reader { bytes, budget: 2 * MAX_BYTES };
        let old = if bytes.starts_with(OLD_MAGIC) { Some(reader.number(12)?) } else { None };
        let old_end = old.map_or(0, |count| OLD_HEADER + OLD_ENTRY * count);
        let base = old_end.next_multiple_of(8);
        if !bytes.get(base..)?.starts_with(MAGIC) {
            let entry = |index| reader.entry(old_end, OLD_HEADER + OLD_ENTRY * index, [0; 12]);
            let entries = (0..old?).map(entry).collect::<Option<_>>()?;
            return Some(Self { entries, hwcaps: Vec::new() });
        }
        let places = (0..reader.number(base + MAGIC.len())?).map(|it| base + HEADER + ENTRY * it);
        let entries = places.map(|at| reader.entry(base, at, reader.array(at + 12)?));
        let entries = entries.collect::<Option<_>>()?;
        Some(Self { entries, hwcaps: reader.hwcaps(base).unwrap_or_default() })
    }

    /// Takes out the libraries in `folder`.
    pub(super) fn remove_folder(&mut self, folder: &Path) {
        let parent =
            |entry: &Entry<'a>| Path::new(std::ffi::OsStr::from_bytes(entry.path)).parent();
        self.entries.retain(|entry| parent(entry) != Some(folder));
    }

    /// Adds a library, ahead of all others of its name.
    pub(super) fn add(&mut self, path: &'a Path, is_32_bit: bool) {
        let flags = match (ARCH, is_32_bit) {
            ("aarch64", false) => 0x0a03,
            ("aarch64", true) => 0x0903,
            ("powerpc64", false) => 0x0503,
            (_, false) => 0x0303,
            (_, true) => 0x0003,
        };
        let name = path.file_name().unwrap_or_default().as_bytes();
        let at = self.entries.partition_point(|entry| order(entry.name).gt(order(name)));
        let path = path.as_os_str().as_bytes();
        self.entries.insert(at, Entry { flags, name, path, needs: [0; 12] });
    }

    pub(super) fn to_bytes(&self) -> Result<Vec<u8>> {
        let word = |number: usize| u32::try_from(number).map(u32::to_ne_bytes);
        let start = HEADER + ENTRY * self.entries.len();
        let (mut table, mut strings, mut hwcaps) = (Vec::new(), Vec::new(), Vec::new());
        let mut add = |text: &[u8]| {
            let at = word(start + strings.len());
            strings.extend(text.iter().chain(&[0]));
            at
        };
        for Entry { flags, name, path, needs } in &self.entries {
            table.extend([flags.to_ne_bytes(), add(name)?, add(path)?].as_flattened());
            table.extend(needs);
        }
        for name in &self.hwcaps {
            hwcaps.extend(add(name)?);
        }
        strings.resize(strings.len().next_multiple_of(4), 0);
        let extension = start + strings.len();
        let byte_order = [if cfg!(target_endian = "little") { 2 } else { 3 }, 0, 0, 0];
        let header =
            [word(self.entries.len())?, word(strings.len())?, byte_order, word(extension)?];
        let mut bytes = [MAGIC, header.as_flattened(), &[0; 12], &table, &strings].concat();
        bytes.extend(EXTENSION_MAGIC.to_ne_bytes());
        for number in [1, HWCAPS_SECTION, 0, extension + 24, hwcaps.len()] {
            bytes.extend(word(number)?);
        }
        bytes.extend(hwcaps);
        Ok(bytes)
    }
}

/// What the loader compares names by: a run of digits is a number, and above any other character.
fn order(name: &[u8]) -> impl Iterator<Item = (bool, u64)> {
    name.chunk_by(|a, b| a.is_ascii_digit() && b.is_ascii_digit()).map(|run| {
        let next =
            |sum: u64, digit: &u8| sum.saturating_mul(10).saturating_add((digit - b'0').into());
        if run[0].is_ascii_digit() {
            (true, run.iter().fold(0, next))
        } else {
            (false, run[0].into())
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample() -> Cache<'static> {
        let mut cache = Cache { hwcaps: vec![b"x86-64-v3"], ..Cache::default() };
        for path in ["/a/libz.so.9", "/a/libz.so.10", "/a/libza.so", "/a/libz3.so", "/b/libz.so.9"]
        {
            cache.add(path.as_ref(), false);
        }
        cache
    }

    #[test]
    fn names_are_ordered_by_number_and_the_latest_of_a_name_is_first() {
        let paths: Vec<_> = sample().entries.iter().map(|entry| entry.path).collect();
        let expected =
            ["/a/libz3.so", "/a/libza.so", "/a/libz.so.10", "/b/libz.so.9", "/a/libz.so.9"];
        assert_eq!(paths, expected.map(str::as_bytes));
    }

    #[test]
    fn a_cache_is_read_back_and_no_damage_to_it_panics() {
        let bytes = sample().to_bytes().unwrap();
        assert_eq!(Cache::parse(&bytes), Some(sample()));
        for at in 0..bytes.len() {
            let mut damaged = bytes.clone();
            damaged[at] = 0xff;
            for mut cache in [&bytes[..at], &damaged].into_iter().filter_map(Cache::parse) {
                cache.add("/b/libcuda.so.1".as_ref(), false);
                let written = cache.to_bytes().unwrap();
                assert_eq!(Cache::parse(&written), Some(cache));
            }
        }
    }

    #[test]
    fn entries_that_share_a_long_string_are_not_multiplied() {
        let mut bytes = [MAGIC, &1000_u32.to_ne_bytes(), &[0; 24]].concat();
        let at = u32::try_from(HEADER + ENTRY * 1000).unwrap().to_ne_bytes();
        bytes.extend([[0; 4], at, at, [0; 4], [0; 4], [0; 4]].as_flattened().repeat(1000));
        bytes.extend([&vec![b'a'; 1 << 20][..], &[0]].concat());
        assert_eq!(Cache::parse(&bytes), None);
    }

    #[test]
    fn fuzz_ld_cache() {
        let numbers = [1_u32, 3, 0, 2].map(u32::to_ne_bytes).concat();
        let old = [OLD_MAGIC, b"\0", &numbers, b"a\0/a\0\0\0\0"].concat();
        devlease_fuzz::seeds([sample().to_bytes().unwrap(), old]).bytes(|bytes| {
            let Some(mut cache) = Cache::parse(bytes) else { return false };
            cache.remove_folder("/b".as_ref());
            cache.add("/b/libcuda.so.1".as_ref(), false);
            let written = cache.to_bytes().unwrap();
            assert!(written.len() > MAX_BYTES || Cache::parse(&written) == Some(cache));
            true
        });
    }
}
