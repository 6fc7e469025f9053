//! What all ways in share: the spec, the request in it, and the runtime that it is for.

pub(crate) mod apply;
mod bundle;
pub mod docker;
mod identity;
pub(crate) mod journal;
mod own_hook;
pub(crate) mod podman;
pub(crate) mod reach;
pub mod request;
mod runtime;
mod seccomp;
mod session;
pub(crate) mod shm;
pub(crate) mod spec;
pub mod supply;

pub use apply::{edit_process, groups_inside};
pub use bundle::SpecFile;
pub use identity::{ancestors, container_name, describe, parent_of};
pub(crate) use own_hook::default_path;
pub use own_hook::{OwnHook, granted_lease, is_edited, revert};
pub use runtime::{Runtime, WRAPPING, allocator, allocator_at};
pub use session::Session;
pub use spec::{MAX_SPEC_BYTES, Spec};
pub(crate) use spec::{is_own, variable};
