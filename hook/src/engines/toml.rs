//! Edits one of the TOML files that an engine reads in turn, and keeps its comments and layout.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use toml_edit::{Decor, DocumentMut, Item, Key, Table, TableLike, Value};

use super::Plan;
use super::text_file::TextFile;

/// A parsed file. A missing one is empty.
pub(super) struct TomlFile {
    pub(super) file: TextFile,
    pub(super) document: DocumentMut,
}

impl TomlFile {
    pub(super) fn read(path: &Path) -> Result<Self> {
        Self::parse(TextFile::read(path)?)
    }

    pub(super) fn parse(file: TextFile) -> Result<Self> {
        let document = file.text().parse().context(file.unreadable())?;
        Ok(Self { file, document })
    }

    pub(super) fn get(&self, keys: &[&str]) -> Option<&Item> {
        keys.iter().try_fold(self.document.as_item(), |item, key| item.get(key))
    }
}

/// The file to edit, between those that it overrides and those that override it.
pub(super) struct Layers {
    pub(super) earlier: Vec<TomlFile>,
    pub(super) edited: TomlFile,
    pub(super) later: Vec<TomlFile>,
    /// How the edited file printed before any edit.
    found: String,
}

impl Layers {
    pub(super) fn new(earlier: &[PathBuf], edited: TomlFile, later: &[PathBuf]) -> Result<Self> {
        let read = |paths: &[PathBuf]| paths.iter().map(|p| TomlFile::read(p)).collect();
        let (earlier, later): (Result<_>, Result<_>) = (read(earlier), read(later));
        Ok(Self { earlier: earlier?, found: edited.document.to_string(), edited, later: later? })
    }

    /// The files, in the order in which the engine reads them.
    pub(super) fn all(&self) -> impl DoubleEndedIterator<Item = &TomlFile> {
        self.earlier.iter().chain([&self.edited]).chain(&self.later)
    }

    /// The last word on `keys`, and the file that has it.
    pub(super) fn find(&self, keys: &[&str]) -> Option<(&Item, &Path)> {
        self.all().rev().find_map(|layer| Some((layer.get(keys)?, &*layer.file.path)))
    }

    /// The text that counts for `keys`. Engines take an empty one for none.
    pub(super) fn text(&self, keys: &[&str]) -> Option<String> {
        self.find(keys)?.0.as_str().filter(|text| !text.is_empty()).map(str::to_owned)
    }

    /// Sets a value, unless a later file would undo that.
    pub(super) fn set(&mut self, keys: &[&str], value: impl Into<Value>) -> Result<()> {
        let value = value.into();
        let last = self.later.iter().rev().find_map(|layer| Some((layer, layer.get(keys)?)));
        if let Some((layer, _)) = last.filter(|(_, theirs)| !is_same(theirs, &value)) {
            bail!(
                "cannot set {} in {}: {} is read later and sets it too. Remove it there, or edit \
                 that file with --path",
                dotted(keys),
                self.edited.file.path.display(),
                layer.file.path.display()
            );
        }
        self.put(keys, value)
    }

    /// Removes a value or table, and the tables that this leaves empty.
    pub(super) fn unset(&mut self, keys: &[&str]) {
        remove(self.edited.document.as_table_mut(), keys);
    }

    /// Gives `keys` back the value from before devlease set it, going by the backups. Where there
    /// was none, or `is_valid` says that it no longer works, the key goes.
    pub(super) fn restore(
        &mut self,
        keys: &[&str],
        is_ours: impl Fn(&Item) -> bool,
        is_valid: impl Fn(&Self, &Value) -> bool,
    ) -> Result<()> {
        let backups = self.edited.file.backups().filter_map(|file| TomlFile::parse(file).ok());
        let mut values = backups.map(|backup| backup.get(keys).cloned());
        let before = values.find(|item| !item.as_ref().is_some_and(&is_ours)).flatten();
        drop(values);
        match before.and_then(|item| item.into_value().ok()).filter(|v| is_valid(self, v)) {
            Some(value) => self.put(keys, value)?,
            None => self.unset(keys),
        }
        Ok(())
    }

    pub(super) fn is_changed(&self) -> bool {
        self.edited.document.to_string() != self.found
    }

    /// Adds what changed to `plan`.
    pub(super) fn save(&self, plan: &mut Plan) {
        if self.is_changed() {
            let text = self.edited.document.to_string();
            let opened_with_blank_line = self.found.starts_with('\n');
            let text = if opened_with_blank_line { &text } else { text.trim_start_matches('\n') };
            plan.write(&self.edited.file, text);
        }
    }

