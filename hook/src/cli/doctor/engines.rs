//! Checks of how the engines reach devlease. They read files, and never ask an engine.

use allocator_lib::host::tool;
use anyhow::Result;
use rustix::fs::Access;

use super::Finding;
use crate::cli::output::counted;
use crate::engines::{Place, RECORDS, Registration, Way, cdi, nri};

pub(super) fn all() -> Vec<Finding> {
    let unreadable = |error| Finding::warning("engine", error, "Correct the file, or run as root");
    let places = match Place::all(RECORDS.as_ref()) {
        Ok(places) => places,
        Err(error) => return vec![unreadable(error)],
    };
    let of_place = |place| registrations(place).unwrap_or_else(|error| vec![unreadable(error)]);
    let findings: Vec<_> = places.iter().flat_map(of_place).collect();
    if findings.is_empty() { vec![unregistered()] } else { findings }
}

fn registrations(place @ Place { engine, path }: &Place) -> Result<Vec<Finding>> {
    let Some(engine) = engine else {
        let count = Some(cdi::generated(path)?.len()).filter(|count| *count > 0);
        let message = |count| format!("{} has {}", path.display(), counted(count, "CDI spec"));
        return Ok(Vec::from_iter(count.map(|count| Finding::ok("engine", message(count)))));
    };
    let configure = place.command()?;
    let check = |Registration { way, file, program, .. }: Registration| {
        let fact = format!("{engine} has devlease as {way}, in {}", file.display());
        let found = match program.to_str().filter(|name| !name.contains('/')) {
            Some(name) => tool::find(name),
            None => Some(program.clone()),
        };
        match found.is_some_and(|found| rustix::fs::access(found, Access::EXEC_OK).is_ok()) {
            true if way == Way::Plugin && !nri::is_running(&file) => Finding::warning(
                "engine",
                format!("{fact}, but it isn't running"),
                format!("Check that NRI is on, and then: systemctl restart {engine}"),
            ),
            true => Finding::ok("engine", fact),
            false => Finding::failure(
                "engine",
                format!("{fact}, but {} can't be run", program.display()),
                format!("Register it again, or add --remove: {configure}"),
            ),
        }
    };
    Ok(engine.registrations(path)?.into_iter().map(check).collect())
}

/// It is no failure, since `devlease run` and Kubernetes need no engine.
fn unregistered() -> Finding {
    let fix = "devlease setup, or for one engine devlease configure ENGINE";
    Finding::warning("engine", "devlease is registered with no engine", fix)
}
