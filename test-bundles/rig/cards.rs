//! A card is a file that holds the name of its design. Whoever works on it locks it, so the kernel
//! notices two at once, however briefly they meet.

use std::fs::File;
use std::io::ErrorKind;

use anyhow::Result;

use crate::{FOLDER, log};

/// Has the card for as long as the file is open.
pub(crate) fn take(card: &str, is_shared: bool, who: &str) -> Result<File> {
    let file = File::open(FOLDER.join(card))?;
    if if is_shared { file.try_lock_shared() } else { file.try_lock() }.is_err() {
        log(format!("fault {card} was still in use when it was given to {who}"));
    }
    Ok(file)
}

/// Whether the kernel keeps this thread from a node. With no driver, opening one fails either way.
pub(crate) fn is_shut(node: &str) -> bool {
    File::open(node)
        .is_err_and(|it| matches!(it.kind(), ErrorKind::PermissionDenied | ErrorKind::NotFound))
}
