//! Runs nvidia-smi, and reads its answers to queries.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Instant;

use allocator_lib::Call;
use anyhow::Result;

use allocator_lib::host::tool::{Output, Tool};

const FIELDS: [&str; 11] = [
    "index",
    "pci.bus_id",
    "uuid",
    "name",
    "memory.total",
    "compute_mode",
    "retired_pages.pending",
    "mig.mode.current",
    "remapped_rows.pending",
    "remapped_rows.failure",
    "gpu_recovery_action",
];

pub(super) struct Smi {
    program: PathBuf,
    /// Where its library is, if the linker doesn't know.
    library_path: OsString,
}

/// nvidia-smi has used up its time.
#[derive(Debug, thiserror::Error)]
#[error(
    "{0:#}. If it is only slow, turn on persistence mode (`nvidia-smi -pm 1`), or raise the pool's \
     `timeout`"
)]
pub(super) struct TooSlow(anyhow::Error);

/// One card's or process's values, by the name of their field.
pub(super) struct Row(BTreeMap<String, String>);

impl Smi {
    pub(super) fn new(program: PathBuf, library_dirs: &[PathBuf]) -> Result<Self> {
        Ok(Self { program, library_path: std::env::join_paths(library_dirs)? })
    }

    pub(super) fn output(&self, call: &Call, args: &[&str]) -> Result<Output> {
        self.finish(call, Tool::new(&self.program).args(args))
    }

