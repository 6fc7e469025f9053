//! What a container gets of NVIDIA's driver, which depends on its variables and on its image.
//!
//! A lease is prepared before either is known, so the vendor leaves all that it has to offer in the
//! lease's folder. Each way in reads that, and applies what is decided here.

pub(super) mod compat;
pub(super) mod requirements;
mod version;

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};

use allocator_lib::{Device, DeviceId, Edits, Inventory, Mount, MountEdit};
use anyhow::Result;
use serde::{Deserialize, Serialize};

use self::compat::Compat;
use super::capabilities::{self, Capabilities};
use super::driver::{Driver, DriverFile};
use super::properties::Properties;

/// CUDA images have this folder in `LD_LIBRARY_PATH`. It has each library under the names that it is
/// loaded by.
pub const LIBRARY_DIR: &str = "/usr/local/nvidia/lib64";
const LIBRARY_DIR_32: &str = "/usr/local/nvidia/lib32";

/// Where compilers look for `-lcuda`, and the only place where musl's loader looks unaided.
const SYSTEM_DIRS: [&str; 2] = ["/usr/lib", "/usr/lib64"];

const EGL_PROFILE: &str = "/etc/nvidia/nvidia-application-profiles-rc.d/10-container.conf";

/// A container's variables.
pub type Variables<'a> = BTreeMap<&'a str, &'a str>;

/// A container's files, which nobody vouches for.
pub trait Image {
    /// The names in a folder, if it is one.
    fn list(&self, folder: &Path) -> Vec<String>;
    /// A regular file, to be read.
    fn file(&self, path: &Path) -> Option<File>;
}

/// All that one pool has to offer to the containers of a lease.
#[derive(Default, Serialize, Deserialize)]
pub struct Supply {
    pub(super) driver: Driver,
    /// What the pool gives to every container.
    pub(super) capabilities: Capabilities,
    /// Those of each leased card.
    pub(super) cards: Vec<Properties>,
    pub(super) compat: Option<Compat>,
    /// Links to the leased nodes, by their path.
    pub(super) node_links: BTreeMap<PathBuf, PathBuf>,
}

/// What to add to a container's root, once it has its mounts.
#[derive(Default)]
pub struct Additions {
    /// Where each link leads, by its path.
    pub links: BTreeMap<PathBuf, PathBuf>,
    /// The text of each file, by its path.
    pub files: BTreeMap<PathBuf, String>,
    /// The libraries that must win over the image's, each with whether it is a 32-bit one.
    pub libraries: BTreeMap<PathBuf, bool>,
}

/// For each card, whether it meets a container's requirements.
pub(super) type Verdicts = BTreeMap<DeviceId, Result<()>>;

/// The verdicts on the cards whose properties are known.
pub(super) fn judge_cards(inventory: &Inventory, variables: &Variables<'_>) -> Verdicts {
    let facts = &inventory.facts;
    let judge = |device: &Device| {
        // Jetson and WSL have one device, and keep their supply ready.
        let of_card = || facts["properties"].get(device.bus_id.as_ref()?);
        let card = Properties::deserialize(facts.pointer("/supply/cards/0").or_else(of_card)?);
        let verdict = requirements::check(variables, &card.ok()?);
        Some((device.parent_id().unwrap_or(&device.id).clone(), verdict))
    };
    inventory.devices.iter().filter_map(judge).collect()
}

impl Supply {
    /// The edits that carry it, with those that every container gets.
    pub(super) fn into_edits(self) -> Result<Edits> {
        let mut edits = Edits::default();
        for folder in [LIBRARY_DIR, LIBRARY_DIR_32] {
            if self.driver.files.iter().flat_map(loaded_as).any(|path| path.starts_with(folder)) {
                // On a tmpfs, no empty mount point can end up in a committed image, where it would
                // come ahead of a real library.
                let mut tmpfs = MountEdit::writable("tmpfs", folder);
                tmpfs.file_system = Some("tmpfs".into());
                tmpfs.options = ["nosuid", "nodev", "mode=755", "size=64k"].map(Into::into).into();
                edits.mounts.push(tmpfs);
            }
        }
        if !edits.mounts.is_empty() {
            edits.prepend_env.insert("LD_LIBRARY_PATH".into(), LIBRARY_DIR.into());
        }
        // CUDA images say `all`, for which a toolkit that comes after us would add every GPU.
        edits.env.insert("NVIDIA_VISIBLE_DEVICES".into(), "void".into());
        edits.supplies.push(serde_json::to_value(self)?);
        Ok(edits)
    }

    /// Whether it has only requirements to check, as when the toolkit's spec brings the driver.
    pub fn is_empty(&self) -> bool {
        self.driver.files.is_empty() && self.node_links.is_empty()
    }

