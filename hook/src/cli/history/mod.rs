//! `devlease history`: who held what and when, and what each device and each user adds up to.

mod devices;
pub(super) mod events;
pub(super) mod users;

use std::collections::BTreeSet;
use std::process::ExitCode;
use std::time::SystemTime;

use allocator_lib::{Allocator, DeviceRef, Event, EventKind, History, LeaseId, PoolName};
use anyhow::{Context as _, Result};
use serde::{Serialize, Serializer};

use super::Context;
use super::output::{self, BOLD, DIM, say, say_each};
use super::select::{Labels, Target, Who};
use super::status::words::UNVERIFIED;
use super::table::Table;
use devices::{Tallies, Usage};
use events::{clock_time, lease, slot, subjects, who};
use users::Totals;

/// How many events a table has, unless more are asked for.
const SCREENFUL: usize = 30;

/// Show grants, waits, loads and refusals, and the totals of each device and user
#[derive(clap::Args)]
#[command(after_help = "Examples:
  devlease history
  devlease history gpu:3 --since 2d
  devlease history --holder team-a --json")]
pub(super) struct Args {
    /// Only what concerns these pools or devices
    #[arg(value_name = "POOL|DEVICE")]
    targets: Vec<String>,
    /// Only the holder with this name, id or user
    #[arg(long, value_name = "NAME")]
    holder: Option<String>,
    /// Only since this long ago, such as 90m or 7d
    #[arg(long, value_name = "TIME")]
    since: Option<humantime::Duration>,
    /// List only the last N events [default: 30, or all with --since or --json]
    #[arg(short = 'n', long, value_name = "N")]
    last: Option<usize>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report<'a> {
    since: String,
    events: &'a Shown<'a>,
    devices: &'a [Usage],
    users: &'a [Totals],
}

/// The events that are listed. They are read again for each use, as there may be 100,000.
struct Shown<'a> {
    history: &'a History,
    since: SystemTime,
    filter: &'a Filter,
    /// How many, unless it is all that the filter admits.
    last: Option<usize>,
}

struct Filter {
    targets: Vec<Target>,
    holder: Option<String>,
    /// The holder's leases. Podman's precreate hook has one granted under another name.
    leases: BTreeSet<LeaseId>,
}

pub(super) fn run(args: Args, context: &Context) -> Result<ExitCode> {
    let allocator = context.leases()?;
    let targets = Target::find_all(&allocator, &args.targets)?;
    let mut filter = Filter { targets, holder: args.holder, leases: BTreeSet::new() };
    let (history, mut status) = (read(&allocator)?, allocator.status()?);
    status.leases.retain(|it| filter.admits_holder(&it.owner, &it.name, &it.user));
    status.waiting.retain(|it| {
        filter.admits_holder(&it.owner, &it.name, &it.user)
            && it.pools.iter().any(|pool| filter.admits_pool(pool))
    });
    if filter.holder.is_some() {
        let ended = history.events().filter(|it| filter.admits(&it.kind));
        let live = status.leases.iter().map(|it| it.lease.clone());
        filter.leases = ended.filter_map(|it| lease(&it.kind).cloned()).chain(live).collect();
    }
    let now = SystemTime::now();
    let first = history.events().next().map_or(now, |event| event.time);
    // Waits began before the first event that tells of them.
    let start = args.since.and_then(|ago| now.checked_sub(*ago)).unwrap_or(SystemTime::UNIX_EPOCH);
    let since = start.max(first);

    let mut shown = Shown { history: &history, since, filter: &filter, last: None };
    let (mut total, mut tallies) = (0, Tallies::default());
    let counted = shown.events().inspect(|event| {
        total += 1;
        tallies.add(event);
    });
    let users = users::of(counted, &status, start..now, |device| filter.admits_device(device));
    let mut devices = tallies.sum_up(&status, since..now);
    devices.retain(|usage| filter.admits_device(&usage.device));

    let by_default = (!args.json && args.since.is_none()).then_some(SCREENFUL);
    shown.last = args.last.or(by_default).filter(|last| *last < total);
    if args.json {
        let since = humantime::format_rfc3339_seconds(since).to_string();
        output::json(&Report { since, events: &shown, devices: &devices, users: &users })?;
        return Ok(ExitCode::SUCCESS);
    }
    let (labels, mut sections) = (Labels::new(&allocator), Vec::new());
    shown.print(total, &labels)?;
    if first < now && !devices.is_empty() {
        let table = devices::table(&devices, &labels);
        sections.push(format!("{BOLD}Use{BOLD:#} since {} UTC\n{table}", clock_time(since)));
    }
    if !users.is_empty() {
        let table = users::table(&users).within(output::width(), &[]);
        sections.push(format!("{BOLD}Users{BOLD:#}, counting each device's time\n{table}"));
    }
    if users.iter().any(|it| it.user.is_some() && !it.verified) {
        sections.push(format!("{DIM}{UNVERIFIED}{DIM:#}"));
    }
    say_each(sections.iter().map(|section| format!("\n{section}")))?;
    Ok(ExitCode::SUCCESS)
}

pub(super) fn read(allocator: &Allocator) -> Result<History> {
    let folder = allocator.state_dir();
    History::read(folder)
        .with_context(|| format!("cannot read the history in {}", folder.display()))
}

impl Shown<'_> {
    fn events(&self) -> Box<dyn Iterator<Item = Event> + '_> {
        let all = self.history.since(self.since).filter(|event| self.filter.admits(&event.kind));
        match self.last {
            Some(last) => Box::new(Vec::from_iter(all.rev().take(last)).into_iter().rev()),
            None => Box::new(all),
        }
    }

    fn print(&self, total: usize, labels: &Labels) -> Result<()> {
        match self.last {
            Some(last) => say(format_args!("The last {last} of {total} events"))?,
            None if total == 0 => say("No events")?,
            None => {}
        }
        let rows = || self.events().map(|event| events::row(&event, labels));
        let mut table = Table::new(events::HEADINGS);
        rows().for_each(|row| table.make_room(&row));
        say_each(table.within(output::width(), &[]).text(rows()))
    }
}

impl Serialize for Shown<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.events())
    }
}

impl Filter {
    fn admits(&self, event: &EventKind) -> bool {
        let holder_fits = who(event)
            .map_or(self.holder.is_none(), |it| self.admits_holder(&it.owner, &it.name, &it.user))
            || slot(event)
                .is_some_and(|it| self.admits_holder(it.booking.as_str(), &None, &it.user))
            || lease(event).is_some_and(|lease| self.leases.contains(lease));
        let overlaps = |theirs: &Target| {
            let whole = |ours: &Target| ours.id.is_none() || theirs.id.is_none();
            self.targets
                .iter()
                .any(|ours| ours == theirs || ours.pool == theirs.pool && whole(ours))
        };
        holder_fits && (self.targets.is_empty() || subjects(event).iter().any(overlaps))
    }

    fn admits_holder(&self, id: &str, name: &Option<String>, user: &Option<String>) -> bool {
        self.holder.as_ref().is_none_or(|text| {
            let is_user = user.as_ref().is_some_and(|user| user.eq_ignore_ascii_case(text.trim()));
            is_user || Who { id, name: name.as_deref() }.answers_to(text)
        })
    }

    fn admits_pool(&self, pool: &PoolName) -> bool {
        self.targets.is_empty() || self.targets.iter().any(|target| target.pool == *pool)
    }

    fn admits_device(&self, DeviceRef { pool, id }: &DeviceRef) -> bool {
        self.targets.is_empty() || self.targets.iter().any(|target| target.covers(pool, id))
    }
}
