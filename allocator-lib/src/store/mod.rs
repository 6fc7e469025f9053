//! The store: JSON files that are changed under one lock and replaced whole.
//!
//! Everything that ends with the boot lies in a folder named after the boot. It needs no fsync,
//! since a file torn by a power cut can't be mistaken for today's. docs/architecture.md has the
//! layout.

pub(crate) mod access;
pub(crate) mod bookings;
mod copies;
mod error;
pub(crate) mod fence;
mod folders;
mod format_1;
pub(crate) mod history;
mod json;
pub(crate) mod lease_file;
mod ledger;
mod lock;
pub(crate) mod marks;
pub(crate) mod rebuild;
pub(crate) mod records;
mod transaction;
pub(crate) mod volumes;

pub use error::StoreError;
pub(crate) use folders::Store;
pub(crate) use ledger::{Focus, Glance, Taken};
pub(crate) use transaction::{
    Transaction, lock, lock_part, lock_part_after, read, read_part, try_lock,
};
