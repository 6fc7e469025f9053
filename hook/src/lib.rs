//! The three programs of devlease, and everything that knows about OCI.
//!
//! This library exists to be shared by them. It is not an interface for others.

pub mod broker;
pub mod child;
pub mod cli;
pub mod engines;
pub mod guards;
pub mod hooks;
pub mod leasing;
pub mod live;
pub mod logging;
pub mod oci;
mod progress;
pub mod replug;
pub mod systemd;
pub mod wrapper;
