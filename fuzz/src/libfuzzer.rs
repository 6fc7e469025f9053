//! Hands a test's thread to libFuzzer: see "Using libFuzzer as a library" at
//! <https://llvm.org/docs/LibFuzzer.html>.
#![allow(unsafe_code, reason = "libFuzzer has a C interface")]

use std::cell::Cell;
use std::ffi::{CString, c_char, c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::{env, fs, process, ptr, slice};

use nix::sys::signal::{SigSet, Signal, raise};
use rustix::time::{ClockId, clock_gettime};

/// An input fails if it takes a minute, or if memory passes the cap of the benchmarks.
const LIMITS: [&str; 3] = ["-timeout=60", "-rss_limit_mb=256", "-max_len=16384"];

type Check<'a> = &'a mut dyn FnMut(&[u8]) -> bool;
type Callback = extern "C" fn(*const u8, usize) -> c_int;

unsafe extern "C" {
    fn LLVMFuzzerRunDriver(argc: *mut c_int, argv: *mut *mut *mut c_char, run: Callback) -> c_int;
}

thread_local! {
    /// The `Check` of the search that this thread is in.
    static CHECK: Cell<*mut c_void> = const { Cell::new(ptr::null_mut()) };
}

/// Ends the process, with a failure at the first fault. The input that shows it is left in the
/// folder with the others, so the next search tries it at once.
pub(crate) fn search(seeds: &[Vec<u8>], in_corpus: &[&str], check: Check<'_>) {
    let variable = |name| env::var(name).expect("a variable that scripts/fuzz sets");
    let (folder, seconds) = (variable("DEVLEASE_FUZZ_FOLDER"), variable("DEVLEASE_FUZZ_SECONDS"));
    for (index, seed) in seeds.iter().enumerate() {
        fs::write(Path::new(&folder).join(format!("seed-{index}")), seed).expect("write a seed");
    }
    let mut args = Vec::from(["fuzz", "-print_final_stats=1"].map(String::from));
    args.extend(LIMITS.map(String::from));
    args.extend([format!("-artifact_prefix={folder}/"), folder]);
    if let Ok(corpus) = env::var("DEVLEASE_CORPUS") {
        args.extend(in_corpus.iter().map(|part| format!("{corpus}/{part}")));
    }
    let argument = |text| CString::new(text).expect("no NUL").into_raw();
    let mut args: Vec<_> = args.into_iter().map(argument).collect();
    let mut count = c_int::try_from(args.len()).expect("a few arguments");
    args.push(ptr::null_mut());

    // Its own limit is on the wall clock, so a busy machine would search less. This signal ends it well.
    let seconds = seconds.parse().expect("a number of seconds");
    let mut check: Check<'_> = &mut |input| {
        if clock_gettime(ClockId::ProcessCPUTime).tv_sec >= seconds {
            raise(Signal::SIGUSR1).expect("a signal");
        }
        check(input)
    };
    // libFuzzer sees a hang only if its alarm reaches this thread. The script blocks it in the others.
    SigSet::from(Signal::SIGALRM).thread_unblock().expect("a signal mask");
    CHECK.set((&raw mut check).cast());
    // SAFETY: `args` holds `count` C strings, which are never freed, and then a null.
    unsafe { LLVMFuzzerRunDriver(&mut count, &mut args.as_mut_ptr(), run) };
}

/// A panic becomes an abort, which libFuzzer reports.
extern "C" fn run(data: *const u8, size: usize) -> c_int {
    // SAFETY: libFuzzer calls this only from within `search`, on its thread and one call at a time,
    // so the check is alive and not otherwise borrowed.
    let check = unsafe { &mut *CHECK.get().cast::<Check<'_>>() };
    // SAFETY: libFuzzer passes a buffer of `size` bytes, which is not null even if it is empty.
    let input = unsafe { slice::from_raw_parts(data, size) };
    catch_unwind(AssertUnwindSafe(|| check(input))).map_or_else(|_| process::abort(), |_| 0)
}
