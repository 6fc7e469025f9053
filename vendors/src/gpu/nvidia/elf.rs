//! Reads a library's headers. It may be an image's, so no size in it is believed.

use std::fs::File;
use std::ops::Range;

use object::elf::{DT_SONAME, FileHeader32, FileHeader64};
use object::read::elf::{FileHeader, SectionHeader, SectionTable};
use object::{Endianness, ReadCache, ReadRef};

/// The most that is read in one piece, of files that can have a hundred megabytes.
const MAX_READ: u64 = 4 << 20;
const MAX_SECTIONS: usize = 1024;

pub(super) struct Library {
    /// The name that it is loaded by.
    pub(super) soname: String,
    pub(super) is_32_bit: bool,
}

/// What `file` is, if it is a library.
pub(super) fn library(file: File, file_name: &str) -> Option<Library> {
    let data = Limited(&ReadCache::new(file));
    let (soname, is_32_bit) = match sections::<FileHeader64<_>>(data) {
        Some(found) => (soname(found, data), false),
        None => (soname(sections::<FileHeader32<_>>(data)?, data), true),
    };
    let is_plain = |name: &&str| name.contains(".so") && name.len() < 256 && !name.contains('/');
    Some(Library { soname: soname.filter(is_plain).unwrap_or(file_name).to_owned(), is_32_bit })
}

/// The contents of the first note in a 64-bit library's `section`.
pub(super) fn note(file: File, section: &str) -> Option<Vec<u8>> {
    let data = Limited(&ReadCache::new(file));
    let (table, endian) = sections::<FileHeader64<_>>(data)?;
    let (_, header) = table.section_by_name(endian, section.as_bytes())?;
    Some(header.notes(endian, data).ok()??.next().ok()??.desc().to_vec())
}

type Sections<'a, Elf> = (SectionTable<'a, Elf, Limited<'a>>, Endianness);

fn sections<Elf: FileHeader<Endian = Endianness>>(data: Limited<'_>) -> Option<Sections<'_, Elf>> {
    let header = Elf::parse(data).ok()?;
    let endian = header.endian().ok()?;
    let table = header.sections(endian, data).ok()?;
    (table.len() <= MAX_SECTIONS).then_some((table, endian))
}

fn soname<'a, Elf: FileHeader<Endian = Endianness>>(
    (sections, endian): Sections<'a, Elf>,
    data: Limited<'a>,
) -> Option<&'a str> {
    let table = sections.dynamic_table(endian, data).ok()?;
    let entry = table.iter().find(|entry| entry.tag == DT_SONAME)?;
    str::from_utf8(table.string(entry).ok()?).ok()
}

#[derive(Clone, Copy)]
struct Limited<'a>(&'a ReadCache<File>);

impl<'a> ReadRef<'a> for Limited<'a> {
    fn len(self) -> Result<u64, ()> {
        self.0.len()
    }

    fn read_bytes_at(self, offset: u64, size: u64) -> Result<&'a [u8], ()> {
        if size <= MAX_READ { self.0.read_bytes_at(offset, size) } else { Err(()) }
    }

    fn read_bytes_at_until(self, range: Range<u64>, delimiter: u8) -> Result<&'a [u8], ()> {
        self.0.read_bytes_at_until(range, delimiter)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_driver_library() {
        // This program is a 64-bit ELF file, and its first bytes are the header of one.
        let mut wide = [0; 64];
        std::io::Read::read_exact(&mut File::open("/proc/self/exe").unwrap(), &mut wide).unwrap();
        wide[40..48].fill(0);
        let narrow = test_bundles::samples::elf(&[(".dynamic", &[0; 16]), (".note", &[0; 16])]);
        devlease_fuzz::seeds([&wide[..], &narrow]).file(|path| {
            note(File::open(path).unwrap(), ".note");
            let found = library(File::open(path).unwrap(), "libcuda.so.1");
            found.inspect(|it| assert!(!it.soname.contains('/'))).is_some()
        });
    }
}
