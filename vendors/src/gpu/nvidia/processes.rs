//! Who computes on which card or MIG instance, as nvidia-smi lists them.

use std::collections::BTreeMap;
use std::thread;

use allocator_lib::Call;

use super::cards::Card;
use super::smi::{Smi, with_half_the_time};
use crate::gpu::field;

/// It has a context on each card that it serves, whether or not it has clients.
const MPS_SERVER: &str = "nvidia-cuda-mps-server";

struct Process {
    /// 0 if nvidia-smi keeps it from us.
    pid: u32,
    /// Its GPU instance and compute instance, as [`instance_name`] writes them.
    instance: Option<String>,
}

/// The processes of each card that could be asked, by its PCI address.
#[derive(Default)]
pub(super) struct Processes(BTreeMap<String, Vec<Process>>);

/// What tells a MIG instance from the others of its card.
pub(super) fn instance_name(gpu_instance: u32, compute_instance: u32) -> String {
    format!("{gpu_instance}/{compute_instance}")
}

impl Processes {
    pub(super) fn none(cards: &[Card]) -> Self {
        Self(cards.iter().map(|card| (card.bus_id.clone(), Vec::new())).collect())
    }

    /// One short query serves most hosts. Only a card's full report names a process's MIG instance
    /// and is sure to list the clients of MPS, and it also serves if a dead card spoils the query.
    pub(super) fn read(smi: &Smi, call: &Call, cards: &[Card]) -> Self {
        let rows = smi.compute_apps(&with_half_the_time(call), &Card::addresses(cards));
        let read = |card: &Card| {
            let listed = rows.as_ref().ok().and_then(|rows| {
                let rows = rows.iter().filter(|row| card.is_at(row.get("gpu_bus_id")));
                rows.map(|row| {
                    let is_server = row.get("process_name").is_some_and(is_mps_server);
                    let pid = row.get("pid").and_then(|pid| pid.parse().ok());
                    pid.filter(|_| !card.mig && !is_server)
                })
                .map(|pid| Some(Process { pid: pid?, instance: None }))
                .collect()
            });
            let processes = listed.or_else(|| parse(&smi.report(call, &card.bus_id).ok()?))?;
            Some((card.bus_id.clone(), processes))
        };
        Self(thread::scope(|scope| {
            let threads: Vec<_> = cards.iter().map(|card| scope.spawn(|| read(card))).collect();
            threads.into_iter().filter_map(|thread| thread.join().ok()?).collect()
        }))
    }

    /// Those on a card, or on one `instance` of it. `None` if that is unknown.
    pub(super) fn on(&self, bus_id: &str, instance: Option<&String>) -> Option<Vec<u32>> {
        let mut pids = Vec::new();
        for process in self.0.get(bus_id)? {
            if instance.is_none() || instance == Some(process.instance.as_ref()?) {
                pids.push(process.pid);
            }
        }
        Some(pids)
    }
}

fn is_mps_server(name: &str) -> bool {
    name.ends_with(MPS_SERVER)
}

/// Reads the `Processes` part of a report. It holds an excuse in place of the list for a user who
/// may not see into MIG instances.
fn parse(report: &str) -> Option<Vec<Process>> {
    let (_, part) = report.split_once("\n    Processes")?;
    let (summary, list) = part.split_once('\n').unwrap_or((part, ""));
    if !matches!(summary.trim_matches([' ', ':']), "" | "None") {
        return None;
    }
    // An entry's instance stands above its id, and the rest below.
    let entries: Vec<&str> = list.split("Process ID").collect();
    let process = |pair: &[&str]| {
        let number = |key| field(pair[0], key, ':')?.parse().ok();
        let instance = number("GPU instance ID").zip(number("Compute instance ID"));
        // C is for compute and M for a client of MPS. G, for graphics, is what display servers have.
        let computes = field(pair[1], "Type", ':')?.contains(['C', 'M']);
        let pid = field(pair[1], "", ':').and_then(|pid| pid.parse().ok()).unwrap_or(0);
        (computes && !field(pair[1], "Name", ':').is_some_and(is_mps_server))
            .then(|| Process { pid, instance: instance.map(|(gi, ci)| instance_name(gi, ci)) })
    };
    Some(entries.windows(2).filter_map(process).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_nvidia_smi_processes() {
        let seed = "GPU\n    Processes\nGPU instance ID : 7\nCompute instance ID : 0\nProcess ID : 42\nType : C\nName : python\n";
        let seeds = devlease_fuzz::seeds([seed]).and_corpus(&["gpu/full"]);
        seeds.text(|report| parse(report).is_some_and(|all| !all.is_empty()));
    }
}