    fn put(&mut self, keys: &[&str], mut value: Value) -> Result<()> {
        let (last, parents) = keys.split_last().context("a setting needs a name")?;
        // containerd's own files indent each table by its depth.
        let indents = self.found.lines().any(|line| line.starts_with("  ["));
        let indent = |depth: usize| "  ".repeat(if indents { depth } else { 0 });
        let unreadable = self.edited.file.unreadable();

        let mut table: &mut dyn TableLike = self.edited.document.as_table_mut();
        for (depth, key) in parents.iter().enumerate() {
            if !table.contains_key(key) {
                let mut child = Table::new();
                child.set_implicit(true);
                child.decor_mut().set_prefix(format!("\n{}", indent(depth)));
                table.insert(key, Item::Table(child));
            }
            table = (table.get_mut(key).and_then(Item::as_table_like_mut)).with_context(|| {
                format!("{unreadable}: {} must be a table", dotted(&keys[..=depth]))
            })?;
        }

        value.decor_mut().clear();
        match table.get_mut(last) {
            Some(old) if is_same(old, &value) => {}
            Some(Item::Value(old)) => {
                *value.decor_mut() = old.decor().clone();
                *old = value;
            }
            Some(_) => bail!("{unreadable}: {} must not be a table", dotted(keys)),
            None => {
                table.insert(last, Item::Value(value));
                if let Some(mut key) = table.key_mut(last).filter(|_| indents) {
                    key.leaf_decor_mut().set_prefix(indent(parents.len()));
                }
            }
        }
        Ok(())
    }
}

/// The keys of `table`, then `more`.
pub(super) fn under<'a>(table: &[&'a str], more: &[&'a str]) -> Vec<&'a str> {
    [table, more].concat()
}

/// The texts in an array.
pub(super) fn texts(item: &Item) -> Vec<String> {
    item.as_array().into_iter().flatten().filter_map(Value::as_str).map(str::to_owned).collect()
}

fn is_same(item: &Item, value: &Value) -> bool {
    fn same(a: &Value, b: &Value) -> bool {
        let bare = |value: &Value| value.clone().decorated("", "").to_string();
        match (a, b) {
            (Value::String(a), Value::String(b)) => a.value() == b.value(),
            (Value::Array(a), Value::Array(b)) => {
                a.len() == b.len() && a.iter().zip(b).all(|(a, b)| same(a, b))
            }
            _ => bare(a) == bare(b),
        }
    }
    item.as_value().is_some_and(|found| same(found, value))
}

fn dotted(keys: &[&str]) -> String {
    keys.iter().map(|key| Key::new(*key).to_string()).collect::<Vec<_>>().join(".")
}

/// Returns whether there was anything to remove.
fn remove(table: &mut dyn TableLike, keys: &[&str]) -> bool {
    let Some((first, rest)) = keys.split_first() else { return false };
    if rest.is_empty() {
        return table.remove(first).is_some();
    }
    let Some(child) = table.get_mut(first) else { return false };
    let removed = child.as_table_like_mut().is_some_and(|child| remove(child, rest));
    let has_comment = |decor: &Decor| {
        [decor.prefix(), decor.suffix()]
            .iter()
            .flatten()
            .any(|raw| raw.as_str().is_some_and(|text| text.contains('#')))
    };
    let keep = child.as_table().is_some_and(|child| has_comment(child.decor()));
    if removed && !keep && child.as_table_like().is_some_and(TableLike::is_empty) {
        table.remove(first);
    }
    removed
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_engine_toml() {
        let parse = |text: &str| {
            TomlFile::parse(TextFile {
                path: "a.toml".into(),
                saved: Some(text.into()),
                backup_folder: None,
            })
        };
        let seeds = [
            "version = 2 # old\n[a]\n  [a.b]\n    c = ['x']\n    d.e = 1\n",
            "a = { b.d = 1 }\n[[f]]\n",
        ];
        devlease_fuzz::seeds(seeds).text(|text| {
            let Ok(mut layers) = parse(text).and_then(|file| Layers::new(&[], file, &[])) else {
                return false;
            };
            let keys = ["a", "b", "c"];
            if layers.set(&keys, "new").is_err() {
                return false;
            }
            let written = |layers: &Layers| parse(&layers.edited.document.to_string()).unwrap();
            assert_eq!(written(&layers).get(&keys).and_then(Item::as_str), Some("new"));
            layers.unset(&keys);
            assert!(written(&layers).get(&keys).is_none());
            true
        });
    }
}
