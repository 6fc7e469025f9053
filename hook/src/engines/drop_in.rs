//! What CRI-O and Podman share: a main file with a folder of drop-ins, and hooks.d folders.
//!
//! <https://github.com/containers/common/blob/main/pkg/hooks/docs/oci-hooks.5.md>

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::json;
use toml_edit::{Array, Item, Value};

use super::json::{JsonFile, pretty};
use super::plan::HOOKS;
use super::programs::{self, our_hook, update_hook};
use super::text_file::{TextFile, files_in};
use super::toml::{Layers, TomlFile, texts, under};
use super::{NAME, Plan, Programs, Registration, Way, is_folder};

const DROP_IN: &str = "99-devlease.conf";
const DEFAULT_HOOKS: &str = "/usr/share/containers/oci/hooks.d";

/// How one engine's configuration is laid out.
pub(super) struct Layout {
    /// The name of the main file. Its drop-ins are in a folder of that name and `.d`.
    pub(super) main: &'static str,
    /// The ending of the drop-ins that the engine reads.
    pub(super) suffix: &'static str,
    /// The table that holds `hooks_dir`, `runtimes` and `default`.
    pub(super) table: &'static [&'static str],
    /// The key that names the default runtime.
    pub(super) default: &'static str,
    /// The stages at which the engine is to run devlease's hook.
    pub(super) stages: &'static [&'static str],
}

/// One engine's configuration.
pub(super) struct Config {
    layout: &'static Layout,
    pub(super) folder: PathBuf,
    pub(super) layers: Layers,
}

impl Config {
    /// Opens devlease's drop-in if `path` is the engine's folder, and otherwise that file.
    /// `shipped` is a file that the engine reads before all others, and `more_drop_ins` are folders
    /// whose files it sorts by name among those of the usual one.
    pub(super) fn read(
        layout: &'static Layout,
        path: &Path,
        shipped: Option<&Path>,
        more_drop_ins: &[&str],
    ) -> Result<Self> {
        let drop_ins = format!("{}.d", layout.main);
        let file = match is_folder(path) {
            true if path.ends_with(&drop_ins) => path.join(DROP_IN),
            true => path.join(&drop_ins).join(DROP_IN),
            false => path.to_owned(),
        };
        let folder = file.ancestors().skip(1).find(|folder| !folder.ends_with(&drop_ins));
        let folder = folder.unwrap_or(path).to_owned();

        let mut by_name = BTreeMap::new();
        for place in more_drop_ins.iter().map(PathBuf::from).chain([folder.join(&drop_ins)]) {
            let named = |other: PathBuf| (other.file_name().map(OsStr::to_owned), other);
            by_name.extend(files_in(&place)?.into_iter().map(named));
        }
        let mut order: Vec<_> = by_name.into_values().collect();
        order.retain(|other| other.to_string_lossy().ends_with(layout.suffix) && *other != file);
        let mut earlier = Vec::from_iter(shipped.map(Path::to_owned));
        if file.parent() != Some(&folder) {
            earlier.push(folder.join(layout.main));
            earlier.extend(order.extract_if(.., |other| other.file_name() < file.file_name()));
        }
        // CRI-O would read a backup among its drop-ins as one of them.
        let edited = TomlFile::parse(TextFile::read(&file)?.with_backups_in(Some(&folder)))?;
        Ok(Self { layout, folder, layers: Layers::new(&earlier, edited, &order)? })
    }

