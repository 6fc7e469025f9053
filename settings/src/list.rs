//! A list that may be long, and so is read only when it is needed.

use std::ops::Range;

use serde::de::DeserializeOwned;

use crate::document::Document;
use crate::entry::Entry;
use crate::error::ConfigError;
use crate::tree::{Nodes, Tree, Value};

/// The items of a list, as they are written.
#[derive(Default)]
pub struct List {
    tree: Tree,
    items: Range<usize>,
}

impl List {
    pub(crate) fn of(entry: &Entry<'_>) -> Option<Self> {
        let Value::List(Nodes(items)) = entry.node.value() else { return None };
        let start = items.as_ptr().addr().checked_sub(entry.tree.bytes().as_ptr().addr())?;
        Some(Self { tree: entry.tree.clone(), items: start..start + items.len() })
    }

    /// How many items it has.
    pub fn len(&self) -> usize {
        self.nodes().count()
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    /// Reads each item in turn.
    pub fn read<T: DeserializeOwned>(&self) -> impl Iterator<Item = Result<T, ConfigError>> {
        let document = Document::new("the configuration".as_ref(), String::new());
        self.nodes().map(move |node| Entry::new(&document, &self.tree, node).read())
    }

    fn nodes(&self) -> Nodes<'_> {
        Nodes(self.tree.bytes().get(self.items.clone()).unwrap_or_default())
    }
}
