//! A hash map in the kernel, from two numbers to one.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};

use super::call::{address, bpf, bpf_open, describe, name_field};

const MAP_CREATE: u32 = 0;
const MAP_UPDATE_ELEM: u32 = 2;
const MAP_DELETE_ELEM: u32 = 3;
const MAP_GET_FD_BY_ID: u32 = 14;
const MAP_LOOKUP_BATCH: u32 = 24;

const MAP_TYPE_HASH: u32 = 1;
const KEY_BYTES: u32 = 16;
const VALUE_BYTES: u32 = 8;

/// How many entries are read with one call.
const BATCH: u32 = 256;

pub(crate) type Key = [u64; 2];
/// Keys with their values.
pub(crate) type Entries = Vec<(Key, u64)>;

pub(crate) struct Map(OwnedFd);

#[repr(C)]
struct EntryRequest {
    map: RawFd,
    _unused: u32,
    key: u64,
    value: u64,
}

impl Map {
    pub(crate) fn new(name: &str, capacity: u32) -> io::Result<Self> {
        #[repr(C)]
        struct Request {
            shape: [u32; 4],
            _flags_to_node: [u32; 3],
            name: [u8; 16],
        }
        let shape = [MAP_TYPE_HASH, KEY_BYTES, VALUE_BYTES, capacity];
        let mut request = Request { shape, _flags_to_node: [0; 3], name: name_field(name) };
        // SAFETY: the request holds no address, and the command returns a new descriptor.
        unsafe { bpf_open(MAP_CREATE, &mut request) }.map(Self)
    }

    /// The map with this id, if it has the shape of those that [`new`](Self::new) makes.
    pub(super) fn with_id(id: u32) -> io::Result<Self> {
        // SAFETY: the request is the id alone, and the command returns a new descriptor.
        let map = unsafe { bpf_open(MAP_GET_FD_BY_ID, &mut [id]) }?;
        // The start of `struct bpf_map_info`.
        let mut info = [0u32; 4];
        // SAFETY: this much of it holds no address.
        unsafe { describe(&map, &mut info) }?;
        match info {
            [MAP_TYPE_HASH, _, KEY_BYTES, VALUE_BYTES] => Ok(Self(map)),
            _ => Err(io::Error::other(format!("map {id} is not of devlease's making"))),
        }
    }

    pub(crate) fn descriptor(&self) -> RawFd {
        self.0.as_raw_fd()
    }

    pub(crate) fn entries(&self) -> io::Result<Entries> {
        #[repr(C)]
        struct Request {
            from: u64,
            next: u64,
            keys: u64,
            values: u64,
            count: u32,
            map: RawFd,
        }
        let (mut keys, mut values) = ([Key::default(); BATCH as usize], [0u64; BATCH as usize]);
        let (mut entries, mut bucket) = (Vec::new(), 0u32);
        loop {
            let position = address(&raw mut bucket);
            let mut request = Request {
                from: position,
                next: position,
                keys: address(keys.as_mut_ptr()),
                values: address(values.as_mut_ptr()),
                count: BATCH,
                map: self.descriptor(),
            };
            // SAFETY: the kernel writes at most `count` keys and values, of the sizes that every
            // `Map` has, and a hash map's position is a `u32`.
            let is_last = match unsafe { bpf(MAP_LOOKUP_BATCH, &mut request) } {
                Err(error) if error.kind() == io::ErrorKind::NotFound => true,
                read => read.map(|_| false)?,
            };
            let count = request.count as usize;
            entries.extend(keys.iter().copied().zip(values.iter().copied()).take(count));
            if is_last {
                return Ok(entries);
            }
        }
    }

    /// Fails with [`io::ErrorKind::ArgumentListTooLong`] if the map is full.
    pub(crate) fn insert(&self, key: &Key, value: u64) -> io::Result<()> {
        let mut request = self.request(key, address(&raw const value));
        // SAFETY: the kernel reads a key and a value, of the sizes that every `Map` has.
        unsafe { bpf(MAP_UPDATE_ELEM, &mut request) }.map(drop)
    }

    pub(crate) fn remove(&self, key: &Key) -> io::Result<()> {
        // SAFETY: the kernel reads a key, of the size that every `Map` has.
        unsafe { bpf(MAP_DELETE_ELEM, &mut self.request(key, 0)) }.map(drop)
    }

    fn request(&self, key: &Key, value: u64) -> EntryRequest {
        EntryRequest { map: self.descriptor(), _unused: 0, key: address(key), value }
    }
}
