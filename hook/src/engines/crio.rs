//! CRI-O's crio.conf.d.
//!
//! <https://github.com/cri-o/cri-o/blob/main/docs/crio.conf.5.md>

use std::path::Path;

use anyhow::{Result, ensure};
use toml_edit::{Item, Value};

use super::drop_in::{Config, Layout};
use super::{NAME, Plan, Programs, Registration, Way};

/// Where the wrapped runtime keeps CRI-O's containers.
pub(super) const ROOT: &str = "/run/devlease-runtime";

const LAYOUT: Layout = Layout {
    main: "crio.conf",
    suffix: "",
    table: &["crio", "runtime"],
    default: "default_runtime",
    stages: &["prestart", "poststop"],
};

/// A handler's settings that belong to its own program, and so are not carried over.
const OF_THE_PROGRAM: [&str; 6] = [
    "runtime_path",
    "runtime_root",
    "runtime_config_path",
    "platform_runtime_paths",
    "inherit_default_runtime",
    "container_min_memory",
];

pub(super) fn register(path: &Path, way: Way, programs: &Programs) -> Result<Plan> {
    let mut plan = Plan::default();
    let mut config = read(path)?;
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
    read(path)?.remove()
}

pub(super) fn registrations(path: &Path) -> Result<Vec<Registration>> {
    read(path)?.registrations(|handler| handler.get("runtime_path")?.as_str())
}

pub(super) fn read(path: &Path) -> Result<Config> {
    Config::read(&LAYOUT, path, None, &[])
}

fn add_handler(config: &mut Config, programs: &Programs, plan: &mut Plan) -> Result<()> {
    let wrapper = programs.wrapper_as_path(&config.folder, plan)?;
    let mut settings = vec![("runtime_path".to_owned(), Value::from(wrapper))];
    if config.layers.edited.get(&config.keys(&["runtimes", NAME])).is_none() {
        // runc and crun can't read each other's state, so the root is not shared.
        settings.push(("runtime_root".into(), ROOT.into()));
        settings.extend(carried_over(config, plan));
    }
    for (key, value) in settings {
        config.layers.set(&config.keys(&["runtimes", NAME, &key]), value)?;
    }
    Ok(())
}

/// The default handler's settings. Above all, CRI-O's packages keep conmon off the PATH, and a
/// handler doesn't work without their `monitor_path`.
fn carried_over(config: &Config, plan: &mut Plan) -> Vec<(String, Value)> {
    let names = config.default_runtime().into_iter().chain(["crun".into(), "runc".into()]);
    let mut handlers = names.filter_map(|name| {
        config.layers.find(&config.keys(&["runtimes", &name]))?.0.as_table_like()
    });
    let is_oci =
        |kind: Option<&Item>| matches!(kind.and_then(Item::as_str), None | Some("" | "oci"));
    let Some(handler) = handlers.find(|handler| is_oci(handler.get("runtime_type"))) else {
        return Vec::new();
    };
    plan.note_other_runtime(handler.get("runtime_path").and_then(Item::as_str).unwrap_or_default());
    let settings = handler.iter().filter(|(key, _)| !OF_THE_PROGRAM.contains(key));
    settings
        .filter_map(|(key, item)| Some((key.to_owned(), item.clone().into_value().ok()?)))
        .collect()
}
