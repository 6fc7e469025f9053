//! Parsed TOML as plain bytes, which can be kept in a file, and in which a long list is passed over
//! in one step.
//!
//! A node is its kind, its line, the lengths of its key and its body, and then those two. The body of
//! a list or a table is a hash of what it says, and then its nodes.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use toml::de::{DeTable, DeValue};

use crate::document::Document;
use crate::error::ConfigError;

const TEXT: u8 = b's';
const INTEGER: u8 = b'i';
const FLOAT: u8 = b'f';
const BOOLEAN: u8 = b'b';
const TIME: u8 = b'd';
const LIST: u8 = b'[';
const TABLE: u8 = b'{';

/// The most keys, values, marks and spaces in a file. Two can make a table, which takes the parser 600 bytes.
const MAX_TOKENS: usize = 400_000;

const HASH_BYTES: usize = size_of::<u64>();

/// The top-level table of a file.
#[derive(Clone, Default)]
pub struct Tree {
    bytes: Arc<Vec<u8>>,
    /// Whether a configuration with this very file has loaded before.
    is_checked: bool,
}

/// A key with its value, or an item of a list.
#[derive(Clone, Copy)]
pub(crate) struct Node<'a> {
    kind: u8,
    pub(crate) line: u32,
    pub(crate) key: &'a str,
    body: &'a [u8],
}

pub(crate) enum Value<'a> {
    Text(&'a str),
    Integer { digits: &'a str, radix: u32 },
    Float(&'a str),
    Boolean(bool),
    Time(&'a str),
    List(Nodes<'a>),
    Table(Nodes<'a>),
}

/// The nodes that lie side by side in these bytes.
pub(crate) struct Nodes<'a>(pub(crate) &'a [u8]);

impl Tree {
    /// Changes whenever the bytes of a tree would mean something else.
    pub const FORMAT: u32 = 1;

    /// Parses a file.
    pub fn parse(document: &Document) -> Result<Self, ConfigError> {
        let mut tokens = toml_parser::Source::new(&document.text).lex();
        if document.text.len() > MAX_TOKENS && tokens.nth(MAX_TOKENS + 1).is_some() {
            let problem = "it has more than the limit of 400,000 keys, values, marks and spaces. \
                           Split it into several files in conf.d";
            return Err(ConfigError::new(problem).at(document.path.display()));
        }
        let breaks = document.text.match_indices('\n').map(|(at, _)| at).collect();
        let mut writer = Writer { bytes: Vec::new(), breaks };
        let table = DeTable::parse(&document.text).map_err(|error| {
            let offset = error.span().map_or(0, |span| span.start);
            let mut problem = format!("this is not TOML: {}", error.message());
            if let Some(pasted) = look_alike(&document.text, offset) {
                problem += &format!(". The line has {pasted:?}: type a plain space or quote there");
            }
            ConfigError::new(problem).at(document.place(writer.line(offset)))
        })?;
        for (key, value) in table.get_ref() {
            writer.node(key.get_ref(), key.span().start, value.get_ref());
        }
        Ok(Self { bytes: writer.bytes.into(), is_checked: false })
    }

    /// The tree whose [`bytes`](Self::bytes) were kept once its configuration had loaded.
    pub fn checked(bytes: Vec<u8>) -> Self {
        Self { bytes: bytes.into(), is_checked: true }
    }

    /// All that it is made of.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Whether it has come from [`checked`](Self::checked).
    pub fn is_checked(&self) -> bool {
        self.is_checked
    }
}

/// A space or quote on the line at `offset` that came from a web page or a word processor.
fn look_alike(text: &str, offset: usize) -> Option<char> {
    let start = text.get(..offset)?.rfind('\n').map_or(0, |end| end + 1);
    let mut line = text[start..].lines().next()?.chars().filter(|c| !c.is_ascii());
    line.find(|c| c.is_whitespace() || "“”„‘’\u{200b}".contains(*c))
}

impl<'a> Node<'a> {
    pub(crate) fn value(self) -> Value<'a> {
        let text = |from| str::from_utf8(self.body.get(from..).unwrap_or(&[])).unwrap_or_default();
        let nodes = || Nodes(self.body.get(HASH_BYTES..).unwrap_or(&[]));
        match (self.kind, self.body) {
            (LIST, _) => Value::List(nodes()),
            (TABLE, _) => Value::Table(nodes()),
            (INTEGER, [radix, ..]) => Value::Integer { digits: text(1), radix: (*radix).into() },
            (FLOAT, _) => Value::Float(text(0)),
            (BOOLEAN, body) => Value::Boolean(body == [1]),
            (TIME, _) => Value::Time(text(0)),
            _ => Value::Text(text(0)),
        }
    }
}

/// What it says, and not where or how it is written.
impl Hash for Node<'_> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        let length = if matches!(self.kind, LIST | TABLE) { HASH_BYTES } else { self.body.len() };
        (self.kind, self.key, self.body.get(..length)).hash(state);
    }
}

impl<'a> Iterator for Nodes<'a> {
    type Item = Node<'a>;

    fn next(&mut self) -> Option<Node<'a>> {
        let kind = *self.0.split_off_first()?;
        let mut number = || Some(u32::from_ne_bytes(*self.0.split_off(..4)?.first_chunk()?));
        let (line, key, body) = (number()?, number()? as usize, number()? as usize);
        let key = str::from_utf8(self.0.split_off(..key)?).ok()?;
        Some(Node { kind, line, key, body: self.0.split_off(..body)? })
    }
}