    /// Has it print into `file` itself, which it goes on to do after our death.
    pub(super) fn run_into(&self, call: &Call, args: &[&str], file: &Path) -> Result<()> {
        let shell = Tool::new("sh").args(["-c", r#"exec "$@" >"$0" 2>&1"#]).arg(file);
        let output = self.finish(call, shell.arg(&self.program).args(args))?;
        let said = std::fs::read_to_string(file).unwrap_or(output.stderr);
        let (words, status) = (args.join(" "), output.status);
        anyhow::ensure!(
            status.success(),
            "`nvidia-smi {words}` failed ({status}): {}",
            brief(&said)
        );
        Ok(())
    }

    fn finish(&self, call: &Call, mut tool: Tool) -> Result<Output> {
        if !self.library_path.is_empty() {
            tool = tool.env("LD_LIBRARY_PATH", &self.library_path);
        }
        let is_late = || Instant::now() >= call.deadline;
        tool.output(call).map_err(|error| if is_late() { TooSlow(error).into() } else { error })
    }

    pub(super) fn run(&self, call: &Call, args: &[&str]) -> Result<String> {
        self.output(call, args)?.success()
    }

    /// What it prints, however it exits: it fails if one card does, but still tells of the others.
    pub(super) fn listing(&self, call: &Call, args: &[&str]) -> Result<String> {
        let output = self.output(call, args)?;
        if output.stdout.contains("GPU") { Ok(output.stdout) } else { Err(output.failure()) }
    }

    /// All that it knows of one card.
    pub(super) fn report(&self, call: &Call, bus_id: &str) -> Result<String> {
        self.listing(call, &["-q", "-i", bus_id])
    }

    /// A row for each card that answers, or for those at `bus_id`, with what it is and its health.
    pub(super) fn query(&self, call: &Call, bus_id: Option<&str>) -> Result<Vec<Row>> {
        self.query_for(call, FIELDS.to_vec(), bus_id)
    }

    /// An older driver refuses the whole query for a field that it lacks, so that field is dropped
    /// and it is asked again.
    pub(super) fn query_for(
        &self,
        call: &Call,
        mut fields: Vec<&str>,
        bus_id: Option<&str>,
    ) -> Result<Vec<Row>> {
        loop {
            let query = format!("--query-gpu={}", fields.join(","));
            let card = bus_id.into_iter().flat_map(|bus_id| ["-i", bus_id]);
            let args: Vec<&str> = [&query, "--format=csv"].into_iter().chain(card).collect();
            let output = self.output(call, &args)?;
            let rows = rows(&output.stdout, "pci.bus_id");
            if !rows.is_empty() {
                return Ok(rows);
            }
            let said = format!("{}{}", output.stdout, output.stderr);
            let refused =
                |field: &&str| said.contains(&format!("\"{field}\" is not a valid field"));
            match fields.iter().position(refused) {
                Some(position) => fields.remove(position),
                // The command is long, and would bury what the tool said.
                None => anyhow::bail!("nvidia-smi said {:?} ({})", brief(&said), output.status),
            };
        }
    }

    /// A row for each process that has a compute context on one of the cards at `bus_ids`.
    pub(super) fn compute_apps(&self, call: &Call, bus_ids: &str) -> Result<Vec<Row>> {
        let query = "--query-compute-apps=gpu_bus_id,pid,process_name";
        let csv = self.run(call, &[query, "--format=csv", "-i", bus_ids])?;
        anyhow::ensure!(csv.contains("gpu_bus_id"), "nvidia-smi said {:?}", brief(&csv));
        Ok(rows(&csv, "gpu_bus_id"))
    }
}

fn brief(said: &str) -> String {
    let lines = said.lines().map(str::trim).filter(|l| !l.is_empty() && !l.contains("pci.bus_id"));
    Vec::from_iter(lines).join(" ").chars().take(300).collect()
}

/// The rows under the header, which has `key`. A dead card's line is a sentence, and is left out.
fn rows(csv: &str, key: &str) -> Vec<Row> {
    let mut lines = csv.lines().skip_while(|line| !line.contains(key));
    // A unit follows the name, as in `memory.total [MiB]`.
    let header = lines.next().into_iter().flat_map(|header| header.split(','));
    let names: Vec<&str> = header.filter_map(|name| name.split_whitespace().next()).collect();
    let row = |line: &str| {
        // The last value may be a program's name, with commas of its own.
        let values: Vec<String> =
            line.splitn(names.len(), ',').map(|value| value.trim().to_owned()).collect();
        let complete = values.len() == names.len();
        complete.then(|| Row(names.iter().map(|name| (*name).to_owned()).zip(values).collect()))
    };
    lines.filter_map(row).collect()
}

impl Row {
    /// The value, unless it is an excuse such as `[N/A]` or `[Not Supported]`.
    pub(super) fn get(&self, field: &str) -> Option<&str> {
        let value = self.0.get(field)?.as_str();
        (!value.is_empty() && !value.starts_with('[') && value != "N/A").then_some(value)
    }

    /// Why no new work should start on the card.
    pub(super) fn problem(&self) -> Option<String> {
        let is_set = |field| matches!(self.get(field), Some("Yes" | "1"));
        let mut values = FIELDS.iter().filter_map(|field| self.0.get(*field));
        if let Some(fault) =
            values.find(|v| v.contains("GPU is lost") || v.contains("requires reset"))
        {
            Some(fault.trim_matches(['[', ']']).to_owned())
        } else if let Some(action) = self.get("gpu_recovery_action").filter(|a| *a != "None") {
            Some(format!("the driver asks for this to recover it: {action}"))
        } else if is_set("remapped_rows.failure") {
            Some("its memory has faulty rows that could not be remapped".into())
        } else if is_set("remapped_rows.pending") || is_set("retired_pages.pending") {
            Some("it has faulty memory that stays in use until a reset".into())
        } else if self.get("compute_mode") == Some("Prohibited") {
            Some("its compute mode is Prohibited".into())
        } else {
            None
        }
    }
}

/// The bytes in a size such as `81559 MiB`.
pub(super) fn mebibytes(text: &str) -> Option<u64> {
    text.trim_end_matches("MiB").trim().parse::<u64>().ok()?.checked_mul(1 << 20)
}

/// The same call, for a step that may hang and must leave time for those after it.
pub(super) fn with_half_the_time(call: &Call) -> Call {
    let mut half = call.clone();
    half.limit = call.deadline.saturating_duration_since(Instant::now()) / 2;
    half.deadline = Instant::now() + half.limit;
    half
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_nvidia_smi_csv() {
        let seed = "index, pci.bus_id, memory.total [MiB], compute_mode\n0, 00000000:3B:00.0, 81559 MiB, [N/A]\n";
        devlease_fuzz::seeds([seed]).and_corpus(&["gpu/query"]).text(|csv| {
            brief(csv);
            let rows = rows(csv, "pci.bus_id");
            for row in &rows {
                row.problem();
                row.get("memory.total").and_then(mebibytes);
                row.get("pci.bus_id").and_then(crate::gpu::nvidia::cards::Card::at);
            }
            !rows.is_empty()
        });
    }
}
