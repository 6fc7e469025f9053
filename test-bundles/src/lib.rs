//! The harness for black-box tests: private hosts on which the built programs meet real
//! runtimes and engines.
//!
//! Tests run as root, after `scripts/setup test` and `cargo build -p devlease`. Whatever goes
//! wrong panics, and a [`Host`] takes everything with it when it is dropped.
//!
//! Only hardware and its tools have stand-ins. A device is a node of major 60, which has no driver:
//! opening it gives ENXIO if the cgroup allows it, and EPERM if not. An FPGA's contents are a loop device.
//!
//! ```no_run
//! use test_bundles::{Host, Runtime};
//!
//! for runtime in Runtime::all() {
//!     let host = Host::on(runtime);
//!     host.configure(&host.static_pool("cam", 2));
//!     let container = host.wrapper().start(&host.idle_bundle().request("cam"));
//!     assert_eq!(container.exec("echo $DEVLEASE_DEVICES").ok(), "cam:cam0");
//!     assert_eq!(host.held_by(container.id()), ["cam:cam0"]);
//!     container.delete();
//!     assert!(host.holders().is_empty());
//! }
//! ```

mod bundle;
mod compiler;
mod container;
mod engines;
mod host;
mod namespaces;
mod people;
mod plugging;
mod process;
mod runtime;
pub mod samples;
mod sandbox;
mod syslog;
mod tools;
mod way;

pub use bundle::{Bundle, IDLE, PROBE};
pub use compiler::compiled;
pub use container::{Container, Runner};
pub use engines::{Containerd, Crio, Docker, IMAGE, Podman};
pub use host::Host;
pub use people::{PROGRAMS, Person, SOCKET};
pub use process::{Job, Outcome, Run, assert_mentions, wait_until};
pub use runtime::{Cgroups, Runtime};
pub use tools::{
    Generation, announce_skip, corpus, from_source, last_release, program, skip, tool,
};
pub use way::Way;
