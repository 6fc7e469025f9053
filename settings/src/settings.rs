//! The part of a pool's table that belongs to its vendor.

use allocator_lib::host::Sysroot;
use serde::de::DeserializeOwned;

use crate::document::Document;
use crate::entry::{Entry, Table, entries};
use crate::error::ConfigError;
use crate::list::List;
use crate::tree::Tree;

/// What a vendor is built from.
pub struct Settings<'a> {
    /// Where the host's /sys, /proc and /dev are.
    pub root: Sysroot,
    /// The vendor's keys.
    pub entries: Vec<Entry<'a>>,
    /// The keys that every pool has, which an error may suggest.
    pub common_keys: &'static [&'static str],
}

impl Settings<'_> {
    /// Reads the vendor's keys, in any letter case, into a struct. Passed on as it is, the error
    /// names its file, its line and the nearest valid key.
    pub fn parse<T: DeserializeOwned>(self) -> Result<T, ConfigError> {
        T::deserialize(Table::new(&self.entries).beside(self.common_keys))
    }

    /// The list under `key`, to be read when it is needed. If an earlier start has found it sound,
    /// [`parse`](Self::parse) no longer sees it.
    pub fn set_aside(&mut self, key: &str) -> List {
        let list = self.entries.iter().find(|entry| entry.is(key)).and_then(List::of);
        self.entries.retain(|entry| !(entry.is(key) && entry.tree.is_checked()));
        list.unwrap_or_default()
    }

    /// The settings that `text` gives, for a vendor's tests. It leaks them, and panics on bad TOML.
    pub fn from_toml(root: Sysroot, text: &str) -> Self {
        let document = Box::leak(Box::new(Document::new("test.toml".as_ref(), text.to_owned())));
        let tree = Box::leak(Box::new(Tree::parse(document).expect("valid TOML")));
        Self { root, entries: entries(document, tree), common_keys: &[] }
    }
}
