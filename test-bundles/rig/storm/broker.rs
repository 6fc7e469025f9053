//! The broker, which is killed under its users.

use std::os::unix::net::UnixStream;
use std::process::{Child, Stdio};
use std::sync::Mutex;

use rustix::net::sockopt::socket_peercred;
use rustix::process::Pid;
use test_bundles::{SOCKET, wait_until};

use super::call::{children, installed, kill};

pub(super) struct Broker(Mutex<Child>);

impl Broker {
    pub(super) fn start() -> Self {
        Self(Mutex::new(serve()))
    }

    /// Kills its workers, whomever they serve, and returns how many there were.
    pub(super) fn kill_workers(&self) -> usize {
        let broker = self.0.lock().expect("the broker");
        children(broker.id()).iter().filter(|(_, worker)| kill(worker)).count()
    }

    pub(super) fn kill_and_restart(&self) {
        let mut broker = self.0.lock().expect("the broker");
        stop(&mut broker);
        *broker = serve();
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        stop(self.0.get_mut().expect("the broker"));
    }
}

fn stop(broker: &mut Child) {
    assert_eq!(broker.try_wait().expect("poll the broker"), None, "the broker has ended");
    broker.kill().and_then(|()| broker.wait()).expect("kill the broker");
}

fn serve() -> Child {
    let mut serve = installed("devlease");
    let broker = serve.arg("serve").stderr(Stdio::null()).spawn().expect("start the broker");
    // The last one's socket may still be open.
    let listener = || socket_peercred(UnixStream::connect(SOCKET).ok()?).ok().map(|it| it.pid);
    wait_until("the broker listens", || listener() == Some(Pid::from_child(&broker)));
    broker
}
