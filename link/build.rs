//! The build script of every package that has a program: links it so that it starts quickly.
//!
//! Unlike `.cargo/config.toml`, a build script also counts for `cargo install --git`. It can't ask for
//! `crt-static`, and so arranges the same with the linker's arguments.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

/// The shared libraries that Rust links, and the archives that take their place.
const LIBRARIES: [(&str, &str); 7] = [
    ("gcc_s", "libgcc_eh.a libgcc.a"),
    ("c", "libc.a libgcc_eh.a libgcc.a"),
    ("m", "libm.a"),
    ("dl", "libdl.a"),
    ("pthread", "libpthread.a"),
    ("rt", "librt.a"),
    ("util", "libutil.a"),
];

/// The functions, and members of the C library, that a container's start runs. `scripts/hot-code` writes the list.
const HOT_CODE: &str = include_str!("hot-code");

fn main() -> io::Result<()> {
    // Without such a line, Cargo would run this again at each change in the package.
    println!("cargo::rerun-if-env-changed=RUSTC_LINKER");
    let out = PathBuf::from(variable("OUT_DIR"));
    if variable("CARGO_CFG_TARGET_ENV") == "gnu" {
        link_statically(&out)?;
    }
    if variable("PROFILE") == "release" && reads_scripts() {
        gather_hot_code(&out)?;
    }
    Ok(())
}

/// The dynamic loader would cost more than all of devlease's own work, and a static program runs on
/// older distributions too. It stays position-independent.
fn link_statically(out: &Path) -> io::Result<()> {
    let has = |file| compiler(&[&format!("-print-file-name={file}")]).starts_with('/');
    if !["libc.a", "rcrt1.o"].into_iter().all(has) {
        println!("cargo::warning=the programs will start more quickly with glibc-static installed");
        // Cargo takes a missing file for a changed one, and so has the next build look again.
        println!("cargo::rerun-if-changed={}", out.join("libc.a").display());
        return Ok(());
    }
    for (name, archives) in LIBRARIES {
        fs::write(out.join(format!("lib{name}.so")), format!("GROUP({archives})\n"))?;
    }
    link_with(&format!("-L{}", out.display()));
    link_with("-static-pie");
    // An older C library would not apply packed relocations.
    let macros = compiler(&["-E", "-dM", "-include", "features.h", "-xc", "/dev/null"]);
    let minor = macros.lines().find_map(|line| line.strip_prefix("#define __GLIBC_MINOR__ "));
    if minor.and_then(|minor| minor.parse().ok()) >= Some(36) {
        link_with("-Wl,-z,pack-relative-relocs");
    }
    Ok(())
}

/// A start pays for each part of the program that it touches, so its code is put side by side.
/// A name that has gone from the program matches nothing, and one that the list lacks costs a page fault.
fn gather_hot_code(out: &Path) -> io::Result<()> {
    let sections = |name: &str| match name.ends_with(".o") {
        true => format!("*.a:{name}(.text .text.*)\n"),
        false => format!("*(.text.{name} .text.unlikely.{name})\n"),
    };
    let sections = String::from_iter(HOT_CODE.lines().map(sections));
    let script = out.join("hot-code.ld");
    fs::write(
        &script,
        format!("SECTIONS {{ .text.hot : {{\n{sections}}} }} INSERT BEFORE .text;\n"),
    )?;
    link_with(&format!("-T{}", script.display()));
    Ok(())
}

/// GNU ld and lld do. mold and gold lack the commands.
fn reads_scripts() -> bool {
    let choices = variable("CARGO_ENCODED_RUSTFLAGS") + &variable("RUSTC_LINKER");
    !["mold", "gold"].iter().any(|name| choices.contains(name))
}

fn link_with(argument: &str) {
    println!("cargo::rustc-link-arg-bins={argument}");
}

/// What the C compiler that links the programs prints.
fn compiler(args: &[&str]) -> String {
    let program = env::var_os("RUSTC_LINKER").unwrap_or("cc".into());
    let output = Command::new(program).args(args).output().map(|output| output.stdout);
    String::from_utf8_lossy(&output.unwrap_or_default()).into_owned()
}

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_default()
}
