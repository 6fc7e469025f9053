//! Holds a sharer to its memory through the Multi-Process Service.
//!
//! Each sharer gets a control daemon of its own. One daemon serves one user at a time and has the others
//! wait, and a fault of one of its clients ends them all.

use std::collections::BTreeMap;

use allocator_lib::host::limiter::Program;
use allocator_lib::{Edits, Limiter, Sharing};
use anyhow::{Context, Result};

use super::cards::Card;
use super::mig::cuda_name;
use super::places::Places;
use super::properties::Properties;

const CONTROL: &str = "nvidia-cuda-mps-control";

/// The limit came with the driver of CUDA 11.5, for Volta and later cards.
const FIRST_DRIVER: u32 = 495;
const FIRST_ARCH: u32 = 7;

/// In an exclusive compute mode a card takes only one server, which is then the operator's to run.
pub(super) fn can_limit(places: &Places, card: &Card, properties: Option<&Properties>) -> bool {
    let major = |version: &Option<String>| version.as_ref()?.split('.').next()?.parse().ok();
    let is_recent = |it: &Properties| {
        major(&it.driver) >= Some(FIRST_DRIVER) && major(&it.arch).is_none_or(|it| it >= FIRST_ARCH)
    };
    properties.is_some_and(is_recent) && !card.is_exclusive && places.tool(CONTROL).is_some()
}

pub(super) fn limiter(places: &Places, sharing: &Sharing) -> Result<Limiter> {
    let path = places.tool(CONTROL).with_context(|| format!("there is no {CONTROL}"))?;
    let limits = sharing.devices.iter().filter_map(|(device, bytes)| {
        Some(format!("{}={}M", cuda_name(device), ((*bytes)? >> 20).max(1)))
    });
    // The server numbers its devices anew, so only UUIDs mean the same on both sides.
    let visible = Vec::from_iter(sharing.devices.iter().map(|(device, _)| cuda_name(device)));
    let folder = sharing.folder.to_string_lossy().into_owned();
    let variables = [
        ("CUDA_VISIBLE_DEVICES", visible.join(",")),
        ("CUDA_MPS_PIPE_DIRECTORY", folder.clone()),
        ("CUDA_MPS_LOG_DIRECTORY", folder),
        // A client can lower the daemon's limit, and never raise it.
        ("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT", Vec::from_iter(limits).join(",")),
    ];
    let mut env = BTreeMap::from(variables.map(|(name, value)| (name.to_owned(), value)));
    let mut edits = Edits::default();
    edits.env.clone_from(&env);
    if let Some(tools) = path.parent() {
        // The daemon looks its server up by name.
        env.insert(
            "PATH".into(),
            format!("{}:{}", tools.display(), allocator_lib::host::tool::PATH),
        );
    }
    if !places.dirs.is_empty() {
        let libraries = std::env::join_paths(&places.dirs)?;
        env.insert("LD_LIBRARY_PATH".into(), libraries.to_string_lossy().into());
    }
    Ok(Limiter {
        command: Program { path, args: vec!["-f".into()], env },
        ready: "control".into(),
        edits,
    })
}
