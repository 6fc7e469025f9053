//! An OCI runtime that leases devices, and leaves the rest to runc or crun.
//!
//! It has C's `main`. Rust's first reads `/proc/self/maps`, only to name a stack overflow, and that
//! is a twentieth of a lease. The rest of what it does is done here.
#![no_main]
#![expect(unsafe_code, reason = "C's entry point")]

use std::ffi::{CStr, OsStr, c_char, c_int};
use std::os::unix::ffi::OsStrExt;
use std::panic;

use nix::libc;

#[unsafe(no_mangle)]
extern "C" fn main(count: c_int, args: *const *const c_char) -> c_int {
    // SAFETY: no other thread runs yet, and the only pointer is to a literal.
    unsafe {
        // A reader that has gone must not end us before a lease is given back.
        libc::signal(libc::SIGPIPE, libc::SIG_IGN);
        // Memory that went back to the kernel in mid-start would have to be paged in again.
        #[cfg(target_env = "gnu")]
        for threshold in [libc::M_TRIM_THRESHOLD, libc::M_MMAP_THRESHOLD] {
            libc::mallopt(threshold, 1 << 20);
        }
        // A file of the store must not take the place of a closed standard stream.
        for stream in 0..3 {
            if libc::fcntl(stream, libc::F_GETFD) < 0 {
                libc::open(c"/dev/null".as_ptr(), libc::O_RDWR);
            }
        }
    }
    // SAFETY: C passes `count` strings, which last as long as the process.
    let arg = |index| unsafe { CStr::from_ptr(*args.offset(index as isize)) };
    let args: Vec<_> = (1..count).map(|it| OsStr::from_bytes(arg(it).to_bytes()).into()).collect();
    panic::catch_unwind(|| devlease::wrapper::main(&args)).map_or(101, c_int::from)
}
