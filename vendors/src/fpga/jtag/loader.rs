//! Runs openFPGALoader on one board, and finds out whether it did what it was told.
//!
//! Its exit status proves little. It ends with 0 after a file that it can't parse, after a
//! bitstream that most chips reject, and after a reset that it has no code for.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use allocator_lib::host::tool::{Output, Tool};
use allocator_lib::{Call, Ip, files};
use anyhow::{Context, Result, bail, ensure};
use tempfile::TempDir;

use super::chain::{Chip, Reset};
use crate::fpga::image;

/// The ends of the lines by which it tells of a failure. Gowin's driver only says `timeout`.
const FAILURES: [&str; 4] = ["FAIL", "Fail", "timeout", " done 0"];

/// The end of the line on a Xilinx part that has raised DONE, since version 0.13.
const DONE: &str = " done 1";

/// A Xilinx bitstream of nothing but padding. The loader can't send fewer than 100 bytes.
const PADDING: [u8; 1001] = [0xff; 1001];

/// Lattice's LSC_REFRESH, in SVF. It acts as the PROGRAMN pin does.
const REFRESH: &str = "SIR 8 TDI (79);\nRUNTEST 1000 TCK 1E-1 SEC;\nSTATE RESET;\n";

pub(super) struct Loader<'a> {
    call: &'a Call,
    program: PathBuf,
    /// The arguments that choose the probe and the chip.
    options: Vec<String>,
    scratch: TempDir,
}

impl<'a> Loader<'a> {
    pub(super) fn new(call: &'a Call, program: PathBuf, options: Vec<String>) -> Result<Self> {
        Ok(Self { call, program, options, scratch: image::scratch()? })
    }

    /// What it prints about the chips on the chain.
    pub(super) fn detect(&self) -> Result<String> {
        self.command().arg("--detect").run(self.call)
    }

    /// Loads `ip` into SRAM. Returns whether the chip confirmed that it took it.
    pub(super) fn load(&self, chip: &Chip, ip: &Ip) -> Result<bool> {
        chip.admit(ip)?;
        let output = if chip.takes_hex() {
            // Version 0.10 would send the text as it is, but every version sends raw bytes alike.
            self.write_sram("bin", &self.file("design.bin", &decode_hex(&ip.path)?)?)?
        } else {
            self.write_sram(&ip.format, &image::plain_path(ip, self.scratch.path())?)?
        };
        let output = succeeded(output)?;
        if chip.loader_checks() || says(&output, DONE) {
            return Ok(true);
        }
        chip.done_test().map_or(Ok(false), |svf| self.passes(&svf))
    }

    /// Takes the design off the chip. Returns whether this loader has a way to.
    pub(super) fn reset(&self, chip: &Chip) -> Result<bool> {
        let restart = || succeeded(self.command().arg("--reset").output(self.call)?);
        match chip.reset() {
            Reset::Restart => restart().map(|_| true),
            Reset::Refresh => Ok(says(&restart()?, "Refresh: DONE") || self.passes(REFRESH)?),
            Reset::Erase => {
                let output = self.write_sram("bin", &self.file("padding.bin", &PADDING)?)?;
                ensure!(!says(&output, DONE), "the chip still has a design after it was erased");
                output.success().map(|_| true)
            }
            Reset::None => Ok(false),
        }
    }

    /// Plays commands in SVF. Returns whether the loader played them to their end.
    fn passes(&self, svf: &str) -> Result<bool> {
        let play = self.command().args(["--file-type", "svf"]);
        let output = play.arg(self.file("commands.svf", svf.as_bytes())?).output(self.call)?;
        if output.stderr.contains("isn't the one expected") {
            bail!("the chip did not raise DONE: the file is damaged, or is for another part");
        }
        Ok(output.success()?.contains("end of SVF file"))
    }

    fn write_sram(&self, format: &str, file: &Path) -> Result<Output> {
        self.command().args(["--write-sram", "--file-type", format]).arg(file).output(self.call)
    }

    fn command(&self) -> Tool {
        Tool::new(&self.program).args(&self.options)
    }

    fn file(&self, name: &str, bytes: &[u8]) -> Result<PathBuf> {
        let path = self.scratch.path().join(name);
        files::create(&path, bytes, 0o600).with_context(|| format!("cannot write {name}"))?;
        Ok(path)
    }
}

/// The bytes of an Efinix bitstream, which has one on each line, in hexadecimal.
fn decode_hex(path: &Path) -> Result<Vec<u8>> {
    let file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
    let lines =
        BufReader::new(file).lines().filter(|line| !line.as_ref().is_ok_and(String::is_empty));
    let bytes = lines.map(|line| u8::from_str_radix(line.ok()?.trim(), 16).ok());
    let bytes = bytes.collect::<Option<_>>();
    bytes.context("it is no Efinix bitstream, which has a hexadecimal byte on each line")
}

fn succeeded(output: Output) -> Result<Output> {
    match output.status.success() && !FAILURES.iter().any(|end| says(&output, end)) {
        true => Ok(output),
        false => Err(output.failure()),
    }
}

/// Whether a line has this `end`.
fn says(output: &Output, end: &str) -> bool {
    output.stdout.lines().chain(output.stderr.lines()).any(|line| ends(line, end))
}

fn ends(line: &str, end: &str) -> bool {
    line.trim_end().trim_end_matches("\x1b[0m").ends_with(end)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_final_done_flag_counts() {
        let failed = |line| FAILURES.iter().any(|end| ends(line, end));
        assert!(failed("ir: 1 isc_done 0 isc_ena 0 init 1 done 0\n"));
        assert!(!failed("ir: 1 isc_done 0 isc_ena 0 init 1 done 1\n"));
        assert!(failed("Parse file \x1b[31mFAIL\x1b[0m\n"));
    }

    #[test]
    fn fuzz_efinix_hex() {
        devlease_fuzz::seeds(["56\r\n\n6e\n"]).file(|path| decode_hex(path).is_ok());
    }
}
