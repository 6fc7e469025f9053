//! IP files: their headers, and the catalogue that finds them.

mod artifact;
mod catalogue;
mod copies;
mod download;
mod folder;
pub mod header;
mod index;
mod lock;
mod manage;
mod reference;
mod remote;
mod shipped;
mod signature;
mod source;
pub mod stream;
#[cfg(test)]
mod tests;
pub mod transfer;

pub use catalogue::FileCatalogue;
pub use reference::Reference;
pub use source::Source;
pub use {
    manage::{AddOptions, Build, BuildState, PushOptions},
    shipped::{ContainerFiles, HandedCatalogue, HandedFile, ShippedCatalogue},
    signature::Signature,
    stream::Progress,
};
