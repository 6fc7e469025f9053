//! Where the running kernel keeps the members of its structs, by its own description of them.
//!
//! The format is that of <https://docs.kernel.org/bpf/btf.html>. The file has megabytes, so it is read
//! a page at a time, and only as far as the types that are asked for.

use std::cell::RefCell;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};

const FILE: &str = "/sys/kernel/btf/vmlinux";
const MAGIC: u16 = 0xeb9f;

const POINTER: u32 = 2;
const STRUCT: u32 = 4;
const UNION: u32 = 5;
/// Kinds that stand for another type: a typedef, `volatile`, `const`, `restrict` and a tag.
const ALIASES: [u32; 5] = [8, 9, 10, 11, 18];

/// The size of a type's fixed part, and that of a member.
const RECORD: u64 = 12;

/// The most that sysfs gives in one read.
const PAGE: u16 = 4096;

/// How many types one member's search may pass through. In a damaged file they can form a circle.
const MAX_STEPS: u32 = 1000;

pub(crate) struct Types {
    file: File,
    /// The page that was read last, with its place.
    page: RefCell<(u64, Vec<u8>)>,
    /// Where the types end, and where their names begin.
    end: u64,
    strings: u64,
    /// Where each type starts, as far as they have been walked. Ids count from 1.
    starts: RefCell<Vec<u64>>,
}

/// A struct or a union, by where it starts.
#[derive(Clone, Copy)]
pub(crate) struct Type(u64);

impl Types {
    pub(crate) fn of_kernel() -> Result<Self> {
        let file = File::open(FILE)
            .with_context(|| format!("the kernel doesn't describe its types in {FILE}"))?;
        Self::of(file)
    }

    fn of(file: File) -> Result<Self> {
        let (page, starts) = Default::default();
        let mut types = Self { file, page, end: 0, strings: 0, starts };
        ensure!(types.has_at(0, &MAGIC.to_ne_bytes()), "{FILE} is not in the format BTF");
        let word =
            |at| types.word(at).map(u64::from).with_context(|| format!("cannot read {FILE}"));
        let (header, first, length, strings) = (word(4)?, word(8)?, word(12)?, word(16)?);
        (types.end, types.strings) = (header + first + length, header + strings);
        types.starts.get_mut().push(header + first);
        Ok(types)
    }

    pub(crate) fn named(&self, name: &str) -> Result<Type> {
        let is_it = |at: &u64| self.kind(*at) == Some(STRUCT) && self.is_named(*at, name);
        let found = (0..).map_while(|index| self.start(index)).find(is_it);
        found.map(Type).with_context(|| format!("the kernel has no struct {name}"))
    }

    /// The offset in `of` of a member such as `root.dentry`, and the type that it has or points to.
    pub(crate) fn member(&self, of: Type, path: &str) -> Result<(u32, Type)> {
        let step = |(offset, of): (u32, Type), name| {
            let (more, found) = self.find(of, name, &mut (0..MAX_STEPS))?;
            Some((offset.checked_add(more)?, found))
        };
        let found = path.split('.').try_fold((0, of), step);
        found.with_context(|| format!("the kernel's structs have no member {path}"))
    }

    fn find(&self, Type(at): Type, name: &str, steps: &mut Range<u32>) -> Option<(u32, Type)> {
        let count = if matches!(self.kind(at)?, STRUCT | UNION) { self.count(at)? } else { 0 };
        let members = (1..=count).map(|index| at + index * RECORD);
        members.take_while(|member| self.word(*member).is_some()).find_map(|member| {
            // The top byte may hold the size of a bit field.
            let offset = (self.word(member + 8)? & 0xff_ffff) / 8;
            let mut its_type = || self.resolve(self.word(member + 4)?, steps);
            if self.word(member)? == 0 {
                let (more, found) = self.find(its_type()?, name, steps)?;
                return Some((offset.checked_add(more)?, found));
            }
            Some((offset, self.is_named(member, name).then(its_type)??))
        })
    }

