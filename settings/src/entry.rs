//! Reads parsed TOML into types.
//!
//! It stands in for the `toml` crate's deserializer so that a table can span files, each error
//! knows its own, and the keys and words that a type defines match in any letter case. The keys of
//! a free map, such as `env`, stay as they are written.

use std::hash::{Hash, Hasher};

use serde::de::value::StrDeserializer;
use serde::de::{DeserializeOwned, DeserializeSeed, Error as _};
use serde::de::{MapAccess, SeqAccess, Unexpected, Visitor};
use serde::{Deserializer, forward_to_deserialize_any};

use crate::document::{Document, Place};
use crate::error::ConfigError;
use crate::tree::{Node, Nodes, Tree, Value};

type Result<T> = std::result::Result<T, ConfigError>;

/// Declares `Keys`, a table in which every key is optional, and `KEYS`, the list of their names.
/// The keys' doc comments become the manual's reference.
#[macro_export]
macro_rules! optional_keys {
    ($($(#[doc = $doc:literal])* $key:ident: $value:ty,)*) => {
        #[derive(serde::Deserialize)]
        pub(crate) struct Keys {
            $($(#[doc = $doc])* $key: Option<$value>,)*
        }

        pub(crate) const KEYS: &[&str] = &[$(stringify!($key)),*];
    };
}

/// A key with its value, or with one item of its list.
#[derive(Clone, Copy)]
pub struct Entry<'a> {
    /// The key, as it is written.
    pub key: &'a str,
    /// Where it stands.
    pub place: Place<'a>,
    pub(crate) node: Node<'a>,
    pub(crate) tree: &'a Tree,
}

/// The top-level keys of `document`, which has been parsed into `tree`.
pub fn entries<'a>(document: &'a Document, tree: &'a Tree) -> Vec<Entry<'a>> {
    Nodes(tree.bytes()).map(|node| Entry::new(document, tree, node)).collect()
}

impl<'a> Entry<'a> {
    pub(crate) fn new(document: &'a Document, tree: &'a Tree, node: Node<'a>) -> Self {
        Self { key: node.key, place: document.place(node.line), node, tree }
    }

    /// Whether it has this key, in any letter case.
    pub fn is(&self, key: &str) -> bool {
        self.key.eq_ignore_ascii_case(key)
    }

    /// Its value.
    pub fn read<T: DeserializeOwned>(self) -> Result<T> {
        T::deserialize(self).map_err(|error| self.blame(error))
    }

    /// The keys of its value, which must be a table.
    pub fn table(self) -> Result<Vec<Entry<'a>>> {
        match self.node.value() {
            Value::Table(nodes) => Ok(nodes.map(|node| self.inner(node)).collect()),
            _ => Err(self.mismatch("a table")),
        }
    }

    /// Puts an error that has no place yet at this value.
    pub fn blame(self, error: ConfigError) -> ConfigError {
        error.at_value(self.place, self.key)
    }

    fn mismatch(self, expected: &str) -> ConfigError {
        let found = match self.node.value() {
            Value::Text(text) => Unexpected::Str(text),
            Value::List(_) => Unexpected::Seq,
            Value::Integer { .. } => Unexpected::Other("integer"),
            Value::Float(_) => Unexpected::Other("float"),
            Value::Boolean(_) => Unexpected::Other("boolean"),
            Value::Time(_) => Unexpected::Other("datetime"),
            Value::Table(_) => Unexpected::Other("table"),
        };
        self.blame(ConfigError::invalid_type(found, &expected))
    }

    fn inner(self, node: Node<'a>) -> Self {
        Self::new(self.place.document, self.tree, node)
    }
}

/// What it says, and not where or how it is written.
impl Hash for Entry<'_> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.node.hash(state);
    }
}

