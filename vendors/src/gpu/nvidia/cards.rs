//! The host's cards: those that the kernel module lists, with what nvidia-smi says of each.

use std::thread;

use allocator_lib::{Call, Device, DeviceId};
use anyhow::{Result, bail};

use super::kernel::Kernel;
use super::smi::{self, Row, Smi, TooSlow};
use crate::gpu::field;

/// A physical GPU. What the driver doesn't know stays unknown.
#[derive(Debug, Default)]
pub(super) struct Card {
    pub(super) bus_id: String,
    pub(super) uuid: Option<String>,
    pub(super) index: Option<u32>,
    pub(super) minor: Option<u32>,
    pub(super) model: Option<String>,
    pub(super) memory: Option<u64>,
    pub(super) numa_node: Option<u32>,
    pub(super) memory_nodes: Vec<u32>,
    pub(super) mig: bool,
    /// Whether its compute mode lets only one process work on it.
    pub(super) is_exclusive: bool,
    /// Why it must not be leased.
    pub(super) problem: Option<String>,
    /// Whether that problem is only that nvidia-smi ran out of time.
    pub(super) is_slow: bool,
    answered: bool,
}

/// The cards, in the order of their PCI addresses.
pub(super) fn find(kernel: &Kernel, smi: Option<&Smi>, call: &Call) -> Result<Vec<Card>> {
    let mut cards = listed(kernel, |_| true);
    if let Some(smi) = smi {
        ask(smi, call, None, &mut cards)?;
        find_minors(smi, call, &mut cards);
    }
    cards.sort_by_key(|card| (card.bus_id.len(), card.bus_id.clone()));
    let taken: Vec<u32> = cards.iter().filter_map(|card| card.index).collect();
    for (position, card) in (0..).zip(&mut cards) {
        card.index = card.index.or(Some(position).filter(|position| !taken.contains(position)));
        if card.uuid.is_none() {
            card.problem.get_or_insert_with(|| "the driver doesn't know its UUID".into());
        }
    }
    Ok(cards)
}

/// The cards at the `wanted` addresses, as the kernel module alone describes them.
pub(super) fn listed(kernel: &Kernel, wanted: impl Fn(&str) -> bool) -> Vec<Card> {
    let card = |(address, text): (String, String)| {
        let get = |key| field(&text, key, ':');
        let mut card = Card::at(&address)?;
        card.set_uuid(get("GPU UUID"));
        card.model = get("Model").filter(|model| *model != "Unknown").map(str::to_owned);
        card.minor = get("Device Minor").and_then(|minor| minor.parse().ok());
        if get("GPU Excluded").or(get("Blacklisted")) == Some("Yes") {
            card.problem = Some("the driver's NVreg_ExcludedGpus lists it".into());
        }
        Some(card)
    };
    kernel.cards(wanted).into_iter().filter_map(card).collect()
}

/// Asks about the `named` cards at once, or else all. One dead card can make that fail or hang, so
/// there is time left to ask about each of the missing ones alone.
pub(super) fn ask(
    smi: &Smi,
    call: &Call,
    named: Option<&str>,
    cards: &mut Vec<Card>,
) -> Result<()> {
    let all = smi.query(&smi::with_half_the_time(call), named);
    for row in all.iter().flatten() {
        let Some(card) = row.get("pci.bus_id").and_then(Card::at) else { continue };
        let known = cards.iter().position(|other| other.bus_id == card.bus_id);
        let position = known.unwrap_or(cards.len());
        cards.extend(known.is_none().then_some(card));
        cards[position].learn(row);
    }
    thread::scope(|scope| {
        for card in cards.iter_mut().filter(|card| !card.answered && card.problem.is_none()) {
            scope.spawn(|| match smi.query(call, Some(&card.bus_id)) {
                Ok(rows) => match rows.iter().find(|row| card.is_at(row.get("pci.bus_id"))) {
                    Some(row) => card.learn(row),
                    None => card.problem = Some("nvidia-smi doesn't list it".into()),
                },
                Err(error) => {
                    (card.problem, card.is_slow) =
                        (Some(format!("{error:#}")), error.is::<TooSlow>())
                }
            });
        }
    });
    // With no answer at all, the fault is likelier the driver's, and must not be cached.
    match all {
        Err(error) if cards.iter().all(|card| !card.answered) => {
            bail!("nvidia-smi can't tell the state of any GPU: {error:#}")
        }
        _ => Ok(()),
    }
}

/// Sandboxes show only part of /proc/driver/nvidia. The slow, full report has the minors too.
fn find_minors(smi: &Smi, call: &Call, cards: &mut [Card]) {
    for card in cards.iter_mut().filter(|card| card.answered && card.minor.is_none()) {
        let report = smi.report(call, &card.bus_id).unwrap_or_default();
        card.minor = field(&report, "Minor Number", ':').and_then(|minor| minor.parse().ok());
    }
}

impl Card {
    /// A card at a PCI address, which nvidia-smi writes in upper case and with a longer domain.
    pub(super) fn at(address: &str) -> Option<Self> {
        let (domain, rest) = address.split_once(':')?;
        let domain = u32::from_str_radix(domain, 16).ok()?;
        let bus_id = format!("{domain:04x}:{}", rest.to_ascii_lowercase());
        Some(Self { bus_id, ..Self::default() })
    }

    /// The card that `device` is, or is an instance of.
    pub(super) fn of(device: &Device) -> Option<Self> {
        Some(Self { mig: device.parent.is_some(), ..Self::at(device.bus_id.as_ref()?)? })
    }

    /// Only a card that is out of service goes by its address.
    pub(super) fn id(&self) -> Result<DeviceId> {
        Ok(self.uuid.as_ref().unwrap_or(&self.bus_id).parse()?)
    }

    /// Takes the UUID, unless it is the question marks that stand for a card that hasn't started.
    pub(super) fn set_uuid(&mut self, uuid: Option<&str>) {
        let plain = |text: &str| text.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
        if let Some(uuid) = uuid.filter(|uuid| uuid.starts_with("GPU-") && plain(uuid)) {
            self.uuid = Some(uuid.to_owned());
        }
    }

    /// How nvidia-smi's `-i` names these cards.
    pub(super) fn addresses(cards: &[Self]) -> String {
        Vec::from_iter(cards.iter().map(|card| card.bus_id.as_str())).join(",")
    }

    pub(super) fn is_at(&self, address: Option<&str>) -> bool {
        address.and_then(Self::at).is_some_and(|card| card.bus_id == self.bus_id)
    }

    fn learn(&mut self, row: &Row) {
        self.answered = true;
        self.set_uuid(row.get("uuid"));
        self.index = row.get("index").and_then(|index| index.parse().ok());
        self.model = row.get("name").map(str::to_owned).or(self.model.take());
        self.memory = row.get("memory.total").and_then(smi::mebibytes);
        self.mig = row.get("mig.mode.current") == Some("Enabled");
        self.is_exclusive = row.get("compute_mode").is_some_and(|it| it.starts_with("Exclusive"));
        self.problem = self.problem.take().or_else(|| row.problem());
    }
}
