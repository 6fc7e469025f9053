//! A container's lease, from the request to its end, on every way in.

pub mod client;
mod descriptors;
mod docker_clients;
mod docker_command;
mod docker_flags;
mod dockerd;
mod image;
pub mod lease;
pub(crate) mod leased;
pub mod pending;
mod shipped_ip;
mod variables;
pub mod watch;
