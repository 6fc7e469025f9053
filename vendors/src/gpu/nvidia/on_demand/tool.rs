//! Runs `nvidia-smi mig` on one card, and reads its tables.

use std::path::Path;
use std::time::{Duration, Instant};

use allocator_lib::Call;
use allocator_lib::host::tool::Output;
use anyhow::{Context, Result, ensure};

use crate::gpu::nvidia::smi::Smi;

/// Any program that looks at an instance keeps it from being destroyed for that moment.
const IN_USE: &str = "In use by another client";
const PATIENCE: Duration = Duration::from_secs(3);

/// The slice that stands for the media engines, which only one instance of a card can have.
const SOLE_ENGINES: u64 = 1 << 63;

pub(super) struct MigTool<'a> {
    pub(super) smi: &'a Smi,
    pub(super) call: &'a Call,
    pub(super) bus_id: &'a str,
}

/// Where a GPU instance of some profile can be.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Place {
    pub(super) profile: String,
    pub(super) profile_id: u32,
    pub(super) start: u32,
    pub(super) slices: u64,
    pub(super) memory: Option<u64>,
}

/// A GPU instance.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Made {
    pub(super) id: u32,
    pub(super) profile: String,
    pub(super) start: u32,
    pub(super) slices: u64,
}

impl Place {
    pub(super) fn has(&self, made: &Made) -> bool {
        (&self.profile, self.start) == (&made.profile, made.start)
    }
}

impl MigTool<'_> {
    /// All the places of the card, free or not, from the smallest profile up.
    pub(super) fn places(&self) -> Result<Vec<Place>> {
        let places = places(&self.run(&["-lgip"])?.success()?, &self.run(&["-lgipp"])?.success()?);
        ensure!(!places.is_empty(), "`nvidia-smi mig -lgip` and `-lgipp` list no profile");
        Ok(places)
    }

    pub(super) fn instances(&self) -> Result<Vec<Made>> {
        let output = self.run(&["-lgi"])?;
        if is_none(&output) { Ok(Vec::new()) } else { instances(&output.success()?) }
    }

    /// Makes a GPU instance. What the tool says goes to `note`, even if we are killed meanwhile.
    pub(super) fn create(&self, place: &Place, note: &Path) -> Result<()> {
        let what = format!("{}:{}", place.profile_id, place.start);
        self.smi.run_into(self.call, &["mig", "-i", self.bus_id, "-cgi", &what], note)
    }

    /// Gives a GPU instance one compute instance, as large as itself.
    pub(super) fn fill(&self, id: u32) -> Result<()> {
        self.run(&["-gi", &id.to_string(), "-cci"])?.success().map(drop)
    }

    /// Destroys a GPU instance, after its compute instances.
    pub(super) fn destroy(&self, id: u32) -> Result<()> {
        let deadline = Instant::now() + PATIENCE.min(self.call.limit / 2);
        let step = |verb| loop {
            let output = self.run(&["-gi", &id.to_string(), verb])?;
            let is_in_use = output.stdout.contains(IN_USE) || output.stderr.contains(IN_USE);
            if !is_in_use || Instant::now() >= deadline {
                break if is_none(&output) { Ok(()) } else { output.success().map(drop) };
            }
            std::thread::sleep(Duration::from_millis(250));
        };
        step("-dci").and_then(|()| step("-dgi"))
    }

    fn run(&self, args: &[&str]) -> Result<Output> {
        self.smi.output(self.call, &[&["mig", "-i", self.bus_id], args].concat())
    }
}

/// Versions differ in whether it is "No GPU" or "No compute instances found". A user without the right
/// is told "No GPU instances found: Insufficient Permissions".
fn is_none(output: &Output) -> bool {
    [&output.stdout, &output.stderr].iter().any(|text| text.contains("instances found: Not Found"))
}

/// The words after `MIG` in each row of a table, such as `|   0  MIG 3g.40gb   9   2   4:4   |`.
fn rows(table: &str) -> impl Iterator<Item = Vec<&str>> {
    let rows = table.lines().filter_map(|line| line.strip_prefix('|')?.split_once(" MIG "));
    rows.map(|(_, row)| row.trim_end().trim_end_matches('|').split_whitespace().collect())
}

fn slices(start: u32, size: &str) -> Option<u64> {
    let size: u32 = size.trim().parse().ok()?;
    (size > 0 && start.checked_add(size)? < SOLE_ENGINES.ilog2())
        .then(|| ((1 << size) - 1) << start)
}

