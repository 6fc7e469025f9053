//! A release that meets a load, a grant or another release, as only the library can arrange.

use std::sync::{Arc, Barrier};

use allocator_lib::{
    AcquireError, Allocator, Call, Capabilities, Device, Edits, Holding, Inventory, Ip, IpId,
    MountEdit, Owner, Pool, Vendor, VolumeEdit, VolumeOperation,
};
use anyhow::Result;
use tempfile::TempDir;

/// A new store with one pool, and the barrier at which its vendor meets the test.
fn with_pool<V: Vendor + 'static>(
    name: &str,
    vendor: fn(Arc<Barrier>) -> V,
) -> (TempDir, Allocator, Arc<Barrier>) {
    let (dir, meeting) = (tempfile::tempdir().unwrap(), Arc::new(Barrier::new(2)));
    let pool = Pool::new(name.parse().unwrap(), Arc::new(vendor(meeting.clone())));
    let allocator = Allocator::new(dir.path(), vec![pool]).unwrap();
    (dir, allocator, meeting)
}

/// One card, whose load meets the test once when it begins and once before it ends.
struct Slow(Arc<Barrier>);

impl Vendor for Slow {
    fn kind(&self) -> &str {
        "slow"
    }

    fn capabilities(&self, _: &serde_json::Value) -> Capabilities {
        Capabilities::programming(&[])
    }

    fn discover(&self, _: &Call) -> Result<Inventory> {
        Ok(Inventory::new(vec![Device::new("card".parse()?)]))
    }

    fn builtin_ip(&self, id: &IpId) -> Option<Ip> {
        Some(Ip::new(id.clone(), "".into(), id.to_string()))
    }

    fn program(&self, _: &Call, _: &Device, _: &Ip) -> Result<()> {
        self.0.wait();
        self.0.wait();
        Ok(())
    }
}

#[test]
fn a_lease_that_is_released_during_its_load_is_not_granted_and_frees_its_card_only_after() {
    let (_dir, allocator, meeting) = with_pool("fpga", Slow);
    let owner = Owner::current_process().unwrap();
    let acquire = |request: &str| allocator.acquire(&owner, &request.parse().unwrap());
    std::thread::scope(|scope| {
        let loading = scope.spawn(|| acquire("fpga,ip=vadd"));
        meeting.wait();
        let freed = allocator.release(&allocator.leases().unwrap()[0].id);
        let meanwhile = acquire("fpga,wait=0s");
        meeting.wait();
        assert!(!freed.unwrap() && matches!(meanwhile, Err(AcquireError::Busy(_))));
        let refusal = loading.join().unwrap().unwrap_err().to_string();
        assert!(refusal.contains("released during programming"), "{refusal}");
    });
    acquire("fpga").unwrap();
}

/// One device, whose edits take as long as that load.
struct SlowEdits(Arc<Barrier>);

impl Vendor for SlowEdits {
    fn kind(&self) -> &str {
        "slow"
    }

    fn discover(&self, _: &Call) -> Result<Inventory> {
        Ok(Inventory::new(vec![Device::new("card".parse()?)]))
    }

    fn prepare(&self, _: &Call, _: &Holding) -> Result<Edits> {
        self.0.wait();
        self.0.wait();
        Ok(Edits::default())
    }
}

#[test]
fn a_lease_that_is_released_while_it_is_prepared_is_not_granted_and_leaves_no_file() {
    let (dir, allocator, meeting) = with_pool("acc", SlowEdits);
    let owner = Owner::current_process().unwrap();
    std::thread::scope(|scope| {
        let preparing = scope.spawn(|| allocator.acquire(&owner, &"acc".parse().unwrap()));
        meeting.wait();
        let id = allocator.leases().unwrap()[0].id.clone();
        let freed = allocator.release(&id);
        meeting.wait();
        assert!(freed.unwrap());
        let refusal = preparing.join().unwrap().unwrap_err().to_string();
        assert!(refusal.contains("released before its grant"), "{refusal}");
        let mut folders = dir.path().read_dir().unwrap();
        assert!(!folders.any(|it| it.unwrap().path().join(id.as_str()).exists()));
    });
}

/// Two devices whose holders share a volume. That of `a` is to delete it, and that of `b` is slow to clean up.
struct SlowCleanUp(Arc<Barrier>);

impl Vendor for SlowCleanUp {
    fn kind(&self) -> &str {
        "slow"
    }

    fn capabilities(&self, _: &serde_json::Value) -> Capabilities {
        Capabilities { releases: true, ..Capabilities::default() }
    }

    fn discover(&self, _: &Call) -> Result<Inventory> {
        Ok(Inventory::new(vec![Device::new("a".parse()?), Device::new("b".parse()?)]))
    }

    fn prepare(&self, _: &Call, holding: &Holding) -> Result<Edits> {
        let mut edits = Edits::default();
        edits.mounts.push(MountEdit::volume("shared".parse()?, "/shared"));
        if holding.devices[0].id.as_str() == "a" {
            edits.volumes.push(VolumeEdit::new("shared".parse()?, VolumeOperation::Delete));
        }
        Ok(edits)
    }

    fn release(&self, _: &Call, holding: &Holding) -> Result<()> {
        if holding.devices[0].id.as_str() == "b" {
            self.0.wait();
            self.0.wait();
        }
        Ok(())
    }
}

#[test]
fn a_volume_goes_with_its_last_user_even_if_that_was_being_released_already() {
    let (dir, allocator, meeting) = with_pool("acc", SlowCleanUp);
    let (owner, volume) = (Owner::current_process().unwrap(), dir.path().join("volumes/shared"));
    let [a, b] = ["acc,id=a", "acc,id=b"]
        .map(|request| allocator.acquire(&owner, &request.parse().unwrap()).unwrap().lease);
    std::thread::scope(|scope| {
        let releasing = scope.spawn(|| allocator.release(&b));
        meeting.wait();
        let (freed, was_kept) = (allocator.release(&a), volume.exists());
        meeting.wait();
        assert!(freed.unwrap() && was_kept && releasing.join().unwrap().unwrap());
    });
    assert!(!volume.exists());
}
