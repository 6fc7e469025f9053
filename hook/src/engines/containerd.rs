//! The CRI plugin's part of containerd's config.toml.
//!
//! <https://github.com/containerd/containerd/blob/main/docs/cri/config.md>

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use toml_edit::{Item, Value};

use super::json::{Object, pretty};
use super::nri::{self, Script};
use super::text_file::TextFile;
use super::toml::{Layers, TomlFile, texts, under};
use super::{NAME, Plan, Programs, Registration, Way, file_at, programs, runc};

const CRI_V2: &str = "io.containerd.grpc.v1.cri";
const CRI_V3: &str = "io.containerd.cri.v1.runtime";
const SOCKET: &str = "/run/containerd/containerd.sock";
pub(super) const RUNC_SHIM: &str = "io.containerd.runc.v2";
const DEFAULT: &str = "default_runtime_name";
const BASE_SPEC: &str = "base_runtime_spec";
const BASE_SPEC_FILE: &str = "devlease-base-spec.json";

/// containerd hands a runtime only the annotations that match these two lists.
const ANNOTATION_LISTS: [&str; 2] = ["pod_annotations", "container_annotations"];
const OUR_ANNOTATIONS: &str = "devlease.io/*";

/// A base spec replaces containerd's built-in one, so this says the same. It leaves out the limit
/// of 1024 open files that `ctr oci spec` prints, which the plugin drops only from the built-in one.
const DEFAULT_SPEC: &str = include_str!("containerd-base-spec.json");

const NRI: nri::Keys = nri::Keys {
    table: &["plugins", "io.containerd.nri.v1.nri"],
    folder: "plugin_path",
    socket: "socket_path",
    obstacles: [("disable", true), ("disable_connections", true)],
    no_hooks: ["enable", "reject_oci_hook_adjustment"],
};

struct Config {
    layers: Layers,
    plugin: &'static str,
}

pub(super) fn register(path: &Path, way: Way, programs: &Programs) -> Result<Plan> {
    let mut plan = Plan::default();
    let mut config = Config::read(path)?;
    config.ensure_cri()?;
    if way == Way::Plugin {
        let mut plan = config.script().register(programs)?;
        if config.plugin == CRI_V2 && config.layers.find(&under(NRI.table, &["disable"])).is_none()
        {
            plan.notes.push(format!(
                "containerd 1.6 has no NRI. For 1.7, set `disable = false` under [plugins.{:?}].",
                NRI.table[1]
            ));
        }
        return Ok(plan);
    }
    config.prepare(&mut plan)?;
    let runtime = match way {
        Way::Hooks => config.add_hooks(programs, &mut plan)?,
        _ => config.add_wrapper(programs, &mut plan)?,
    };
    config.pass_annotations(&runtime)?;
    if way == Way::DefaultWrapper {
        config.layers.set(&config.keys(&[DEFAULT]), NAME)?;
    }
    config.layers.save(&mut plan);
    Ok(plan)
}

pub(super) fn remove(path: &Path) -> Result<Plan> {
    let mut plan = Plan::default();
    let mut config = Config::read(path)?;
    for spec in config.base_specs().iter().filter(|spec| !spec.ends_with(BASE_SPEC_FILE)) {
        runc::remove_hooks(spec, &mut plan)?;
    }
    config.script().remove(&mut plan);
    config.remove_settings()?;
    config.layers.save(&mut plan);

    // An imported file may have copied a runtime's settings, and containerd needs what it names.
    let folder = config.layers.edited.file.folder();
    for file in [TextFile::read(&folder.join(BASE_SPEC_FILE))?, programs::launcher(folder)?] {
        let name = programs::text(&file.path)?;
        match config.layers.all().find(|layer| layer.document.to_string().contains(&name)) {
            Some(layer) => plan.notes.push(format!(
                "{name} stays, because {} names it. Take it out there, and run this again.",
                layer.file.path.display()
            )),
            None => plan.delete(&file),
        }
    }
    Ok(plan)
}

