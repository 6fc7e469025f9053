//! IP as OCI artifacts: a layer for each file, named by its title, as ORAS makes them.

mod manifest;
mod push;
mod repository;

pub(crate) use manifest::Manifest;
pub(crate) use push::push;
pub(crate) use repository::{Fallback, Repository};
