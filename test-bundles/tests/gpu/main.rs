//! The `nvidia`, `amd` and `cdi` vendors, through the built programs and on real runtimes.
//!
//! The hardware, its kernel drivers' files and nvidia-smi are stand-ins, in a folder that the
//! config names as `sysroot`.

mod amd;
mod amd_inspection;
mod amd_machine;
mod amd_tools;
mod cdi;
mod machine;
mod nvidia_containers;
mod nvidia_cordons;
mod nvidia_corpus;
mod nvidia_discovery;
mod nvidia_files;
mod nvidia_inspection;
mod nvidia_linker;
mod nvidia_machine;
mod nvidia_mig;
mod nvidia_platforms;
mod nvidia_sharing;
mod nvidia_toolkit;
mod nvidia_variables;
mod sysfs;
mod sysfs_tree;
mod udev;
mod usage;
