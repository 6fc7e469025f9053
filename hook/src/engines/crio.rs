//! CRI-O's crio.conf.d.
//!
//! <https://github.com/cri-o/cri-o/blob/main/docs/crio.conf.5.md>

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use toml_edit::{Item, Value};

use super::drop_in::{Config, Layout};
use super::nri::{self, Script};
use super::{NAME, Plan, Programs, Registration, Way, programs};

/// The handler that CRI-O has unless it is told otherwise, and the root of any that names none.
const BUILT_IN: &str = "crun";
const BUILT_IN_ROOT: &str = "/run/crun";

const SOCKET: &str = "/var/run/crio/crio.sock";

const LAYOUT: Layout = Layout {
    main: "crio.conf",
    suffix: "",
    table: &["crio", "runtime"],
    default: "default_runtime",
    stages: &["prestart", "poststop"],
};

const NRI: nri::Keys = nri::Keys {
    table: &["crio", "nri"],
    folder: "nri_plugin_dir",
    socket: "nri_listen",
    obstacles: [("enable_nri", false), ("nri_disable_connections", true)],
    no_hooks: ["nri_enable_default_validator", "nri_validator_reject_oci_hook_adjustment"],
};

/// A handler's settings that belong to its own program, and so are not carried over.
const OF_THE_PROGRAM: [&str; 5] = [
    "runtime_path",
    "runtime_config_path",
    "platform_runtime_paths",
    "inherit_default_runtime",
    "container_min_memory",
];

pub(super) fn register(path: &Path, way: Way, programs: &Programs) -> Result<Plan> {
    let mut plan = Plan::default();
    let mut config = read(path)?;
    if way == Way::Plugin {
        return script(&config).register(programs);
    }
    if way == Way::Hooks {
        let podmans = config.hooks_file_of("precreate");
        ensure!(
            !podmans.exists(),
            "CRI-O would refuse to start if it read Podman's {}. Give each engine a folder of its own",
            podmans.display()
        );
        config.add_hooks(programs, &mut plan)?;
    } else {
        add_handler(&mut config, programs, &mut plan)?;
    }
    config.finish(way, plan)
}

pub(super) fn remove(path: &Path) -> Result<Plan> {
    let (config, mut plan) = (read(path)?, read(path)?.remove()?);
    script(&config).remove(&mut plan);
    let launcher = programs::launcher(&config.folder)?.path;
    if is_in_use(&config, &launcher) {
        plan.spare(&launcher);
        plan.notes.push(format!(
            "{} stays, because CRI-O runs it until it is restarted. Run this again afterwards.",
            launcher.display()
        ));
    }
    Ok(plan)
}

pub(super) fn registrations(path: &Path) -> Result<Vec<Registration>> {
    let config = read(path)?;
    let mut found = config.registrations(|handler| handler.get("runtime_path")?.as_str())?;
    found.extend(script(&config).registration());
    Ok(found)
}

/// Where the wrapped runtime keeps CRI-O's containers.
pub(super) fn root(path: &Path) -> Result<String> {
    Ok(root_of(&read(path)?, NAME))
}

pub(super) fn read(path: &Path) -> Result<Config> {
    Config::read(&LAYOUT, path, None, &[])
}

pub(super) fn socket(config: &Config) -> PathBuf {
    config.layers.text(&["crio", "api", "listen"]).unwrap_or_else(|| SOCKET.into()).into()
}

/// Whether CRI-O has started with a handler that names `launcher`. Its socket is as old as it is.
fn is_in_use(config: &Config, launcher: &Path) -> bool {
    let time = |path: &Path| path.metadata().and_then(|it| it.modified()).ok();
    setting(config, NAME, "runtime_path").is_some_and(|program| Path::new(&program) == launcher)
        && time(&socket(config)).zip(time(launcher)).is_some_and(|(start, made)| start >= made)
}

fn script(config: &Config) -> Script<'_> {
    Script { keys: &NRI, layers: &config.layers }
}

/// CRI-O asks the default handler about a container that names none, even one from before that was
/// ours. So ours runs the same program, in the same root.
fn add_handler(config: &mut Config, programs: &Programs, plan: &mut Plan) -> Result<()> {
    let is_new = config.layers.edited.get(&config.keys(&["runtimes", NAME])).is_none();
    let model = if is_new { default_handler(config) } else { handler_of_our_root(config) };
    let runtime =
        model.as_ref().map(|name| setting(config, name, "runtime_path").unwrap_or(name.clone()));
    let wrapper = programs.wrapper_in_place_of(runtime.as_deref(), &config.folder, plan)?;
    let mut settings = vec![("runtime_path".to_owned(), Value::from(wrapper))];
    settings.extend(model.iter().filter(|_| is_new).flat_map(|name| carried_over(config, name)));
    for (key, value) in settings {
        config.layers.set(&config.keys(&["runtimes", NAME, &key]), value)?;
    }
    Ok(())
}

/// The handler that the wrapper is to be a copy of.
fn default_handler(config: &Config) -> Option<String> {
    let is_oci = |name: &String| setting(config, name, "runtime_type").is_none_or(|it| it == "oci");
    let is_listed = |name: &String| config.layers.find(&config.keys(&["runtimes", name])).is_some();
    let others = [BUILT_IN, "runc"].map(String::from).into_iter().filter(is_listed);
    let names = config.default_runtime().into_iter().chain(others).chain([BUILT_IN.into()]);
    names.filter(|name| name != NAME).find(is_oci)
}

/// The handler that it has been copied from, which may no longer be the default.
fn handler_of_our_root(config: &Config) -> Option<String> {
    let default = config.keys(&["default_runtime"]);
    let defaults = config.layers.all().rev().filter_map(|layer| layer.get(&default)?.as_str());
    let tables = config.layers.all().filter_map(|layer| layer.get(&config.keys(&["runtimes"])));
    let listed = tables.filter_map(Item::as_table_like).flat_map(|table| table.iter());
    let names = defaults.map(String::from).chain(default_handler(config));
    let mut names = names.chain(listed.map(|(name, _)| name.into()));
    names.find(|name| name != NAME && root_of(config, name) == root_of(config, NAME))
}

/// Above all, CRI-O's packages keep conmon off the PATH, and a handler doesn't work without their
/// `monitor_path`.
fn carried_over(config: &Config, model: &str) -> Vec<(String, Value)> {
    let handler = config.layers.find(&config.keys(&["runtimes", model]));
    let settings = handler.and_then(|(handler, _)| handler.as_table_like()).into_iter();
    let settings =
        settings.flat_map(|it| it.iter()).filter(|(key, _)| !OF_THE_PROGRAM.contains(key));
    settings
        .filter_map(|(key, item)| Some((key.to_owned(), item.clone().into_value().ok()?)))
        .collect()
}

fn root_of(config: &Config, handler: &str) -> String {
    setting(config, handler, "runtime_root").unwrap_or_else(|| BUILT_IN_ROOT.into())
}

fn setting(config: &Config, handler: &str, key: &str) -> Option<String> {
    config.layers.text(&config.keys(&["runtimes", handler, key]))
}