struct Writer {
    bytes: Vec<u8>,
    /// Where each line of the text ends.
    breaks: Vec<usize>,
}

impl Writer {
    fn line(&self, offset: usize) -> u32 {
        short(self.breaks.partition_point(|end| *end < offset) + 1)
    }

    fn node(&mut self, key: &str, offset: usize, value: &DeValue<'_>) {
        let start = self.bytes.len();
        self.bytes.push(0);
        for number in [self.line(offset), short(key.len()), 0] {
            self.bytes.extend_from_slice(&number.to_ne_bytes());
        }
        let key_start = self.bytes.len();
        self.bytes.extend_from_slice(key.as_bytes());
        let body_start = self.bytes.len();
        self.bytes[start] = self.body(value);
        let length = short(self.bytes.len() - body_start);
        self.bytes[key_start - 4..key_start].copy_from_slice(&length.to_ne_bytes());
    }

    /// Returns the value's kind.
    fn body(&mut self, value: &DeValue<'_>) -> u8 {
        let mut plain = |kind, parts: &[&[u8]]| {
            parts.iter().for_each(|part| self.bytes.extend_from_slice(part));
            kind
        };
        match value {
            DeValue::String(text) => plain(TEXT, &[text.as_bytes()]),
            DeValue::Integer(number) => {
                let radix = number.radix().try_into().unwrap_or(u8::MAX);
                plain(INTEGER, &[&[radix], number.as_str().as_bytes()])
            }
            DeValue::Float(number) => plain(FLOAT, &[number.as_str().as_bytes()]),
            DeValue::Boolean(flag) => plain(BOOLEAN, &[&[(*flag).into()]]),
            DeValue::Datetime(time) => plain(TIME, &[time.to_string().as_bytes()]),
            DeValue::Array(items) => {
                self.nodes(LIST, items.iter().map(|it| ("", it.span().start, it.get_ref())))
            }
            DeValue::Table(table) => self.nodes(
                TABLE,
                table.iter().map(|(key, it)| (&**key.get_ref(), key.span().start, it.get_ref())),
            ),
        }
    }

    fn nodes<'v>(
        &mut self,
        kind: u8,
        nodes: impl Iterator<Item = (&'v str, usize, &'v DeValue<'v>)>,
    ) -> u8 {
        let first = self.bytes.len() + HASH_BYTES;
        self.bytes.resize(first, 0);
        nodes.for_each(|(key, offset, value)| self.node(key, offset, value));
        let mut hasher = DefaultHasher::new();
        Nodes(&self.bytes[first..]).for_each(|node| node.hash(&mut hasher));
        self.bytes[first - HASH_BYTES..first].copy_from_slice(&hasher.finish().to_ne_bytes());
        kind
    }
}

/// A file's limit is far below what this holds.
fn short(number: usize) -> u32 {
    number.try_into().unwrap_or(u32::MAX)
}