/// Joins the table of profiles with lines such as `GPU  0 Profile ID  9 Placements: {0,4}:4`.
fn places(profiles: &str, placements: &str) -> Vec<Place> {
    let of_profile = |row: Vec<&str>| -> Option<Vec<Place>> {
        let [profile, id, counts, memory, ..] = row[..] else { return None };
        let is_its = |line: &&str| line.split_whitespace().nth(4) == Some(id);
        let (starts, size) =
            placements.lines().find(is_its)?.split_once('{')?.1.split_once("}:")?;
        let is_sole = counts.ends_with("/1") && (starts.contains(',') || profile.contains("+me"));
        let place = |start: &str| {
            let start = start.trim().parse().ok()?;
            let slices = slices(start, size)? | if is_sole { SOLE_ENGINES } else { 0 };
            let (profile, memory) = (profile.to_owned(), gibibytes(memory));
            Some(Place { profile, profile_id: id.parse().ok()?, start, slices, memory })
        };
        starts.split(',').map(place).collect()
    };
    rows(profiles).filter_map(of_profile).flatten().collect()
}

/// The bytes in a size such as `39.50`.
fn gibibytes(text: &str) -> Option<u64> {
    let (whole, hundredths) = text.split_once('.').filter(|(_, it)| it.len() == 2)?;
    let hundredths = u64::from(format!("{whole}{hundredths}").parse::<u32>().ok()?);
    Some((hundredths << 30) / 100)
}

/// One that can't be read may be in anybody's way, so it is an error.
fn instances(table: &str) -> Result<Vec<Made>> {
    let read = |row: &[&str]| {
        let [profile, _, id, placement] = row else { return None };
        let (start, size) = placement.split_once(':')?;
        let (id, start) = (id.parse().ok()?, start.parse().ok()?);
        Some(Made { id, profile: (*profile).to_owned(), start, slices: slices(start, size)? })
    };
    let read = |row: Vec<&str>| {
        read(&row).with_context(|| format!("`nvidia-smi mig -lgi` has the row {:?}", row.join(" ")))
    };
    let all: Vec<_> = rows(table).map(read).collect::<Result<_>>()?;
    ensure!(!all.is_empty(), "`nvidia-smi mig -lgi` printed no table");
    Ok(all)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn profiles_with_the_media_engines_exclude_each_other_wherever_they_are() {
        let profiles = "|   0  MIG 1g.6gb        14     4/4        5.81       No     14     1     0   |\n\
                        |                                                             1     0     0   |\n\
                        |   0  MIG 1g.6gb+me     21     0/1        5.81       No     14     1     0   |\n\
                        |   0  MIG 2g.12gb+me     6     1/1        11.69      No     28     2     0   |\n\
                        |   0  MIG 4g.24gb        0     1/1        23.44      No     56     4     0   |\n";
        let placements = "GPU  0 Profile ID 14 Placements: {0,1,2,3}:1\n\
                          GPU  0 Profile ID 21 Placements: {0,1,2,3}:1\n\
                          GPU  0 Profile ID  6 Placements: {0,2}:2\n\
                          GPU  0 Profile ID  0 Placement : {0}:4\n";
        let all = places(profiles, placements);
        let slices = Vec::from_iter([1, 4, 9, 10].map(|at| all[at].slices));
        assert_eq!(slices, [0b10, SOLE_ENGINES | 1, SOLE_ENGINES | 0b1100, 0b1111]);
        assert_eq!((all.len(), all[10].memory), (11, Some((2344 << 30) / 100)));
    }

    #[test]
    fn a_table_of_instances_that_has_changed_is_not_taken_for_an_empty_one() {
        let made = instances("|   0  MIG 3g.20gb          9        1          4:4     |").unwrap();
        assert_eq!(made, [Made { id: 1, profile: "3g.20gb".into(), start: 4, slices: 0xf0 }]);
        assert!(instances("|   0  MIG 3g.20gb   9   1   4:4   new   |").is_err());
        assert!(instances("No MIG-enabled devices found.").is_err());
    }

    #[test]
    fn fuzz_nvidia_smi_mig_tables() {
        let tables = [
            "|   0  MIG 3g.40gb   9   2/2   39.50   No   60 |\n",
            "GPU  0 Profile ID  9 Placements: {0,4}:4\n",
            "|   0  MIG 3g.40gb   9   2   4:4 |\n",
        ];
        devlease_fuzz::texts(tables, |[profiles, placements, made]| {
            let places = places(profiles, placements);
            assert!(places.iter().all(|place| place.slices & !SOLE_ENGINES != 0));
            !places.is_empty() & instances(made).is_ok()
        });
    }
}
