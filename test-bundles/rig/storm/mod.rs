//! One round of the storm. Containers and commands come and go on a few cards, and in a large pool that is
//! nearly full, while devlease is killed at random. It runs inside its host, so that a call costs no
//! more than its program.

mod broker;
mod call;
mod crowd;
mod holder;
mod stories;

use std::collections::{BTreeMap, VecDeque};
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;
use std::{env, fs, panic, thread};

use anyhow::Result;

use self::broker::Broker;
use self::crowd::{Crowd, Lodger};
use crate::log;

/// As many as the pool `lab` has cards.
const WORKERS: u64 = 6;

/// Long enough that only a hang reaches it.
const DEADLINE: Duration = Duration::from_secs(180);

struct Storm {
    /// The host's folder, whose name begins each container's id.
    host: PathBuf,
    runtime: PathBuf,
    has_fence: bool,
    broker: Broker,
    crowd: Crowd,
    calls: AtomicU64,
    /// For each kind of kill, the time within which it comes.
    reach: Mutex<BTreeMap<String, Duration>>,
}

/// Plays one story after another, as an engine or a person would.
struct Worker<'s> {
    storm: &'s Storm,
    index: u64,
    /// What its containers' and bookings' names begin with.
    name: String,
    serial: u64,
    random: u64,
    /// A container that has ended, and is deleted only after the next one.
    undeleted: Option<holder::Container>,
    /// Its part of the crowd, the oldest first.
    lodgers: VecDeque<Lodger>,
}

/// Makes at least this many `calls`, and ends with an error as soon as it sees a fault.
pub(crate) fn run(runtime: &Path, has_fence: bool, calls: u64, seed: u64) -> Result<()> {
    panic::set_hook(Box::new(|fault| {
        static FIRST: Mutex<()> = Mutex::new(());
        let _first = FIRST.lock();
        log(format!("fault {fault}"));
        // The holders end with this process.
        let keep =
            "cp -a state state-at-fault; busybox ps -o pid,ppid,stat,args >processes-at-fault";
        let _ = Command::new("sh").args(["-c", keep]).status();
        std::process::exit(1);
    }));
    copy_syslog()?;
    let storm = &Storm {
        host: env::current_dir()?,
        runtime: runtime.into(),
        has_fence,
        broker: Broker::start(),
        crowd: Crowd::of_round(seed),
        calls: AtomicU64::new(0),
        reach: Mutex::default(),
    };
    thread::scope(|scope| {
        for index in 0..WORKERS {
            scope.spawn(move || Worker::new(storm, index, seed).work(calls));
        }
    });
    Ok(())
}

/// Puts what devlease says among the lines of the log, for whoever has to explain a fault.
fn copy_syslog() -> Result<()> {
    let _ = fs::remove_file("syslog");
    let (socket, mut message) = (UnixDatagram::bind("syslog")?, [0; 4096]);
    thread::spawn(move || {
        while let Ok(length) = socket.recv(&mut message) {
            log(format!("note {}", String::from_utf8_lossy(&message[..length])));
        }
    });
    Ok(())
}

impl<'s> Worker<'s> {
    fn new(storm: &'s Storm, index: u64, seed: u64) -> Self {
        let host = storm.host.file_name().expect("a name").display();
        let (name, random) = (format!("{host}-{seed}-{index}"), seed.wrapping_mul(WORKERS) ^ index);
        Self { storm, index, name, serial: 0, random, undeleted: None, lodgers: VecDeque::new() }
    }

    fn work(mut self, calls: u64) {
        self.move_in();
        while self.storm.calls.load(Ordering::Relaxed) < calls {
            self.story();
        }
        while self.move_out() {}
        self.delete_later(None);
    }

    /// The high bits of Knuth's MMIX generator.
    fn below(&mut self, limit: u32) -> u32 {
        self.random = self.random.wrapping_mul(6364136223846793005);
        self.random = self.random.wrapping_add(1442695040888963407);
        u32::try_from(self.random >> 33).expect("31 bits") % limit
    }

    fn one_in(&mut self, count: u32) -> bool {
        self.below(count) == 0
    }

    fn new_name(&mut self) -> String {
        self.serial += 1;
        format!("{}-{}", self.name, self.serial)
    }
}

/// Has the log count something that has been seen to work.
fn saw(what: &str) {
    log(format!("saw {what}"));
}
