//! Makes a unit test a target for libFuzzer.
//!
//! A target is a test named `fuzz_…` beside its parser, which can so stay private. It gives some
//! seeds, and a check that panics at a fault and says whether the input was accepted. As an ordinary
//! test it runs only its seeds, which must all be accepted. `scripts/fuzz` builds the same tests
//! with coverage counters, and libFuzzer then takes over from the seeds.

mod libfuzzer;

use std::fs::{self, File};
use std::io::{Seek, Write};
use std::path::Path;

/// What stands between several texts in one input. No UTF-8 has it.
const SEPARATOR: u8 = 0xff;

/// The inputs that a search starts from.
#[must_use]
pub struct Seeds {
    own: Vec<Vec<u8>>,
    in_corpus: &'static [&'static str],
}

/// Starts a target from inputs that its parser accepts.
pub fn seeds(inputs: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Seeds {
    Seeds { own: inputs.into_iter().map(|it| it.as_ref().to_vec()).collect(), in_corpus: &[] }
}

/// A target for several texts at once.
pub fn texts<const N: usize>(seed: [&str; N], mut check: impl FnMut([&str; N]) -> bool) {
    seeds([seed.map(str::as_bytes).join(&SEPARATOR)]).bytes(|input| {
        let mut parts = input.splitn(N, |byte| *byte == SEPARATOR);
        let texts = seed.map(|_| String::from_utf8_lossy(parts.next().unwrap_or_default()));
        check(texts.each_ref().map(|text| &**text))
    });
}

/// A target for the contents of files at these paths. `check` gets the folder that they are under.
pub fn files<const N: usize>(seed: [(&str, &str); N], mut check: impl FnMut(&Path) -> bool) {
    let root = tempfile::tempdir().expect("a folder");
    let mut files = seed.map(|(name, _)| {
        let path = root.path().join(name.trim_start_matches('/'));
        fs::create_dir_all(path.parent().expect("a parent")).expect("make a folder");
        File::create(path).expect("make a file")
    });
    texts(seed.map(|(_, text)| text), |texts| {
        files.iter_mut().zip(texts).for_each(|(file, text)| fill(file, text.as_bytes()));
        check(root.path())
    });
}

impl Seeds {
    /// A search also starts from the files in these folders of `$DEVLEASE_CORPUS`, if that is set.
    pub fn and_corpus(self, in_corpus: &'static [&'static str]) -> Self {
        Self { in_corpus, ..self }
    }

    /// A target for any bytes.
    pub fn bytes(self, mut check: impl FnMut(&[u8]) -> bool) {
        for seed in &self.own {
            assert!(check(seed), "the seed {:?} is refused", String::from_utf8_lossy(seed));
        }
        #[allow(unexpected_cfgs, reason = "fuzz/instrument sets it")]
        if cfg!(fuzzing) {
            libfuzzer::search(&self.own, self.in_corpus, &mut check);
        }
    }

    /// A target for text.
    pub fn text(self, mut check: impl FnMut(&str) -> bool) {
        self.bytes(|bytes| check(&String::from_utf8_lossy(bytes)));
    }

    /// A target for a parser that reads a file.
    pub fn file(self, mut check: impl FnMut(&Path) -> bool) {
        let mut file = tempfile::NamedTempFile::new().expect("a file");
        self.bytes(|bytes| {
            fill(file.as_file_mut(), bytes);
            check(file.path())
        });
    }
}

fn fill(file: &mut File, bytes: &[u8]) {
    let written = file.rewind().and_then(|()| file.write_all(bytes));
    written.and_then(|()| file.set_len(bytes.len() as u64)).expect("write a file");
}
