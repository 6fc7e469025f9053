//! Writes the man pages and shell completions, from the programs' own command lines.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::{Command, CommandFactory, Parser};
use clap_complete::Shell;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, bold, roman};

/// Writes man1/ and completions/ for the programs
#[derive(Parser)]
struct Args {
    /// The folder to write them into
    out: PathBuf,
    /// The date at the foot of each page
    date: String,
}

fn main() -> Result<()> {
    let Args { out, date } = Args::parse();
    let [pages, completions] = ["man1", "completions"].map(|name| out.join(name));
    for folder in [&pages, &completions] {
        fs::create_dir_all(folder)
            .with_context(|| format!("cannot create {}", folder.display()))?;
    }
    for program in [
        devlease::cli::Cli::command(),
        devlease::hooks::Cli::command(),
        devlease::wrapper::help(),
        devlease::engines::nri::Args::command(),
    ] {
        let mut program = program.disable_help_subcommand(true);
        program.build();
        write_pages(&program, &date, &pages)?;
    }
    // Nobody types the command lines of the others.
    for shell in [Shell::Bash, Shell::Fish, Shell::Zsh] {
        clap_complete::generate_to(
            shell,
            &mut devlease::cli::Cli::command(),
            "devlease",
            &completions,
        )
        .with_context(|| format!("cannot write the completions for {shell}"))?;
    }
    Ok(())
}

/// Writes the page of `command`, and those of the commands below it.
fn write_pages(command: &Command, date: &str, folder: &Path) -> Result<()> {
    // The usual rendering would run the lines of the examples together.
    let man = Man::new(command.clone().after_help(None).version(None))
        .date(date)
        .source(concat!("devlease ", env!("CARGO_PKG_VERSION")))
        .manual("devlease manual");
    let mut page = Vec::new();
    man.render(&mut page)?;
    page.extend(ending(command).to_roff().bytes());
    let path = folder.join(man.get_filename());
    fs::write(&path, page).with_context(|| format!("cannot write {}", path.display()))?;
    let mut below = command.get_subcommands().filter(|command| !command.is_hide_set());
    below.try_for_each(|command| write_pages(command, date, folder))
}

/// What follows the options in the command's help, and where to read on.
fn ending(command: &Command) -> Roff {
    let mut roff = Roff::new();
    let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
    let (notes, examples) = help.split_once("Examples:").unwrap_or((&help, ""));
    for (heading, text) in
        [("NOTES", notes.trim()), ("EXAMPLES", examples.trim_start_matches('\n'))]
    {
        if !text.is_empty() {
            roff.control("SH", [heading]).control("nf", []);
            for line in text.lines() {
                roff.text([roman(line)]);
            }
            roff.control("fi", []);
        }
    }
    roff.control("SH", ["SEE ALSO"]);
    for program in ["devlease", "devlease-hook", "devlease-nri", "devlease-runtime"] {
        if program != command.get_name() {
            roff.text([bold(program), roman("(1),")]);
        }
    }
    roff.text([roman("and the manual in share/doc/devlease, under /usr or /usr/local.")]);
    roff
}
