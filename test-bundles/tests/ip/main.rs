//! Black-box tests of IP and of programming, on cards that are files behind a shell plugin.

mod artifacts;
mod cards;
mod commands;
mod downloads;
mod failures;
mod files;
mod load;
mod load_containers;
mod load_endings;
mod logins;
mod memory;
mod modes;
mod own;
mod progress;
mod registry;
mod safety;
mod server;
mod shipped;
mod signatures;
mod tenants;
