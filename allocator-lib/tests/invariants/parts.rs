//! An operation that reads only a part of a long ledger does what one that reads all of it does.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use allocator_lib::{
    Allocator, Call, Device, Found, Inventory, LeaseId, LifeSigns, Owner, OwnerKind, Policy, Pool,
    Probe, Request, Vendor,
};
use anyhow::Result;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};
use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};
use serde_json::Value;
use tempfile::TempDir;

const POOLS: [&str; 2] = ["big", "other"];
const DEVICES: usize = 44;

#[derive(Debug, Clone)]
enum Step {
    /// A number that comes again is the same container, started again.
    Acquire(usize, String),
    Release(usize),
    Die(usize),
    Cordon(usize),
}

#[derive(Default)]
struct Rack {
    nodes: PathBuf,
    alive: Mutex<BTreeSet<String>>,
    /// How many devices discovery has been spared.
    spared: Mutex<usize>,
}

impl Vendor for Rack {
    fn kind(&self) -> &str {
        "rack"
    }

    fn never_blocks(&self) -> bool {
        true
    }

    fn discover(&self, call: &Call) -> Result<Inventory> {
        let ids = (0..DEVICES).map(|it| it.to_string()).filter(|id| call.is_wanted(id));
        let devices = Vec::from_iter(ids.map(|id| {
            let mut device = Device::new(id.parse().unwrap());
            device.nodes.push(self.nodes.join(format!("{}{id}", call.pool)));
            device
        }));
        *self.spared.lock().unwrap() += DEVICES - devices.len();
        Ok(Inventory::new(devices))
    }
}

impl Probe for Rack {
    fn find(&self, owner: &Owner, _: &str) -> Found {
        if self.alive.lock().unwrap().contains(&owner.id) { Found::Unknown } else { Found::Nothing }
    }
}

struct Host {
    folder: TempDir,
    rack: Arc<Rack>,
    allocator: Allocator,
    leases: Vec<(String, LeaseId)>,
}

impl Host {
    fn new(nodes: &Path) -> Self {
        let folder = folder();
        let rack = Arc::new(Rack { nodes: nodes.into(), ..Rack::default() });
        let mut pools = POOLS.map(|name| Pool::new(name.parse().unwrap(), rack.clone()));
        pools.iter_mut().for_each(|pool| pool.policy.skip_open = false);
        pools[0].policy.max_shared = 2;
        pools[1].policy.max_per_user = Some(3);
        let mut policy = Policy::default();
        policy.settle = Duration::ZERO;
        let allocator = Allocator::new(folder.path(), pools.into()).unwrap();
        let allocator = allocator.with_policy(policy).with_probe(rack.clone());
        Self { folder, rack, allocator, leases: Vec::new() }
    }

    /// Returns the devices of a grant.
    fn take(&mut self, step: &Step) -> Option<Vec<String>> {
        let pick = |number: &usize| self.leases[number % self.leases.len()].clone();
        match step {
            Step::Acquire(number, text) => {
                let (id, mut request) = (format!("c{number}"), text.parse::<Request>().unwrap());
                request.is_vouched = true;
                self.rack.alive.lock().unwrap().insert(id.clone());
                let life = LifeSigns::default().or_probed("");
                let owner = Owner::new(OwnerKind::Container, &id, life);
                let grant = self.allocator.acquire(&owner, &request).ok()?;
                self.leases.push((id, grant.lease));
                return Some(grant.devices.iter().map(ToString::to_string).collect());
            }
            Step::Release(number) => drop(self.allocator.release(&pick(number).1).unwrap()),
            Step::Die(number) => drop(self.rack.alive.lock().unwrap().remove(&pick(number).0)),
            Step::Cordon(number) => {
                let id = (number % DEVICES).to_string().parse().unwrap();
                self.allocator.cordon(&"big".parse().unwrap(), Some(&id), None).unwrap();
            }
        }
        None
    }

    fn ledger(&self) -> Option<(PathBuf, Value)> {
        let folders = fs::read_dir(self.folder.path()).unwrap();
        let path =
            folders.map(|it| it.unwrap().path().join("ledger.json")).find(|it| it.exists())?;
        Some((path.clone(), serde_json::from_slice(&fs::read(path).unwrap()).unwrap()))
    }

    /// Saves the ledger as an editor would, so that its index no longer fits.
    fn reformat(&self) {
        self.ledger()
            .into_iter()
            .for_each(|(path, it)| fs::write(path, format!("{it:#}")).unwrap());
    }

    /// Who has which devices, and who had which, in the ledger's order.
    fn holdings(&self) -> Vec<String> {
        let (_, ledger) = self.ledger().unwrap();
        let all = ["leases", "former"].into_iter().flat_map(|key| ledger[key].as_array().unwrap());
        all.map(|it| format!("{} {}", it["owner"]["id"], it["devices"])).collect()
    }
}

fn folder() -> TempDir {
    tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap()
}

/// A folder with a node for each device, of a major number that no driver has. Only root can make it.
fn nodes() -> Option<TempDir> {
    let folder = folder();
    let names = POOLS.iter().flat_map(|pool| (0..DEVICES).map(move |id| format!("{pool}{id}")));
    for (name, minor) in names.zip(0..) {
        let (path, kind) = (folder.path().join(name), FileType::CharacterDevice);
        mknodat(CWD, &path, kind, Mode::RUSR, makedev(60, minor)).ok()?;
    }
    Some(folder)
}

fn step() -> impl Strategy<Value = Step> {
    let requests = [
        "big",
        "big",
        "big",
        "big",
        "big=3",
        "big=9",
        "big=all",
        "big,shared",
        "big,id=7",
        "big,id=43",
        "big=5,optional",
        "other,user=x",
        "other=2,user=x",
        "big,other,user=y",
    ];
    let number = || 0..70_usize;
    prop_oneof![
        6 => (number(), select(requests.to_vec())).prop_map(|(at, it)| Step::Acquire(at, it.into())),
        3 => number().prop_map(Step::Release),
        1 => number().prop_map(Step::Die),
        1 => number().prop_map(Step::Cordon),
    ]
}

proptest! {
    #![proptest_config(Config {
        cases: 6,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 0,
        ..Config::default()
    })]

    #[test]
    fn reading_a_part_changes_no_outcome(steps in prop::collection::vec(step(), 40)) {
        let Some(nodes) = nodes() else {
            prop_assert!(std::env::var_os("CI").is_none(), "it needs root");
            writeln!(io::stderr(), "SKIPPED: making nodes needs root")?;
            return Ok(());
        };
        let (mut partial, mut whole) = (Host::new(nodes.path()), Host::new(nodes.path()));
        let filling = (0..18).map(|number| Step::Acquire(number, "big=2".into()));
        for step in filling.chain(steps) {
            whole.reformat();
            prop_assert_eq!(partial.take(&step), whole.take(&step), "{:?}", step);
            prop_assert_eq!(partial.holdings(), whole.holdings(), "{:?}", step);
        }
        prop_assert!(*partial.rack.spared.lock().unwrap() > 0);
    }
}
