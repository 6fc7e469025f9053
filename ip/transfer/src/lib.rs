//! The process that talks to web servers and OCI registries for devlease's other processes.
//!
//! [`devlease_ip::transfer`] starts it, and describes what they say to each other.

mod challenge;
mod credentials;
mod http;
mod registry;
mod resolver;
mod tls;

use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::{env, process, thread};

use anyhow::Result;
use devlease_ip::transfer::{self, Failure, Job, Task};
use rustix::process::{Signal, set_parent_process_death_signal};

use http::{Client, Response};
use registry::Registry;

/// Does a job and exits, if this process was started for one. Otherwise it returns, and the
/// process will have its transfers done by its own program.
pub fn serve_if_asked() {
    if env::args_os().nth(1).is_none_or(|argument| argument != transfer::ARGUMENT) {
        return transfer::runs_in_this_program();
    }
    let result = serve();
    // Whoever is still writing an upload would get SIGPIPE.
    let _ = io::copy(&mut io::stdin(), &mut io::sink());
    result.map_or_else(|error| fail(&error), |()| process::exit(0))
}

fn fail(error: &anyhow::Error) -> ! {
    let _ = writeln!(io::stderr(), "{error:#}");
    process::exit(Failure::of(error).map_or(1, |kind| kind as i32))
}

fn serve() -> Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    let mut line = String::new();
    io::stdin().read_line(&mut line)?;
    let job: Job = serde_json::from_str(&line)?;
    let limit = job.limit;
    // One limit for everything: names, credential helpers and a server that trickles.
    thread::spawn(move || {
        thread::sleep(limit);
        fail(&Failure::Passing.because("the server did not answer in time"))
    });
    let registry = |reference| Registry::new(reference, &job);
    match &job.task {
        Task::Get(url) => relay(Client::new(&job, None)?.download(url)?),
        Task::GetManifest(of, known) => {
            registry(of)?.manifest(known.as_deref())?.map_or(Ok(()), relay)
        }
        Task::GetBlob(of) => relay(registry(of)?.blob()?),
        Task::PutBlob(to, size) => registry(to)?.put_blob(&mut io::stdin().take(*size), *size),
        Task::PutManifest(to) => {
            registry(to)?.put_manifest(io::read_to_string(io::stdin())?.as_bytes())
        }
    }
}

fn relay(response: Response) -> Result<()> {
    // The standard library's own would look for lines in it.
    let mut output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let body = response.into_body();
    writeln!(output, "{}", body.content_length().map(|it| it.to_string()).unwrap_or_default())?;
    let copied = io::copy(&mut BufReader::with_capacity(1 << 16, body.into_reader()), &mut output);
    copied.map_err(|error| Failure::Passing.because(format!("the transfer broke off: {error}")))?;
    Ok(())
}
