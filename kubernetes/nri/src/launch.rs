//! Life as a plugin that its engine has launched.
//!
//! An engine launches a plugin once, before it creates any container, and never again. So what it has
//! launched only keeps a child running, which comes back through the engine's socket.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Instant;
use std::{env, io, thread};

use anyhow::{Context, Result};
use devlease::engines::nri;

use crate::PAUSE;

/// If an engine has run this program itself, through a link in its folder, becomes the shell that
/// `devlease configure` would have put there.
pub(crate) fn become_script_if_linked() -> Result<()> {
    let link = env::var_os("NRI_PLUGIN_SOCKET").and(env::args_os().next());
    let Some(link) = link else { return Ok(()) };
    let script = nri::launch(r#""$0" --script="$1""#);
    let error =
        Command::new("/bin/sh").args(["-c", &script]).arg(env::current_exe()?).arg(link).exec();
    Err(error).context("cannot run /bin/sh")
}

/// Takes any connection off stdin. Left there, it would hide the server's end from the engine.
pub(crate) fn take_connection() -> Result<Option<UnixStream>> {
    let stdin = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    nix::unistd::dup2_stdin(File::open("/dev/null")?)?;
    Ok(stdin.metadata()?.file_type().is_socket().then(|| OwnedFd::from(stdin).into()))
}

/// Runs the server again whenever it ends, for as long as the plugin `is_wanted`.
pub(crate) fn keep_running(
    mut connection: Option<UnixStream>,
    is_wanted: impl Fn() -> bool,
) -> Result<()> {
    // By its path, so that an upgrade's is run.
    let program = env::current_exe().context("cannot tell where devlease-nri is installed")?;
    while is_wanted() {
        let began = Instant::now();
        let stdin = connection.take().map_or_else(Stdio::null, |it| OwnedFd::from(it).into());
        let server =
            Command::new(&program).args(env::args_os().skip(1)).arg("--kept").stdin(stdin).spawn();
        match server.and_then(|mut server| server.wait()) {
            Ok(status) if status.success() => {}
            Ok(status) => log::warn!("the NRI plugin has ended ({status}), and starts again"),
            Err(error) => log::warn!("cannot run {program:?}: {error}"),
        }
        thread::sleep(PAUSE.saturating_sub(began.elapsed()));
    }
    Ok(())
}