    pub(super) fn keys<'a>(&self, more: &[&'a str]) -> Vec<&'a str> {
        under(self.layout.table, more)
    }

    pub(super) fn default_runtime(&self) -> Option<String> {
        self.layers.text(&self.keys(&[self.layout.default]))
    }

    /// Makes the wrapper the default if `way` says so, and adds the edited file to `plan`.
    pub(super) fn finish(mut self, way: Way, mut plan: Plan) -> Result<Plan> {
        if way == Way::DefaultWrapper {
            self.layers.set(&self.keys(&[self.layout.default]), NAME)?;
        }
        self.layers.save(&mut plan);
        Ok(plan)
    }

    /// The folders in which the engine looks for hooks.
    pub(super) fn hooks_folders(&self) -> Vec<String> {
        self.hooks_folders_by(self.layers.all())
    }

    pub(super) fn hooks_file_of(&self, stage: &str) -> PathBuf {
        self.folder.join(HOOKS).join(format!("{NAME}-{stage}.json"))
    }

    /// Plans a hooks.d file for each stage, and makes the engine read them.
    pub(super) fn add_hooks(&mut self, programs: &Programs, plan: &mut Plan) -> Result<()> {
        for stage in self.layout.stages {
            let mut hook = JsonFile::parse(self.read_hook(stage)?)?;
            hook.object.entry("version").or_insert("1.0.0".into());
            let entry = programs.hook(&[stage])?;
            match hook.object.get_mut("hook").filter(|old| our_hook(old).is_some()) {
                Some(old) => update_hook(old, &entry),
                None => drop(hook.object.insert("hook".into(), entry)),
            }
            // A request can be in the environment, which no condition can look at.
            hook.object.entry("when").or_insert(json!({"always": true}));
            hook.object.entry("stages").or_insert(json!([stage]));
            plan.write(&hook.file, &pretty(&hook.object)?);
        }

        let keys = self.keys(&["hooks_dir"]);
        let ours = programs::text(&self.folder.join(HOOKS))?;
        // The list replaces those of earlier files, so the drop-in's is made afresh from them.
        let own =
            self.layers.edited.get(&keys).and_then(Item::as_array).filter(|_| !self.is_drop_in());
        let inherited = || Array::from_iter(self.hooks_folders_by(self.layers.earlier.iter()));
        let mut list = own.cloned().unwrap_or_else(inherited);
        if !list.iter().any(|folder| folder.as_str() == Some(&ours)) {
            list.push(ours);
        }
        self.layers.set(&keys, list)
    }

    /// The changes that take the wrapper and the hooks out.
    pub(super) fn remove(mut self) -> Result<Plan> {
        let (default, runtimes) = (self.keys(&[self.layout.default]), self.keys(&["runtimes"]));
        let is_ours = |item: &Item| item.as_str() == Some(NAME);
        if self.layers.edited.get(&default).is_some_and(is_ours) {
            let is_known = |layers: &Layers, name: &Value| {
                let name = name.as_str().unwrap_or_default();
                ["runc", "crun"].contains(&name)
                    || name.starts_with('/')
                    || layers.find(&under(&runtimes, &[name])).is_some()
            };
            self.layers.restore(&default, is_ours, is_known)?;
        }
        self.layers.unset(&under(&runtimes, &[NAME]));
        self.unlist_hooks()?;

        let mut plan = Plan::default();
        if self.is_drop_in() && self.layers.edited.document.to_string().trim().is_empty() {
            plan.delete(&self.layers.edited.file);
        } else {
            self.layers.save(&mut plan);
        }
        for stage in self.layout.stages {
            plan.delete(&self.read_hook(stage)?);
        }
        let mentions = [
            self.layers.find(&default).filter(|(item, _)| is_ours(item)),
            self.layers.find(&under(&runtimes, &[NAME])),
        ];
        match mentions.into_iter().flatten().next() {
            Some((_, file)) => plan.notes.push(format!(
                "{} names devlease too. Take it out with --remove --path",
                file.display()
            )),
            None => plan.delete(&programs::launcher(&self.folder)?),
        }
        Ok(plan)
    }

    /// The wrapper, whose path `program` finds in a runtime's entry, and the hooks in every folder
    /// that the engine reads.
    pub(super) fn registrations(
        &self,
        program: fn(&Item) -> Option<&str>,
    ) -> Result<Vec<Registration>> {
        let is_default = self.default_runtime().is_some_and(|name| name == NAME);
        let wrapper = self.layers.find(&self.keys(&["runtimes", NAME]));
        let wrapper = wrapper.and_then(|(entry, file)| {
            Some(Registration::wrapper(file, program(entry)?, is_default))
        });
        let mut found = Vec::from_iter(wrapper);
        for folder in self.hooks_folders() {
            let files = files_in(folder.as_ref())?;
            let files = files.iter().filter(|file| file.extension().is_some_and(|e| e == "json"));
            for hook in files.filter_map(|file| JsonFile::read(file).ok()) {
                let program = hook.object.get("hook").and_then(our_hook);
                found.extend(program.map(|program| Registration::hooks(&hook.file.path, program)));
            }
        }
        Ok(found)
    }

    fn is_drop_in(&self) -> bool {
        self.layers.edited.file.path.ends_with(DROP_IN)
    }

    fn read_hook(&self, stage: &str) -> Result<TextFile> {
        Ok(TextFile::read(&self.hooks_file_of(stage))?.with_backups_in(Some(&self.folder)))
    }

    fn hooks_folders_by<'a>(&self, layers: impl Iterator<Item = &'a TomlFile>) -> Vec<String> {
        let keys = self.keys(&["hooks_dir"]);
        let (mut folders, mut appends) = (vec![DEFAULT_HOOKS.to_owned()], false);
        for list in layers.filter_map(|layer| layer.get(&keys)) {
            // From Podman 4.8 on, {append = true} makes this list and later ones add to the earlier.
            let mut elements = list.as_array().into_iter().flatten();
            let mark = elements.find_map(|e| e.as_inline_table()?.get("append")?.as_bool());
            appends = mark.unwrap_or(appends);
            if !appends {
                folders.clear();
            }
            folders.extend(texts(list));
        }
        folders
    }

    fn unlist_hooks(&mut self) -> Result<()> {
        let keys = self.keys(&["hooks_dir"]);
        let is_ours = |folder: &str| Path::new(folder).ends_with(HOOKS);
        let lists_ours = |item: &Item| texts(item).iter().any(|folder| is_ours(folder));
        let list = self.layers.edited.get(&keys).filter(|item| lists_ours(item));
        let Some(mut list) = list.and_then(Item::as_array).cloned() else { return Ok(()) };
        list.retain(|folder| !folder.as_str().is_some_and(is_ours));
        let inherited = self.hooks_folders_by(self.layers.earlier.iter());
        if self.is_drop_in() || list.iter().filter_map(Value::as_str).eq(&inherited) {
            self.layers.unset(&keys);
            return Ok(());
        }
        self.layers.set(&keys, list)
    }
}