    /// The mounts for a container with these variables, or why it must not start.
    pub fn mounts(&self, variables: &Variables<'_>) -> Result<Vec<Mount>> {
        self.cards.iter().try_for_each(|card| requirements::check(variables, card))?;
        Ok(self.mounts_for(self.capabilities_of(variables)?, &[]))
    }

    /// Mounts that serve any container with no hook and no variable, if less well.
    pub fn fallback(&self) -> Vec<Mount> {
        self.mounts_for(Capabilities::ANY.with(self.capabilities), &SYSTEM_DIRS)
    }

    /// The 64-bit libraries are also in each of `more_dirs`.
    fn mounts_for(&self, capabilities: Capabilities, more_dirs: &[&str]) -> Vec<Mount> {
        let mut mounts = BTreeMap::new();
        for file in self.files(capabilities) {
            let dirs = more_dirs.iter().filter(|_| !file.is_32_bit).map(Path::new);
            let more = dirs.flat_map(|dir| file.names.iter().map(|name| dir.join(name)));
            for inside in file.inside.iter().cloned().chain(loaded_as(file)).chain(more) {
                let mut mount = Mount::bind(&file.host, &inside);
                mount.read_only = !file.is_writable;
                mount.options = ["nosuid", "nodev"].map(Into::into).into();
                mounts.entry(inside).or_insert(mount);
            }
        }
        mounts.into_values().collect()
    }

    /// What else that container needs.
    pub fn additions(&self, variables: &Variables<'_>, image: &dyn Image) -> Result<Additions> {
        let capabilities = self.capabilities_of(variables)?;
        let mut more = Additions { links: self.node_links.clone(), ..Additions::default() };
        for file in self.files(capabilities) {
            more.libraries.extend(loaded_as(file).map(|path| (path, file.is_32_bit)));
            let Some(inside) = &file.inside else { continue };
            for link in &file.links {
                let beside = inside.file_name().filter(|_| link.parent() == inside.parent());
                more.links.insert(link.clone(), beside.map_or_else(|| inside.clone(), Into::into));
            }
        }
        for library in more.libraries.keys().filter(|path| path.starts_with(LIBRARY_DIR)) {
            let name = library.file_name().unwrap_or_default();
            for link in SYSTEM_DIRS.map(|dir| Path::new(dir).join(name)) {
                more.links.entry(link).or_insert_with(|| library.clone());
            }
        }
        for mount in self.mounts(variables)? {
            more.links.remove(&mount.container);
        }
        let has_cuda = more.libraries.contains_key(&Path::new(LIBRARY_DIR).join("libcuda.so.1"));
        if let Some(compat) = self.compat.as_ref().filter(|_| has_cuda) {
            for (name, target) in compat.libraries(image, &self.cards) {
                let path = Path::new(LIBRARY_DIR).join(name);
                more.links.insert(path.clone(), target);
                more.libraries.insert(path, false);
            }
        }
        if capabilities.has_any(Capabilities::GRAPHICS) && !self.is_empty() {
            more.files.extend(egl_profile(image).map(|text| (EGL_PROFILE.into(), text)));
        }
        Ok(more)
    }

    fn capabilities_of(&self, variables: &Variables<'_>) -> Result<Capabilities> {
        let asked = variables.get(capabilities::VARIABLE).copied();
        let is_legacy_image = requirements::legacy_version(variables).is_some();
        Ok(Capabilities::asked_by(asked, is_legacy_image)?.with(self.capabilities))
    }

    fn files(&self, capabilities: Capabilities) -> impl Iterator<Item = &DriverFile> {
        self.driver.files.iter().filter(move |file| {
            capabilities.has_any(file.serves)
                && (!file.is_32_bit || capabilities.has_any(Capabilities::COMPAT32))
        })
    }
}

/// The paths that a library is loaded by.
fn loaded_as(file: &DriverFile) -> impl Iterator<Item = PathBuf> {
    let folder = Path::new(if file.is_32_bit { LIBRARY_DIR_32 } else { LIBRARY_DIR });
    file.names.iter().map(|name| folder.join(name))
}

/// Keeps EGL and Vulkan from trying cards that the container has no node of. It goes by the nodes,
/// since several of a pod's claims may have brought some.
fn egl_profile(image: &dyn Image) -> Option<String> {
    let bit = |name: &String| 1_u64.checked_shl(name.strip_prefix("nvidia")?.parse().ok()?);
    let cards = image.list("/dev".as_ref()).iter().filter_map(bit).reduce(|a, b| a | b)?;
    // The driver's dialect of JSON has hexadecimal numbers.
    let profile =
        format!(r#"{{"name":"_container_","settings":["EGLVisibleDGPUDevices",{cards:#x}]}}"#);
    Some(format!(
        r#"{{"profiles":[{profile}],"rules":[{{"pattern":[],"profile":"_container_"}}]}}"#
    ))
}
