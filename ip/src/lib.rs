//! IP files: their headers, and the catalogue that finds them.

mod catalogue;
mod download;
mod folder;
pub mod header;
mod index;
mod lock;
mod manage;
mod shipped;
mod source;
pub mod stream;
#[cfg(test)]
mod tests;

pub use catalogue::FileCatalogue;
pub use source::Source;
pub use {
    manage::{AddOptions, Build, BuildState},
    shipped::{ContainerFiles, HandedCatalogue, HandedFile, ShippedCatalogue},
    stream::Progress,
};
