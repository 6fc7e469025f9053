//! The ledger's index: a few numbers for each lease, by which an operation finds those that concern it.
//!
//! Only an *ordinary* lease is described: an active one, with whole devices of one pool and no tie to
//! anything else. Any other may concern anybody.

use std::io::{self, Write};
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use base64::write::EncoderWriter;
use serde::{Deserialize, Serialize};

use crate::host::fence::Held;
use crate::model::{Lease, LeaseState, NodeNumber, OwnerKind, PoolName, Waiter, short_hash};

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Index {
    /// The pools that are waited for, unless the queue may concern anybody.
    pub(super) wanted: Option<Vec<PoolName>>,
    /// The lengths of the ledger's text before the leases, and after them.
    pub(super) around: [u64; 2],
    pools: Vec<PoolName>,
    /// The words of each lease, which end with its length. As JSON's numbers, or even as one of its
    /// strings, those of a thousand leases would take half a millisecond at each look.
    #[serde(skip)]
    words: Vec<Bytes>,
}

/// The words come last, in base64.
const AROUND_WORDS: [&[u8]; 2] = [br#","words":""#, br#""}"#];

/// A [`Word`] as it is stored.
type Bytes = [u8; 8];

/// A [`Kind`] in the lowest bits, and a value above them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Word(u64);

#[derive(Clone, Copy)]
enum Kind {
    Length,
    /// A position in [`Index::pools`].
    Pool,
    /// The hash of a lease's id, an owner's id or a node's path. Two alike only cost a closer look.
    Name,
    /// The hash of a device's pool and id.
    Device,
    Number,
    Cgroup,
    Confined,
    Unfenced,
}

const KIND_BITS: u32 = 3;

impl Word {
    pub(super) fn name(name: &str) -> Self {
        Self::new(Kind::Name, short_hash(name.bytes()).into())
    }

    pub(super) fn path(path: &Path) -> Self {
        let bytes = path.as_os_str().as_encoded_bytes();
        Self::new(Kind::Name, short_hash(bytes.iter().copied()).into())
    }

    pub(super) fn device(pool: &PoolName, id: &str) -> Self {
        let bytes = pool.as_str().bytes().chain([b':']).chain(id.bytes());
        Self::new(Kind::Device, short_hash(bytes).into())
    }

    pub(super) fn number(number: NodeNumber) -> Self {
        Self::new(Kind::Number, number.to_bits())
    }

    fn new(kind: Kind, value: u64) -> Self {
        Self(value << KIND_BITS | kind as u64)
    }

    fn of(bytes: &Bytes) -> Self {
        Self(u64::from_le_bytes(*bytes))
    }

    fn bytes(self) -> Bytes {
        self.0.to_le_bytes()
    }

    fn value(self, kind: Kind) -> Option<u64> {
        (self.0 % (1 << KIND_BITS) == kind as u64).then_some(self.0 >> KIND_BITS)
    }
}

/// What the index has on one lease.
#[derive(Clone, Copy)]
pub(super) struct Entry<'a> {
    /// The pool of an ordinary lease.
    pub(super) pool: Option<&'a PoolName>,
    words: &'a [Bytes],
}

impl<'a> Entry<'a> {
    pub(super) fn words(self) -> impl DoubleEndedIterator<Item = Word> {
        self.words.iter().map(Word::of)
    }

    /// The length of the lease's text.
    pub(super) fn length(self) -> u64 {
        self.words().next_back().and_then(|word| word.value(Kind::Length)).unwrap_or_default()
    }

    pub(super) fn devices(self) -> impl Iterator<Item = Word> {
        self.words().filter(|word| word.value(Kind::Device).is_some())
    }

    pub(super) fn numbers(self) -> impl Iterator<Item = NodeNumber> {
        self.words().filter_map(|word| word.value(Kind::Number)).map(NodeNumber::from_bits)
    }

    /// What the fence must know of an ordinary lease.
    pub(super) fn held(self) -> impl Iterator<Item = Held<'a>> {
        let find = |kind| self.words().find_map(|word| word.value(kind));
        let cgroup = find(Kind::Cgroup);
        let (is_confined, is_fenced) =
            (find(Kind::Confined).is_some(), find(Kind::Unfenced).is_none());
        let held =
            move |number| Some(Held { pool: self.pool?, number, cgroup, is_fenced, is_confined });
        self.numbers().filter_map(held)
    }
}

