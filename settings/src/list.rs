//! A list that may be long, and so is read only as far as it is needed.

use std::ops::Range;

use serde::de::DeserializeOwned;

use crate::document::Document;
use crate::entry::Entry;
use crate::error::ConfigError;
use crate::tree::{Node, Nodes, Tree, Value};

/// The items of a list, as they are written.
#[derive(Default)]
pub struct List {
    tree: Tree,
    items: Range<usize>,
}

/// One of those.
#[derive(Clone, Copy)]
pub struct Item<'a> {
    tree: &'a Tree,
    node: Node<'a>,
}

impl List {
    pub(crate) fn of(entry: &Entry<'_>) -> Option<Self> {
        let Value::List(Nodes(items)) = entry.node.value() else { return None };
        let start = items.as_ptr().addr().checked_sub(entry.tree.bytes().as_ptr().addr())?;
        Some(Self { tree: entry.tree.clone(), items: start..start + items.len() })
    }

    /// Whether it has no items.
    pub fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    /// Its items, none of which has been read yet.
    pub fn items(&self) -> impl Iterator<Item = Item<'_>> {
        let nodes = Nodes(self.tree.bytes().get(self.items.clone()).unwrap_or_default());
        nodes.map(|node| Item { tree: &self.tree, node })
    }
}

impl<'a> Item<'a> {
    /// Reads all of it.
    pub fn read<T: DeserializeOwned>(self) -> Result<T, ConfigError> {
        let document = Document::new("the configuration".as_ref(), String::new());
        Entry::new(&document, self.tree, self.node).read()
    }

    /// Whether it is a table with this key.
    pub fn has(self, key: &str) -> bool {
        self.get(key).is_some()
    }

    /// The text that it has under `key`.
    pub fn text(self, key: &str) -> Option<&'a str> {
        let Value::Text(text) = self.get(key)?.value() else { return None };
        Some(text)
    }

    fn get(self, key: &str) -> Option<Node<'a>> {
        let Value::Table(mut nodes) = self.node.value() else { return None };
        nodes.find(|node| node.key.eq_ignore_ascii_case(key))
    }
}