impl<'de> Deserializer<'de> for Entry<'_> {
    type Error = ConfigError;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.node.value() {
            Value::Text(text) | Value::Time(text) => visitor.visit_str(text),
            Value::Integer { digits, radix } => i64::from_str_radix(digits, radix)
                .map_err(ConfigError::new)
                .and_then(|number| visitor.visit_i64(number)),
            Value::Float(text) => {
                text.parse().map_err(ConfigError::new).and_then(|number| visitor.visit_f64(number))
            }
            Value::Boolean(flag) => visitor.visit_bool(flag),
            Value::List(items) => visitor
                .visit_seq(Items(items.map(|item| Entry { key: self.key, ..self.inner(item) }))),
            Value::Table(_) => Table::new(&self.table()?).deserialize_any(visitor),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_some(self)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _name: &'static str,
        visitor: V,
    ) -> Result<V::Value> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        keys: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value> {
        Table::new(&self.table()?).deserialize_struct(name, keys, visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _name: &'static str,
        words: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value> {
        let Value::Text(text) = self.node.value() else {
            return Err(self.mismatch(&format!("one of {words:?}")));
        };
        visitor.visit_enum(StrDeserializer::new(spelling(text.trim(), words).unwrap_or(text)))
    }

    forward_to_deserialize_any! {
        bool u8 u16 u32 u64 i8 i16 i32 i64 f32 f64 char str string seq bytes byte_buf map unit
        ignored_any unit_struct tuple_struct tuple identifier
    }
}

fn spelling(word: &str, known: &[&'static str]) -> Option<&'static str> {
    known.iter().copied().find(|known| known.eq_ignore_ascii_case(word))
}

struct Items<I>(I);

impl<'de, 'a, I: Iterator<Item = Entry<'a>>> SeqAccess<'de> for Items<I> {
    type Error = ConfigError;

    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        let read = |item: Entry<'_>| seed.deserialize(item).map_err(|error| item.blame(error));
        self.0.next().map(read).transpose()
    }
}

/// The entries of one table, which may come from several files.
pub struct Table<'t, 'a> {
    entries: &'t [Entry<'a>],
    /// The keys of the type that reads it. A free map has none.
    keys: Option<&'static [&'static str]>,
    /// Valid keys that another reader has taken, and that a misspelt one may mean.
    others: &'t [&'static str],
    next: usize,
}

impl<'t, 'a> Table<'t, 'a> {
    /// The table that has these entries.
    pub fn new(entries: &'t [Entry<'a>]) -> Self {
        Self { entries, keys: None, others: &[], next: 0 }
    }

    /// Names the keys that are read elsewhere, which an error may suggest.
    pub fn beside(self, others: &'t [&'static str]) -> Self {
        Self { others, ..self }
    }
}

impl<'de> Deserializer<'de> for Table<'_, '_> {
    type Error = ConfigError;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_map(self)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _name: &'static str,
        keys: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value> {
        visitor.visit_map(Self { keys: Some(keys), ..self })
    }

    forward_to_deserialize_any! {
        bool u8 u16 u32 u64 i8 i16 i32 i64 f32 f64 char str string seq bytes byte_buf map unit
        ignored_any unit_struct tuple_struct tuple identifier option newtype_struct enum
    }
}

impl<'de> MapAccess<'de> for Table<'_, '_> {
    type Error = ConfigError;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        let Some(entry) = self.entries.get(self.next) else { return Ok(None) };
        let key = match self.keys {
            Some(keys) => self.check(entry, keys),
            None => Ok(entry.key),
        };
        let key = key.and_then(|key| seed.deserialize(StrDeserializer::new(key)));
        key.map(Some).map_err(|error| error.at(entry.place))
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value> {
        let entry = self.entries[self.next];
        self.next += 1;
        seed.deserialize(entry).map_err(|error| entry.blame(error))
    }
}

impl Table<'_, '_> {
    /// The one of `keys` that `entry` sets, if no earlier entry did.
    fn check(&self, entry: &Entry<'_>, keys: &[&'static str]) -> Result<&'static str> {
        let unknown = || ConfigError::unknown("key", entry.key, &[keys, self.others].concat());
        let key = spelling(entry.key, keys).ok_or_else(unknown)?;
        match self.entries[..self.next].iter().find(|earlier| earlier.is(key)) {
            Some(earlier) => Err(ConfigError::new(format!(
                "{key} is already set at {}. Take one of them out",
                earlier.place
            ))),
            None => Ok(key),
        }
    }
}