pub(super) fn registrations(path: &Path) -> Result<Vec<Registration>> {
    let config = Config::read(path)?;
    let is_default = config.default_runtime() == NAME;
    let wrapper = config.layers.find(&config.keys(&["runtimes", NAME, "options", "BinaryName"]));
    let mut found = Vec::from_iter(wrapper.and_then(|(program, file)| {
        Some(Registration::wrapper(file, program.as_str()?, is_default))
    }));
    for spec in config.base_specs() {
        found.extend(runc::registrations(&spec)?);
    }
    found.extend(config.script().registration());
    Ok(found)
}

/// The program that the default runtime names, or else its shim.
pub(super) fn default_program(path: &Path) -> Result<String> {
    let config = Config::read(path)?;
    let setting = |keys| config.setting(&config.default_runtime(), keys);
    let program = setting(&["options", "BinaryName"]).filter(|name| !name.is_empty());
    Ok(program.or_else(|| setting(&["runtime_type"])).unwrap_or_else(|| config.default_runtime()))
}

/// Version 4 of the format has moved this setting into a plugin.
pub(super) fn socket(path: &Path) -> Result<PathBuf> {
    let layers = Config::read(path)?.layers;
    let named = layers.text(&["plugins", "io.containerd.server.v1.grpc", "address"]);
    Ok(named.or_else(|| layers.text(&["grpc", "address"])).unwrap_or_else(|| SOCKET.into()).into())
}

impl Config {
    fn read(path: &Path) -> Result<Self> {
        let edited = TomlFile::read(&file_at(path, "config.toml"))?;
        let mut imports = Vec::new();
        for pattern in edited.get(&["imports"]).map(texts).unwrap_or_default() {
            let folder = glob::Pattern::escape(&programs::text(edited.file.folder())?);
            let files = glob::glob(&programs::text(&Path::new(&folder).join(&pattern))?);
            let files =
                files.with_context(|| format!("{}: {pattern:?}", edited.file.unreadable()))?;
            imports.extend(files.flatten().filter(|file| *file != edited.file.path));
        }
        let version = edited.get(&["version"]).and_then(Item::as_integer);
        let plugin = if version >= Some(3) { CRI_V3 } else { CRI_V2 };
        Ok(Self { layers: Layers::new(&[], edited, &imports)?, plugin })
    }

