//! Podman's containers.conf.d.
//!
//! <https://github.com/containers/common/blob/main/docs/containers.conf.5.md>

use std::path::Path;

use anyhow::{Result, ensure};
use toml_edit::Array;

use super::drop_in::{Config, Layout};
use super::plan::HOOKS;
use super::{Engine, NAME, Plan, Programs, Registration, Way, conmon, crio};

const LAYOUT: Layout = Layout {
    main: "containers.conf",
    suffix: ".conf",
    table: &["engine"],
    default: "runtime",
    stages: &["precreate"],
};

const SHIPPED: &str = "/usr/share/containers/containers.conf";

/// Root's Podman reads these too, from version 6.
const MORE_DROP_INS: [&str; 3] = [
    "/usr/share/containers/containers.conf.d",
    "/usr/share/containers/containers.rootful.conf.d",
    "/etc/containers/containers.rootful.conf.d",
];

pub(super) fn register(path: &Path, way: Way, programs: &Programs) -> Result<Plan> {
    let mut plan = Plan::default();
    let mut config = read(path)?;
    if way == Way::Hooks {
        ensure_unread_by_crio(&config.folder)?;
        config.add_hooks(programs, &mut plan)?;
        conmon::add(&mut config, programs, &mut plan)?;
    } else {
        plan.note_other_runtime(&config.default_runtime().unwrap_or_default());
        let wrapper = programs.wrapper_as_path(&config.folder, &mut plan)?;
        config.layers.set(&config.keys(&["runtimes", NAME]), Array::from_iter([wrapper]))?;
    }
    config.finish(way, plan)
}

pub(super) fn remove(path: &Path) -> Result<Plan> {
    let mut config = read(path)?;
    let script = conmon::unlist(&mut config)?;
    let mut plan = config.remove()?;
    script.inspect(|script| plan.delete(script));
    Ok(plan)
}

pub(super) fn registrations(path: &Path) -> Result<Vec<Registration>> {
    read(path)?.registrations(|paths| paths.get(0)?.as_str())
}

pub(super) fn read(path: &Path) -> Result<Config> {
    if path.starts_with(Engine::Podman.default_path()) {
        Config::read(&LAYOUT, path, Some(SHIPPED.as_ref()), &MORE_DROP_INS)
    } else {
        Config::read(&LAYOUT, path, None, &[])
    }
}

/// CRI-O refuses to start if any file in its hooks folders names the precreate stage.
fn ensure_unread_by_crio(folder: &Path) -> Result<()> {
    let hooks = folder.join(HOOKS);
    let real = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.to_owned());
    // /etc/crio is beside /etc/containers.
    for crio in [folder, &folder.with_file_name("crio")] {
        let folders = crio::read(crio).map(|config| config.hooks_folders()).unwrap_or_default();
        ensure!(
            !folders.iter().any(|read| real(read.as_ref()) == real(&hooks)),
            "cannot put a precreate hook into {}: CRI-O reads that folder, and would refuse to \
             start. Take it out of hooks_dir in {}",
            hooks.display(),
            crio.display()
        );
    }
    Ok(())
}
