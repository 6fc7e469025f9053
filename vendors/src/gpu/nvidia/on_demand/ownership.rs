//! Tells the GPU instances that devlease has made from the operator's.
//!
//! Neither an id nor a UUID does, as an instance that is made again gets the same. So ours are marked
//! with the sticky bit on their folder in /proc. The kernel keeps that with the entry, which the driver
//! removes with the instance, so no mark passes to a later one. A card that sleeps for want of persistence
//! mode keeps its entries (`kmigmgrInvalidateGPUInstance` in NVIDIA/open-gpu-kernel-modules). Until an
//! instance has its mark, a note vouches for it, and it gets no compute instance.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use allocator_lib::Call;
use anyhow::{Context, Result, ensure};

use super::tool::Made;
use crate::gpu::nvidia::kernel::{Kernel, STICKY, is_marked};
use crate::sysroot::{entries, read_attribute};

/// The instances of one card.
pub(super) struct Ownership {
    /// The driver's folder of them.
    instances: PathBuf,
    /// The folder of the notes, and how their names begin.
    notes: (PathBuf, String),
}

impl Ownership {
    pub(super) fn new(kernel: &Kernel, call: &Call, minor: u32) -> Self {
        let notes = (call.dir.clone(), format!("making-{minor}-"));
        Self { instances: kernel.instances_folder(minor), notes }
    }

    /// Whether any could be ours. It runs no tool.
    pub(super) fn has_any(&self) -> bool {
        entries(&self.instances, "gi").iter().any(|folder| is_marked(folder))
            || !entries(&self.notes.0, &self.notes.1).is_empty()
    }

    pub(super) fn is_marked(&self, id: u32) -> bool {
        is_marked(&self.folder(id))
    }

    pub(super) fn is_ours(&self, made: &Made) -> bool {
        // It is empty if the tool was killed too, and then nobody can tell how far that came.
        let is_made = |said: String| said.is_empty() || said.contains("Successfully created");
        self.is_marked(made.id)
            || (read_attribute(self.note(&made.profile, made.start)).is_ok_and(is_made)
                && entries(self.folder(made.id), "ci").is_empty())
    }

    pub(super) fn mark(&self, made: &Made) -> Result<()> {
        let folder = self.folder(made.id);
        let mark = |folder: &Path| {
            let mode = folder.metadata()?.permissions().mode();
            fs::set_permissions(folder, Permissions::from_mode(mode | STICKY))
        };
        mark(&folder).with_context(|| format!("cannot mark {} as ours", folder.display()))?;
        ensure!(is_marked(&folder), "{} doesn't keep its mode", folder.display());
        Ok(())
    }

    /// Where the tool writes what came of making an instance at this place. No instance outlasts the boot.
    pub(super) fn note(&self, profile: &str, start: u32) -> PathBuf {
        let boot_id = read_attribute("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        self.notes.0.join(self.note_prefix(profile, start) + &boot_id)
    }

    pub(super) fn remove_notes(&self, profile: &str, start: u32) {
        for note in entries(&self.notes.0, &self.note_prefix(profile, start)) {
            let _ = fs::remove_file(note);
        }
    }

    fn note_prefix(&self, profile: &str, start: u32) -> String {
        format!("{}{profile}@{start}-", self.notes.1)
    }

    fn folder(&self, id: u32) -> PathBuf {
        self.instances.join(format!("gi{id}"))
    }
}