    fn keys<'a>(&self, more: &[&'a str]) -> Vec<&'a str> {
        under(&["plugins", self.plugin, "containerd"], more)
    }

    fn setting(&self, runtime: &str, keys: &[&str]) -> Option<String> {
        self.layers.text(&under(&self.keys(&["runtimes", runtime]), keys))
    }

    fn set(&mut self, runtime: &str, keys: &[&str], value: impl Into<Value>) -> Result<()> {
        self.layers.set(&under(&self.keys(&["runtimes", runtime]), keys), value)
    }

    fn default_runtime(&self) -> String {
        self.layers.text(&self.keys(&[DEFAULT])).unwrap_or_else(|| "runc".into())
    }

    fn runtimes(&self) -> Vec<String> {
        let tables =
            self.layers.all().filter_map(|l| l.get(&self.keys(&["runtimes"]))?.as_table_like());
        tables.flat_map(|table| table.iter().map(|(name, _)| name.to_owned())).collect()
    }

    fn base_specs(&self) -> BTreeSet<PathBuf> {
        let specs =
            self.runtimes().into_iter().filter_map(|name| self.setting(&name, &[BASE_SPEC]));
        specs.map(PathBuf::from).collect()
    }

    fn script(&self) -> Script<'_> {
        Script { keys: &NRI, layers: &self.layers }
    }

    fn ensure_cri(&self) -> Result<()> {
        let edited = &self.layers.edited;
        let file = edited.file.path.display();
        let disabled = edited.get(&["disabled_plugins"]).map(texts).unwrap_or_default();
        ensure!(
            !disabled.iter().any(|plugin| ["cri", CRI_V2, CRI_V3].contains(&plugin.as_str())),
            "{file} disables the CRI plugin, which is all that these settings are for. Take it out \
             of disabled_plugins or, if this containerd serves Docker, run `devlease configure docker`"
        );
        Ok(())
    }

    /// Refuses a file in which a runtime would have no effect, and completes a sparse one.
    fn prepare(&mut self, plan: &mut Plan) -> Result<()> {
        let edited = &self.layers.edited;
        let file = edited.file.path.display();
        match edited.get(&["version"]).map(Item::as_integer) {
            Some(Some(2..=4)) => {}
            // Every release since 1.3 reads version 2.
            None if edited.document.is_empty() => self.layers.set(&["version"], 2)?,
            None | Some(Some(..=1)) => bail!(
                "{file} is in version 1 of containerd's format, as is any file without a `version`, \
                 and devlease edits versions 2 to 4. Convert it with `containerd config migrate`, or \
                 start from `containerd config default`"
            ),
            Some(_) => bail!("cannot edit {file}: its `version` must be the number 2, 3 or 4"),
        }
        if let Some(import) =
            self.layers.later.iter().find(|l| l.get(&["plugins", CRI_V2]).is_some())
        {
            plan.notes.push(format!(
                "{} configures the CRI plugin too, and containerd 1 then reads that file's settings \
                 alone. With containerd 1, name that file with --path.",
                import.file.path.display()
            ));
        }
        // containerd 1 forgets its built-in runc as soon as the file lists any runtime.
        let needs_runc = self.runtimes().is_empty() || self.default_runtime() == "runc";
        if needs_runc && self.setting("runc", &["runtime_type"]).is_none() {
            self.set("runc", &["runtime_type"], RUNC_SHIM)?;
        }
        Ok(())
    }

    /// Adds a runtime like the default one. Returns its name.
    fn add_wrapper(&mut self, programs: &Programs, plan: &mut Plan) -> Result<String> {
        if self.setting(NAME, &["runtime_type"]).is_none() {
            // The options of another shim, such as Kata's, mean nothing to runc's.
            let uses_runc_shim = |name: &String| {
                self.setting(name, &["runtime_type"])
                    .is_some_and(|t| t.starts_with("io.containerd.runc."))
            };
            let model =
                Some(self.default_runtime()).filter(uses_runc_shim).unwrap_or("runc".into());
            plan.note_other_runtime(
                &self.setting(&model, &["options", "BinaryName"]).unwrap_or_default(),
            );
            self.set(NAME, &["runtime_type"], RUNC_SHIM)?;
            self.carry_over(&model, &[])?;
            self.carry_over(&model, &["options"])?;
        }
        let wrapper = programs.wrapper_as_path(self.layers.edited.file.folder(), plan)?;
        self.set(NAME, &["options", "BinaryName"], wrapper)?;
        Ok(NAME.into())
    }

    /// Copies the values in one table of the runtime `model`, but for those left blank.
    fn carry_over(&mut self, model: &str, table: &[&str]) -> Result<()> {
        let keys = under(&self.keys(&["runtimes", model]), table);
        let tables = self.layers.all().filter_map(|layer| layer.get(&keys)?.as_table_like());
        let values: Vec<(String, Value)> = (tables.flat_map(|table| table.iter()))
            .filter_map(|(key, item)| Some((key.to_owned(), item.as_value()?.clone())))
            .filter(|(_, value)| value.as_str() != Some("") && !value.is_inline_table())
            .collect();
        values
            .into_iter()
            .try_for_each(|(key, value)| self.set(NAME, &under(table, &[&key]), value))
    }

    /// Adds the hooks to the default runtime's base spec. Returns that runtime's name.
    fn add_hooks(&mut self, programs: &Programs, plan: &mut Plan) -> Result<String> {
        let runtime = self.default_runtime();
        let ours = TextFile::read(&self.layers.edited.file.folder().join(BASE_SPEC_FILE))?;
        let file = self.setting(&runtime, &[BASE_SPEC]).map_or(ours.path.clone(), PathBuf::from);
        if file == ours.path && ours.saved.is_none() {
            let mut spec: Object = serde_json::from_str(DEFAULT_SPEC)?;
            runc::insert_hooks(&mut spec, runc::hook_entries(programs)?)?;
            plan.write(&ours, &pretty(&spec)?);
        } else {
            runc::add_hooks(&file, programs, plan)?;
        }
        self.set(&runtime, &[BASE_SPEC], programs::text(&file)?)?;
        Ok(runtime)
    }

    fn pass_annotations(&mut self, runtime: &str) -> Result<()> {
        for name in ANNOTATION_LISTS {
            let found = self.layers.find(&self.keys(&["runtimes", runtime, name]));
            let mut list = found.and_then(|(item, _)| item.as_array()).cloned().unwrap_or_default();
            if !list.iter().any(|pattern| pattern.as_str() == Some(OUR_ANNOTATIONS)) {
                list.push(OUR_ANNOTATIONS);
                self.set(runtime, &[name], list)?;
            }
        }
        Ok(())
    }

    fn remove_settings(&mut self) -> Result<()> {
        let (default, runtimes) = (self.keys(&[DEFAULT]), self.keys(&["runtimes"]));
        self.layers.unset(&under(&runtimes, &[NAME]));
        let is_ours = |item: &Item| item.as_str() == Some(NAME);
        if self.layers.edited.get(&default).is_some_and(is_ours) {
            let mut known = self.runtimes();
            known.push("runc".into());
            let is_known =
                |_: &Layers, name: &Value| known.iter().any(|k| name.as_str() == Some(k));
            self.layers.restore(&default, is_ours, is_known)?;
        }
        for runtime in self.runtimes() {
            self.remove_hook_settings(&under(&runtimes, &[&runtime]))?;
        }

        // Alone, the runc that `prepare` adds says what containerd does anyway.
        let size = |keys: &[&str]| Some(self.layers.edited.get(keys)?.as_table_like()?.len());
        let shim = under(&runtimes, &["runc", "runtime_type"]);
        let is_alone = size(&runtimes) == Some(1) && size(&shim[..shim.len() - 1]) == Some(1);
        if is_alone
            && self.layers.is_changed()
            && self.layers.text(&shim).is_some_and(|s| s == RUNC_SHIM)
        {
            self.layers.unset(&shim);
        }
        Ok(())
    }

    fn remove_hook_settings(&mut self, runtime: &[&str]) -> Result<()> {
        let keys = under(runtime, &[BASE_SPEC]);
        let is_ours =
            |item: &Item| item.as_str().is_some_and(|file| file.ends_with(BASE_SPEC_FILE));
        if self.layers.edited.get(&keys).is_some_and(is_ours) {
            self.layers.restore(&keys, is_ours, |_, file| file.as_str() == Some(""))?;
        }
        for name in ANNOTATION_LISTS {
            let keys = under(runtime, &[name]);
            let is_ours = |item: &Item| texts(item).iter().any(|text| text == OUR_ANNOTATIONS);
            let list = self.layers.edited.get(&keys).filter(|item| is_ours(item));
            let Some(mut list) = list.and_then(Item::as_array).cloned() else { continue };
            list.retain(|pattern| pattern.as_str() != Some(OUR_ANNOTATIONS));
            if list.is_empty() {
                let is_empty =
                    |_: &Layers, list: &Value| list.as_array().is_some_and(|l| l.is_empty());
                self.layers.restore(&keys, is_ours, is_empty)?;
            } else {
                self.layers.set(&keys, list)?;
            }
        }
        Ok(())
    }
}
