//! Reads the values of the configuration, in any letter case, with errors that name their line.
//!
//! It knows no key. The config, the vendors and the IP catalogue each bring their own.

mod document;
mod entry;
mod error;
mod list;
mod settings;
mod tree;
mod values;

pub use document::{Document, Place};
pub use entry::{Entry, Table, entries};
pub use error::ConfigError;
pub use list::{Item, List};
pub use settings::Settings;
pub use tree::Tree;
pub use values::{Absolute, Group, Limit, Program, Size, Time};