impl Index {
    pub(super) fn parse(text: &[u8]) -> Option<Self> {
        let [before, after] = AROUND_WORDS;
        let (rest, encoded) =
            text.split_at(text.windows(before.len()).position(|it| it == before)?);
        let encoded = encoded[before.len()..].strip_suffix(after)?;
        let count = |bytes: usize| bytes / size_of::<Bytes>();
        let mut words =
            vec![Bytes::default(); count(base64::decoded_len_estimate(encoded.len())) + 1];
        let length = BASE64_STANDARD.decode_slice(encoded, words.as_flattened_mut()).ok()?;
        words.truncate(count(length));
        Some(Self { words, ..serde_json::from_slice(&[rest, b"}"].concat()).ok()? })
    }

    pub(super) fn write(&self, to: &mut impl Write) -> io::Result<()> {
        let mut rest = serde_json::to_vec(self)?;
        rest.splice(rest.len() - 1.., AROUND_WORDS[0].iter().copied());
        to.write_all(&rest)?;
        let mut encoder = EncoderWriter::new(to, &BASE64_STANDARD);
        encoder.write_all(self.words.as_flattened())?;
        encoder.finish()?.write_all(AROUND_WORDS[1])
    }

    /// For the leases of `other`, and a few more.
    pub(super) fn make_room_for(&mut self, other: &Self) {
        self.words.reserve(other.words.len() + 64);
    }

    pub(super) fn of_queue(queue: &[Waiter]) -> Self {
        let mut wanted = Vec::from_iter(queue.iter().flat_map(Waiter::pools));
        wanted.sort_unstable();
        wanted.dedup();
        let is_apart = queue.iter().all(|it| !it.binds() && it.terms.booking.is_none());
        Self { wanted: is_apart.then(|| wanted.into_iter().cloned().collect()), ..Self::default() }
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = Entry<'_>> {
        self.words.split_inclusive(|word| Word::of(word).value(Kind::Length).is_some()).map(
            |words| {
                let position =
                    Word::of(&words[0]).value(Kind::Pool).and_then(|it| usize::try_from(it).ok());
                Entry { pool: position.and_then(|it| self.pools.get(it)), words }
            },
        )
    }

    pub(super) fn add(&mut self, lease: &Lease, length: usize) {
        let mut words = Vec::new();
        if let Some(pool) = sole_pool(lease).filter(|_| is_ordinary(lease)) {
            self.add_pool(pool);
            let access = &lease.access;
            words.extend([Word::name(lease.id.as_str()), Word::name(&lease.owner.id)]);
            words.extend(access.cgroup_ids().map(|id| Word::new(Kind::Cgroup, id)));
            words.extend((!access.confined_in.is_empty()).then(|| Word::new(Kind::Confined, 0)));
            words.extend((!access.is_fenced).then(|| Word::new(Kind::Unfenced, 0)));
            for device in &lease.devices {
                words.push(Word::device(pool, device.id.as_str()));
                words.extend(device.nodes.iter().map(|node| Word::path(node)));
                words.extend(device.numbers.iter().copied().map(Word::number));
            }
        }
        words.push(Word::new(Kind::Length, length as u64));
        self.words.extend(words.into_iter().map(Word::bytes));
    }

    /// Adds an ordinary lease of another index.
    pub(super) fn carry_over(&mut self, entry: Entry<'_>) {
        entry.pool.into_iter().for_each(|pool| self.add_pool(pool));
        self.words.extend(&entry.words[1..]);
    }

    fn add_pool(&mut self, pool: &PoolName) {
        let position = self.pools.iter().rposition(|it| it == pool).unwrap_or_else(|| {
            self.pools.push(pool.clone());
            self.pools.len() - 1
        });
        self.words.push(Word::new(Kind::Pool, position as u64).bytes());
    }
}

fn sole_pool(lease: &Lease) -> Option<&PoolName> {
    let pool = &lease.devices.first()?.pool;
    let mut all = lease.devices.iter().map(|it| &it.pool).chain(&lease.access.confined_in);
    all.all(|it| it == pool).then_some(pool)
}

fn is_ordinary(lease: &Lease) -> bool {
    let Lease { access, devices, .. } = lease;
    let has_ties = lease.is_joined
        || lease.ending.is_some()
        || lease.whole_pool.is_some()
        || lease.numa.is_some()
        || lease.terms.booking.is_some()
        || !lease.volumes.is_empty()
        || !lease.volumes_to_delete.is_empty()
        || devices.iter().any(|it| it.shared || it.on_demand);
    // All that the fence does for it must follow from `Held`.
    let needs_no_numbers = access.is_fenced && access.confined_in.is_empty();
    let is_plainly_held = lease.owner.kind != OwnerKind::Hold
        && !access.is_over
        && !access.is_observer()
        && access.common.is_empty()
        && access.cgroup_ids().count() <= 1
        && access.cgroup_ids().all(|id| id.leading_zeros() >= KIND_BITS)
        && (needs_no_numbers || devices.iter().all(|it| !it.numbers.is_empty()));
    lease.state() == LeaseState::Active && !has_ties && is_plainly_held
}
