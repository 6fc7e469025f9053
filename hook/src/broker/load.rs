//! The asking end of `devlease load` through the broker.

use std::os::fd::AsFd;
use std::path::Path;

use allocator_lib::{Asking, LOAD_DIR, LOAD_SOCKET, LeasedIp};
use anyhow::{Result, anyhow, ensure};
use devlease_ip::HandedFile;
use serde_json::from_value;

use super::client::{self, BrokerError};
use super::message::Ask;

/// Has the file at `path` loaded onto `devices` of the container that this process is in.
pub fn load_from_container(
    path: &Path,
    devices: Vec<String>,
    asking: &Asking,
) -> Result<Vec<LeasedIp>> {
    ensure!(
        Path::new(LOAD_DIR).is_dir(),
        "this container may not load files of its own. Ask the operator to set own_ip for the pool"
    );
    let socket = Path::new(LOAD_DIR).join(LOAD_SOCKET);
    let max_size = client::ask(&socket, &Ask::MaxIpSize, &[], asking).map_err(|error| match error.downcast_ref() {
        Some(BrokerError::Absent(..)) => anyhow!(
            "cannot reach the host's broker, which loads for containers. Ask the operator to run \
             `systemctl restart devlease.socket` or, without systemd, `devlease serve`"
        ),
        _ => error,
    })?;
    send(&socket, &HandedFile::read(path, from_value(max_size)?)?, devices, asking)
}

pub(super) fn send(
    socket: &Path,
    file: &HandedFile,
    devices: Vec<String>,
    asking: &Asking,
) -> Result<Vec<LeasedIp>> {
    let ask =
        Ask::Load { ip: file.name().clone(), devices, signatures: file.signatures().to_vec() };
    Ok(from_value(client::ask(socket, &ask, &[file.as_fd()], asking)?)?)
}
