//! MIG on demand: each place where a card could have an instance is a device, made for its lease.

mod ownership;
mod tool;

use std::fs::File;
use std::time::Instant;

use allocator_lib::{Call, Device, files};
use anyhow::{Context, Result, bail};

use self::ownership::Ownership;
use self::tool::{Made, MigTool, Place};
use super::cards::{self, Card};
use super::kernel::Kernel;
use super::smi::Smi;

/// One card in MIG mode.
pub(super) struct Divided<'a> {
    tool: MigTool<'a>,
    ownership: Ownership,
}

/// An instance that a card could be given, or that devlease has given it.
pub(super) struct Possible {
    pub(super) profile: String,
    /// What tells it from the card's others, such as `3g.40gb@4`.
    pub(super) name: String,
    pub(super) slices: u64,
    pub(super) memory: Option<u64>,
    /// Its id, if it exists.
    pub(super) gpu_instance: Option<u32>,
}

/// Keeps others from changing a card of the pool, or from listing one in mid-change. Whoever can't
/// write to the pool's folder only looks, and goes without.
pub(super) fn take_turn(call: &Call) -> std::io::Result<File> {
    call.make_dir()?;
    let file = files::open_lock(&call.dir.join("mig.lock"))?;
    files::lock_within(file, call.deadline.saturating_duration_since(Instant::now()))
}

/// Makes the instance that `device` stands for.
pub(super) fn make(kernel: &Kernel, smi: &Smi, call: &Call, device: &Device) -> Result<()> {
    let (card, profile, start) =
        locate(kernel, device).context("the driver doesn't list its card")?;
    let _turn = take_turn(call).context("cannot wait for other changes to the cards")?;
    Divided::new(kernel, smi, call, &card)?.make(profile, start)
}

/// Destroys that instance, if devlease has made it.
pub(super) fn unmake(kernel: &Kernel, smi: &Smi, call: &Call, device: &Device) -> Result<()> {
    let Some((card, profile, start)) = locate(kernel, device) else { return Ok(()) };
    let _turn = take_turn(call).context("cannot wait for other changes to the cards")?;
    let divided = Divided::new(kernel, smi, call, &card)?;
    divided.destroy_ours(|made| (made.profile.as_str(), made.start) == (profile, start))?;
    divided.ownership.remove_notes(profile, start);
    Ok(())
}

/// Destroys the instances of `cards` that failed clean-ups have left.
pub(super) fn clean_up(kernel: &Kernel, smi: &Smi, call: &Call, cards: &[Card]) -> Result<()> {
    let mut known = cards.iter().filter(|card| card.minor.is_some());
    known.try_for_each(|card| Divided::new(kernel, smi, call, card)?.destroy_ours(|_| true))
}

/// The card, profile and first slice in the id of `device`, which may be all that is known of it.
fn locate<'d>(kernel: &Kernel, device: &'d Device) -> Option<(Card, &'d str, u32)> {
    let (uuid, name) = device.id.as_str().split_once('/')?;
    let (profile, start) = name.rsplit_once('@')?;
    let cards = cards::listed(kernel, |at| device.bus_id.as_ref().is_none_or(|ours| ours == at));
    let is_it = |card: &Card| device.bus_id.is_some() || card.uuid.as_deref() == Some(uuid);
    Some((cards.into_iter().find(is_it)?, profile, start.parse().ok()?))
}

impl<'a> Divided<'a> {
    pub(super) fn new(
        kernel: &Kernel,
        smi: &'a Smi,
        call: &'a Call,
        card: &'a Card,
    ) -> Result<Self> {
        let minor = card.minor.context("its minor number is unknown")?;
        let tool = MigTool { smi, call, bus_id: &card.bus_id };
        Ok(Self { tool, ownership: Ownership::new(kernel, call, minor) })
    }

    /// Whether devlease has made this GPU instance.
    pub(super) fn is_ours(&self, gpu_instance: u32) -> bool {
        self.ownership.is_marked(gpu_instance)
    }

    /// What the operator's instances leave room for. Unless it `is_allowed`, that is only what exists.
    pub(super) fn possible(&self, is_allowed: bool) -> Result<Vec<Possible>> {
        if !is_allowed && !self.ownership.has_any() {
            return Ok(Vec::new());
        }
        let (places, ours, theirs) = self.survey()?;
        let possible = |place: Place| {
            let gpu_instance = ours.iter().find(|made| place.has(made)).map(|made| made.id);
            let is_open = is_allowed && theirs.iter().all(|made| made.slices & place.slices == 0);
            let (name, Place { profile, slices, memory, .. }) =
                (format!("{}@{}", place.profile, place.start), place);
            (is_open || gpu_instance.is_some()).then_some(Possible {
                profile,
                name,
                slices,
                memory,
                gpu_instance,
            })
        };
        Ok(places.into_iter().filter_map(possible).collect())
    }

    /// The card's places, the instances that are ours, and the others.
    fn survey(&self) -> Result<(Vec<Place>, Vec<Made>, Vec<Made>)> {
        let (places, mut instances) = (self.tool.places()?, self.tool.instances()?);
        for made in &mut instances {
            made.slices |= places.iter().find(|place| place.has(made)).map_or(0, |it| it.slices);
        }
        let (ours, theirs) = instances.into_iter().partition(|made| self.ownership.is_ours(made));
        Ok((places, ours, theirs))
    }

    fn make(&self, profile: &str, start: u32) -> Result<()> {
        let (places, ours, theirs) = self.survey()?;
        let place = places.iter().find(|it| (it.profile.as_str(), it.start) == (profile, start));
        let place = place.context("the card no longer has that profile")?;
        let is_in_the_way = |made: &&Made| made.slices & place.slices != 0;
        if let Some(other) = theirs.iter().find(is_in_the_way) {
            bail!("somebody has just made a {} instance in its place", other.profile);
        }
        // No lease has these any more.
        ours.iter().filter(is_in_the_way).try_for_each(|made| self.destroy(made))?;

        self.tool.create(place, &self.ownership.note(profile, start))?;
        let made = self.tool.instances()?.into_iter().find(|made| place.has(made));
        let made = made.context("nvidia-smi reported success, and doesn't list the instance")?;
        self.ownership.mark(&made)?;
        self.ownership.remove_notes(profile, start);
        self.tool.fill(made.id)
    }

    fn destroy_ours(&self, is_meant: impl Fn(&Made) -> bool) -> Result<()> {
        if !self.ownership.has_any() {
            return Ok(());
        }
        let all = self.tool.instances()?;
        let mut ours = all.iter().filter(|made| is_meant(made) && self.ownership.is_ours(made));
        ours.try_for_each(|made| self.destroy(made))
    }

    /// Its note goes as early as it can, so that it vouches for no other that comes in its place.
    fn destroy(&self, made: &Made) -> Result<()> {
        let forget = || self.ownership.remove_notes(&made.profile, made.start);
        if self.ownership.mark(made).is_ok() {
            forget();
        }
        self.tool.destroy(made.id).map(|()| forget())
    }
}
