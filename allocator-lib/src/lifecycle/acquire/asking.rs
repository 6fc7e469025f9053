//! What a caller knows about a request, and what it wants of the wait.

use std::sync::Arc;

use crate::host::limiter::Shm;
use crate::host::{Cancel, Progress};
use crate::model::{Caller, IpId, Process};

/// What devlease's own programs know about a request, apart from its text.
#[derive(Clone, Default)]
pub struct Asking {
    /// The user that the kernel vouches for, if there is one.
    pub caller: Option<Caller>,
    /// Ends the wait from another thread.
    pub cancel: Option<Cancel>,
    /// Whether the owner only stands in for a container, which the lease is handed over to later.
    pub is_pending: bool,
    /// Is told where the request stands, in words, when it joins the queue and when that changes.
    pub on_wait: Option<OnWait>,
    /// Is told how the loading of its cards goes.
    pub progress: Option<Progress>,
    /// The name, in the allocator's catalogue, of a file that the owner has come with.
    pub own_ip: Option<IpId>,
    /// Another process, which is going to be enclosed. The kernel takes longer to move it than all else
    /// that a grant needs, so if the request waits, that is done meanwhile.
    pub to_enclose: Option<Process>,
    /// The /dev/shm of a container that root starts, if a limiter can have it too.
    pub shm: Option<Shm>,
}

/// See [`Asking::on_wait`].
pub type OnWait = Arc<dyn Fn(&str) + Send + Sync>;
