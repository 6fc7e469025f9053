//! The text of one configuration file, and places in it.

use std::fmt;
use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags, makedev};

/// The largest file that is read. The most devices that a pool may have take a tenth of it.
const MAX_FILE_BYTES: u64 = 4 << 20;

/// The text of one file.
#[derive(PartialEq)]
pub struct Document {
    /// Where it was read.
    pub path: PathBuf,
    /// What it holds.
    pub text: String,
    /// The user that the file belongs to.
    pub owner: u32,
}

/// A position in a file. It prints as `FILE:LINE`.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    pub(crate) document: &'a Document,
    pub(crate) line: u32,
}

impl fmt::Display for Place<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.document.path.display(), self.line)
    }
}

impl Document {
    /// A file that was not read from disk.
    pub fn new(path: &Path, text: String) -> Self {
        Self { path: path.to_owned(), text, owner: 0 }
    }

    /// Reads a file, up to a limit of size.
    pub fn read(path: &Path) -> io::Result<Self> {
        refuse_odd(&fs::metadata(path)?)?;
        // The flags and the second look are for a file that is swapped meanwhile.
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
        let metadata = file.metadata()?;
        refuse_odd(&metadata)?;
        let room = metadata.len().min(MAX_FILE_BYTES) + 1;
        let mut bytes = Vec::with_capacity(room.try_into().unwrap_or_default());
        if file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_FILE_BYTES {
            let limit = bytesize::ByteSize(MAX_FILE_BYTES);
            return Err(io::Error::other(format!("it is larger than the limit of {limit}")));
        }
        Ok(Self { owner: metadata.uid(), ..Self::new(path, decode(bytes)?) })
    }

    pub(crate) fn place(&self, line: u32) -> Place<'_> {
        Place { document: self, line }
    }
}

/// Every start reads the configuration. A pipe would hang it, a terminal would stop it or lose its
/// input, and other devices act on being opened. A link to /dev/null is how a file is switched off.
fn refuse_odd(metadata: &Metadata) -> io::Result<()> {
    let what = match metadata.file_type() {
        kind if kind.is_file() => return Ok(()),
        kind if kind.is_char_device() && metadata.rdev() == makedev(1, 3) => return Ok(()),
        kind if kind.is_dir() => "a folder",
        kind if kind.is_fifo() => "a pipe",
        kind if kind.is_socket() => "a socket",
        _ => "a device",
    };
    Err(io::Error::other(format!("it is {what}, and each start must read it: use a file")))
}

fn decode(bytes: Vec<u8>) -> io::Result<String> {
    if bytes.starts_with(b"\xff\xfe") || bytes.starts_with(b"\xfe\xff") {
        return Err(io::Error::other("it is saved as UTF-16: save it as UTF-8"));
    }
    String::from_utf8(bytes).map_err(|error| {
        let valid = &error.as_bytes()[..error.utf8_error().valid_up_to()];
        let line = valid.split(|byte| *byte == b'\n').count();
        io::Error::other(format!("line {line} is not UTF-8: save the file in that encoding"))
    })
}
