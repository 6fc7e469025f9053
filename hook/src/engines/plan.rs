//! Changes to files, which are shown as a diff or carried out.

use std::fs::{self, Metadata, Permissions};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use allocator_lib::files::make_dir;
use anyhow::{Context, Result};
use similar::TextDiff;
use tempfile::NamedTempFile;

use super::NAME;
use super::text_file::TextFile;

/// The folder that each engine gets for devlease's hooks. Both read one default folder, so a file
/// there would reach both, and CRI-O refuses to start with Podman's.
pub(super) const HOOKS: &str = "devlease-hooks.d";

/// Changes in an order that never leaves one file naming another that is missing.
#[derive(Debug, Default)]
pub(crate) struct Plan {
    changes: Vec<Change>,
    /// What the operator should know besides.
    pub(crate) notes: Vec<String>,
    /// What makes the changes take effect.
    pub(crate) restart: Option<&'static str>,
}

#[derive(Debug)]
struct Change {
    file: TextFile,
    /// With `None` the file goes.
    new: Option<String>,
    /// For a file that doesn't exist yet.
    mode: u32,
}

/// A change whose files are written, but not yet in place.
struct Staged<'a> {
    path: &'a Path,
    backup: Option<(NamedTempFile, PathBuf)>,
    new: Option<(NamedTempFile, PathBuf)>,
}

impl Plan {
    /// The plan that makes the file at `path` say `text`.
    pub(crate) fn writing(path: &Path, text: &str) -> Result<Self> {
        let mut plan = Self::default();
        plan.write(&TextFile::read(path)?, text);
        Ok(plan)
    }

    pub(super) fn write(&mut self, file: &TextFile, text: &str) {
        self.write_with_mode(file, text, 0o644);
    }

    pub(super) fn write_with_mode(&mut self, file: &TextFile, text: &str, mode: u32) {
        if file.text() != text {
            let new = Some(file.in_its_style(text));
            self.changes.push(Change { file: file.clone(), new, mode });
        }
    }

    pub(super) fn delete(&mut self, file: &TextFile) {
        if file.saved.is_some() {
            self.changes.push(Change { file: file.clone(), new: None, mode: 0 });
        }
    }

    /// Takes back any change to the file at `path`.
    pub(super) fn spare(&mut self, path: &Path) {
        self.changes.retain(|change| change.file.path != path);
    }

    /// Notes that the wrapper won't run the runtime that the engine has run so far.
    pub(super) fn note_other_runtime(&mut self, runtime: &str) {
        if !["", "runc", NAME].contains(&runtime) {
            self.notes.push(format!(
                "The engine's default runtime so far is {runtime:?}. To have devlease wrap that, \
                 name its program as `runtime` in devlease's configuration."
            ));
        }
    }

    /// Gives the plan this advice on what to restart, unless it has its own.
    pub(super) fn or_restart(self, advice: &'static str) -> Self {
        Self { restart: self.restart.or(Some(advice)), ..self }
    }

    /// Whether everything is already as it should be.
    pub(crate) fn is_empty(&self) -> bool {
        self.changes.is_empty()
    }

    /// The changes, as `diff -u` shows them.
    pub(crate) fn diff(&self) -> String {
        let diff = |Change { file, new, .. }: &Change| {
            let path = file.path.to_string_lossy();
            let [(old_name, old), (new_name, new)] = [&file.saved, new]
                .map(|text| text.as_deref().map_or(("/dev/null", ""), |text| (&*path, text)));
            TextDiff::from_lines(old, new).unified_diff().header(old_name, new_name).to_string()
        };
        self.changes.iter().map(diff).collect()
    }

    /// Carries the changes out, and says what it did. Every file is written before the first is
    /// renamed into place, so a full disk or a missing right changes nothing.
    pub(crate) fn apply(&self) -> Result<Vec<String>> {
        let cannot = |path: &Path| format!("cannot change {}", path.display());
        let staged = self.changes.iter().map(|c| c.stage().with_context(|| cannot(&c.file.path)));
        let staged: Vec<Staged> = staged.collect::<Result<_>>()?;
        let commit = |staged: Staged| {
            let path = staged.path;
            staged.commit().with_context(|| cannot(path))
        };
        staged.into_iter().map(commit).collect()
    }
}

impl Change {
    fn stage(&self) -> Result<Staged<'_>> {
        let path = &self.file.path;
        let old = fs::metadata(path).ok();
        let stage = |text: &str, path: PathBuf| {
            write_beside(&path, text, old.as_ref(), self.mode).map(|file| (file, path))
        };
        let backup = self.file.saved.as_ref().zip(self.file.next_backup());
        let backup = backup.map(|(text, path)| stage(text, path)).transpose()?;
        let new = self.new.as_ref().map(|text| stage(text, behind_links(path))).transpose()?;
        Ok(Staged { path, backup, new })
    }
}

impl Staged<'_> {
    fn commit(self) -> Result<String> {
        let mut report = self.path.display().to_string();
        if let Some((file, path)) = self.backup {
            file.persist_noclobber(&path)?;
            report += &format!(" (backup: {})", path.display());
        }
        if let Some((file, path)) = self.new {
            file.persist(path)?;
            return Ok(format!("Wrote {report}"));
        }
        fs::remove_file(self.path)?;
        if let Some(folder) = self.path.parent().filter(|f| f.ends_with(HOOKS)) {
            // This fails until the last file has gone.
            let _ = fs::remove_dir(folder);
        }
        Ok(format!("Removed {report}"))
    }
}

/// The file that `path` leads to, even if that doesn't exist yet. A rename would replace a link.
fn behind_links(path: &Path) -> PathBuf {
    let follow = |link: &PathBuf| Some(link.parent()?.join(link.read_link().ok()?));
    // Reading the file has already refused a loop.
    std::iter::successors(Some(path.to_owned()), follow).take(64).last().unwrap_or_default()
}

fn write_beside(
    path: &Path,
    text: &str,
    like: Option<&Metadata>,
    mode: u32,
) -> Result<NamedTempFile> {
    let folder = path.parent().context("it is in no folder")?;
    make_dir(folder, 0o755)?;
    let mut file = NamedTempFile::new_in(folder)?;
    file.write_all(text.as_bytes())?;
    if let Some(like) = like {
        fchown(&file, Some(like.uid()), Some(like.gid())).context("cannot keep its owner")?;
    }
    let permissions = like.map_or(Permissions::from_mode(mode), Metadata::permissions);
    file.as_file().set_permissions(permissions)?;
    file.as_file().sync_all()?;
    Ok(file)
}
