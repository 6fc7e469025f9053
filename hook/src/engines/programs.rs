//! The command lines by which engines call devlease.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::Plan;
use super::text_file::TextFile;
use crate::oci;
use crate::wrapper::ENGINE_RUNTIME;

const WRAPPER: &str = "devlease-runtime";
const HOOK: &str = "devlease-hook";
const PLUGIN: &str = "devlease-nri";
const LAUNCHER: &str = "devlease-launcher";

/// Where devlease's programs are, and which configuration they are to read.
pub(crate) struct Programs {
    folder: PathBuf,
    config: Option<String>,
}

impl Programs {
    /// The programs beside the one that is running.
    pub(crate) fn installed(config: Option<&Path>) -> Result<Self> {
        let mut folder = std::env::current_exe().context("cannot tell where devlease is")?;
        folder.pop();
        Self::in_folder(folder, config)
    }

    pub(super) fn in_folder(folder: PathBuf, config: Option<&Path>) -> Result<Self> {
        let config = config.map(|file| text(&std::path::absolute(file)?)).transpose()?;
        Ok(Self { folder, config })
    }

    /// The wrapper's path, then the arguments that come before the engine's.
    pub(super) fn wrapper(&self) -> Result<Vec<String>> {
        let config = self.config.iter().flat_map(|file| ["--devlease-config".into(), file.clone()]);
        Ok([self.path_of(WRAPPER)?].into_iter().chain(config).collect())
    }

    /// The wrapper for an engine that takes a bare path. To name a configuration, that has to be a
    /// script, which goes into `folder`.
    pub(super) fn wrapper_as_path(&self, folder: &Path, plan: &mut Plan) -> Result<String> {
        self.wrapper_in_place_of(None, folder, plan)
    }

    /// The same for a wrapper that takes over from the engine's `runtime`, and its containers.
    pub(super) fn wrapper_in_place_of(
        &self,
        runtime: Option<&str>,
        folder: &Path,
        plan: &mut Plan,
    ) -> Result<String> {
        if self.config.is_none() && runtime.is_none() {
            return self.path_of(WRAPPER);
        }
        let setting = runtime.map(shlex::try_quote).transpose()?;
        let setting =
            setting.map(|it| format!("export {ENGINE_RUNTIME}={it}\n")).unwrap_or_default();
        let command = shlex::try_join(self.wrapper()?.iter().map(String::as_str))?;
        let script = format!(
            "#!/bin/sh\n# Written by devlease configure.\n{setting}exec {command} \"$@\"\n"
        );
        let launcher = launcher(folder)?;
        plan.write_with_mode(&launcher, &script, 0o755);
        text(&launcher.path)
    }

    /// The hook's path, then its arguments, which end with `words`.
    pub(super) fn hook_line(&self, words: &[&str]) -> Result<Vec<String>> {
        let config = self.config.iter().flat_map(|file| ["--config", file]);
        let args = config.chain(words.iter().copied()).map(String::from);
        Ok([self.path_of(HOOK)?].into_iter().chain(args).collect())
    }

    /// The NRI plugin's path, then the argument that names a configuration.
    pub(super) fn plugin(&self) -> Result<Vec<String>> {
        let config = self.config.iter().map(|file| format!("--config={file}"));
        Ok([self.path_of(PLUGIN)?].into_iter().chain(config).collect())
    }

    /// An entry for the `hooks` of an OCI spec.
    pub(super) fn hook(&self, words: &[&str]) -> Result<Value> {
        let mut args = self.hook_line(words)?;
        let path = std::mem::replace(&mut args[0], HOOK.into());
        Ok(json!({"path": path, "args": args, "env": [oci::default_path()]}))
    }

    fn path_of(&self, program: &str) -> Result<String> {
        let path = self.folder.join(program);
        ensure!(
            path.is_file(),
            "cannot register {}: there is no such program. Install {program} beside devlease",
            path.display()
        );
        text(&path)
    }
}

/// The program of an OCI hook entry, if that is devlease's.
pub(super) fn our_hook(entry: &Value) -> Option<&str> {
    entry["path"].as_str().filter(|_| oci::is_own(entry))
}

/// Gives an `old` entry of ours the program and the configuration of `new`. Its other arguments,
/// its timeout and its environment are the operator's.
pub(super) fn update_hook(old: &mut Value, new: &Value) {
    let ((old_config, mut rest), (config, _)) = (split_config(old), split_config(new));
    if rest.len() < 2 {
        old["args"] = new["args"].clone();
    } else if old_config != config {
        rest.splice(1..1, config.into_iter().flat_map(|file| ["--config", file]));
        old["args"] = json!(rest);
    }
    old["path"] = new["path"].clone();
}

/// The file that a hook's `--config` names, and its other arguments.
fn split_config(hook: &Value) -> (Option<&str>, Vec<&str>) {
    let mut args = hook["args"].as_array().into_iter().flatten().filter_map(Value::as_str);
    let (mut config, mut rest) = (None, Vec::new());
    while let Some(arg) = args.next() {
        match arg.strip_prefix("--config=") {
            Some(file) => config = Some(file),
            None if arg == "--config" => config = args.next(),
            None => rest.push(arg),
        }
    }
    (config, rest)
}

/// The script of [`Programs::wrapper_as_path`] in `folder`.
pub(super) fn launcher(folder: &Path) -> Result<TextFile> {
    Ok(TextFile::read(&folder.join(LAUNCHER))?.with_backups_in(None))
}

/// The wrapper that `program` starts if it is a launcher, and otherwise `program` itself.
pub(super) fn behind_launcher(program: &Path) -> PathBuf {
    let script = program.ends_with(LAUNCHER).then(|| TextFile::read(program).ok()).flatten();
    let words = script.and_then(|script| shlex::split(&script.text())).unwrap_or_default();
    words.iter().skip_while(|word| *word != "exec").nth(1).map_or(program.to_owned(), PathBuf::from)
}

/// A path as an engine's configuration holds it.
pub(super) fn text(path: &Path) -> Result<String> {
    let text = path.to_str().map(str::to_owned);
    text.with_context(|| format!("engines need paths in UTF-8, and {path:?} is not. Rename it"))
}