    fn resolve(&self, id: u32, steps: &mut Range<u32>) -> Option<Type> {
        steps.next()?;
        let at = self.start((id as usize).checked_sub(1)?)?;
        let is_indirect = self.kind(at).map(|kind| kind == POINTER || ALIASES.contains(&kind))?;
        if is_indirect { self.resolve(self.word(at + 8)?, steps) } else { Some(Type(at)) }
    }

    /// Where the type after `index` others starts. A kind from the future hides only those after it.
    fn start(&self, index: usize) -> Option<u64> {
        let mut starts = self.starts.borrow_mut();
        while starts.len() <= index {
            let last = *starts.last().filter(|last| **last < self.end)?;
            starts.push(last + self.size_at(last)?);
        }
        Some(starts[index]).filter(|at| *at < self.end)
    }

    fn size_at(&self, at: u64) -> Option<u64> {
        let more = match self.kind(at)? {
            2 | 7..=12 | 16 | 18 => 0,
            1 | 14 | 17 => 4,
            3 => 12,
            6 | 13 => 8 * self.count(at)?,
            4 | 5 | 15 | 19 => 12 * self.count(at)?,
            _ => return None,
        };
        Some(RECORD + more)
    }

    fn is_named(&self, at: u64, name: &str) -> bool {
        let name = [name.as_bytes(), b"\0"].concat();
        self.word(at).is_some_and(|place| self.has_at(self.strings + u64::from(place), &name))
    }

    fn has_at(&self, at: u64, bytes: &[u8]) -> bool {
        let mut found = vec![0; bytes.len()];
        self.file.read_exact_at(&mut found, at).is_ok() && found == bytes
    }

    fn kind(&self, at: u64) -> Option<u32> {
        Some(self.word(at + 4)? >> 24 & 0x7f)
    }

    fn count(&self, at: u64) -> Option<u64> {
        Some((self.word(at + 4)? & 0xff_ffff).into())
    }

    /// Words are aligned, and so lie within a page.
    fn word(&self, at: u64) -> Option<u32> {
        let (place, mut page) = (at - at % u64::from(PAGE), self.page.borrow_mut());
        if page.0 != place || page.1.is_empty() {
            let mut bytes = vec![0; PAGE.into()];
            let length = self.file.read_at(&mut bytes, place).ok()?;
            bytes.truncate(length);
            *page = (place, bytes);
        }
        Some(u32::from_ne_bytes(*page.1.get(usize::try_from(at - place).ok()?..)?.first_chunk()?))
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    /// `struct task { union { struct task *next; }; }`, as words.
    fn sample() -> Vec<u32> {
        let header = [MAGIC.into(), 24, 0, 60, 60, 11];
        let task = [1, STRUCT << 24 | 1, 8, 0, 2, 0];
        let union = [0, UNION << 24 | 1, 8, 6, 3, 0];
        [&header[..], &task, &union, &[0, POINTER << 24, 1]].concat()
    }

    fn bytes(words: Vec<u32>) -> Vec<u8> {
        words.into_iter().flat_map(u32::to_ne_bytes).chain(*b"\0task\0next\0").collect()
    }

    fn offset_in(file: File) -> Result<u32> {
        let types = Types::of(file)?;
        Ok(types.member(types.named("task")?, "next.next")?.0)
    }

    #[test]
    fn wild_numbers_and_types_that_contain_themselves_are_errors() {
        let (length, name, anonymous_type, pointer_target) = (1, 6, 10, 20);
        for (at, word) in
            [(length, u32::MAX), (name, u32::MAX), (anonymous_type, 1), (pointer_target, 3)]
        {
            let (mut words, mut file) = (sample(), tempfile::tempfile().unwrap());
            words[at] = word;
            file.write_all(&bytes(words)).unwrap();
            assert!(offset_in(file).is_err(), "word {at}");
        }
    }

    #[test]
    fn fuzz_btf() {
        devlease_fuzz::seeds([bytes(sample())])
            .file(|path| offset_in(File::open(path).unwrap()).is_ok());
    }
}
