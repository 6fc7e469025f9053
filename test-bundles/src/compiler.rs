//! Builds the stand-ins that are written in C.

use std::fs;
use std::process::Command;

use crate::Run;

/// What the C compiler makes of `source`.
pub fn compiled(source: &str, options: &[&str]) -> Vec<u8> {
    let folder = tempfile::tempdir().expect("a temporary folder");
    let output = folder.path().join("output");
    Command::new("cc").args(["-xc", "-", "-o"]).arg(&output).args(options).input(source).ok();
    fs::read(output).expect("the compiler's output")
}
