//! Which devices suit a claim, whoever has them.

use super::device_set::DeviceSet;
use super::pool_view::PoolView;
use crate::model::{Claim, Device, ResolvedClaim, is_same_part};

/// Why a device doesn't suit a claim.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Mismatch<'a> {
    Id,
    Model,
    Memory,
    Profile,
    Board,
    Unfit,
    /// It is made on demand, for one holder that names it or its profile.
    OnDemand,
    /// No build of the IP fits it, for this reason.
    Ip(&'a str),
}

impl PoolView<'_> {
    /// The devices that suit a claim, whatever its IP.
    pub(super) fn suited(&self, claim: &Claim) -> DeviceSet {
        if !claim.is_choosy() {
            return DeviceSet::all(self.size()) - &self.on_demand;
        } else if !claim.ids.is_empty() || !claim.unfit.is_empty() {
            let matcher = Matcher::new(claim, self);
            let only_named = !claim.ids.is_empty() && claim.profile.is_none();
            let all = if only_named { matcher.named.clone() } else { DeviceSet::all(self.size()) };
            return all.into_iter().filter(|at| matcher.mismatch(*at).is_none()).collect();
        }
        let words = [&claim.model, &claim.profile, &claim.board].map(Clone::clone);
        let mut known = self.suited.0.borrow_mut();
        let suited = known.entry((words, claim.memory, claim.shared)).or_insert_with(|| {
            let (matcher, mut suited, mut first) =
                (Matcher::new(claim, self), DeviceSet::default(), 0);
            for alike in self.pool.devices().chunk_by(are_alike) {
                if matcher.mismatch(first).is_none() {
                    suited.extend(first..first + alike.len());
                }
                first += alike.len();
            }
            suited
        });
        suited.clone()
    }
}

/// Whether only their names could make one suit a claim, and not the other.
fn are_alike(a: &Device, b: &Device) -> bool {
    (&a.model, &a.profile, &a.board, a.memory, a.healthy, a.is_on_demand())
        == (&b.model, &b.profile, &b.board, b.memory, b.healthy, b.is_on_demand())
}

/// The position of the claim's first build that fits a device.
pub(super) fn build_for(resolved: &ResolvedClaim, device: &Device) -> Option<usize> {
    resolved.builds.iter().position(|build| !build.unfit.contains_key(&device.id))
}

/// For each device of the pool, why it doesn't suit a claim, or else why its first build doesn't fit.
pub(super) fn mismatches<'a>(
    resolved: &'a ResolvedClaim,
    view: &PoolView<'_>,
) -> Vec<Option<Mismatch<'a>>> {
    let matcher = Matcher::new(&resolved.claim, view);
    let mismatch = |(position, device): (_, &Device)| {
        let unfit = || Some(Mismatch::Ip(resolved.builds.first()?.unfit.get(&device.id)?));
        matcher.mismatch(position).or_else(unfit)
    };
    view.pool.devices().iter().enumerate().map(mismatch).collect()
}

/// A claim, made ready to be held against the devices of its pool.
struct Matcher<'m> {
    claim: &'m Claim,
    devices: &'m [Device],
    named: DeviceSet,
    model: Option<Model>,
}

impl<'m> Matcher<'m> {
    fn new(claim: &'m Claim, view: &PoolView<'m>) -> Self {
        let devices = view.pool.devices();
        let named = claim.ids.iter().filter_map(|id| view.position(id)).collect();
        let model = claim.model.as_deref().map(|model| Model::new(model, devices));
        Self { claim, devices, named, model }
    }

    fn mismatch(&self, position: usize) -> Option<Mismatch<'static>> {
        let (Self { claim, named, model, .. }, device) = (self, &self.devices[position]);
        let is_named = named.contains(position);
        // Beside a profile, a card's name means any of its parts.
        let is_on_named_card = || {
            let card = device.parent.as_ref().filter(|_| claim.profile.is_some());
            card.is_some_and(|card| claim.ids.iter().any(|id| card.answers_to(id)))
        };
        if !claim.ids.is_empty() && !is_named && !is_on_named_card() {
            Some(Mismatch::Id)
        } else if device.is_on_demand() && (claim.shared || (claim.profile.is_none() && !is_named))
        {
            Some(Mismatch::OnDemand)
        } else if model.as_ref().is_some_and(|model| !model.matches(device)) {
            Some(Mismatch::Model)
        } else if claim.profile.as_ref().is_some_and(|profile| !has_profile(device, profile)) {
            Some(Mismatch::Profile)
        } else if claim.board.as_ref().is_some_and(|board| !is_board(device, board)) {
            Some(Mismatch::Board)
        } else if claim.unfit.contains(device.parent_id().unwrap_or(&device.id)) {
            Some(Mismatch::Unfit)
        } else {
            (claim.memory > device.memory).then_some(Mismatch::Memory)
        }
    }
}

/// The parts of a card that is unwell are unknown, and a waiter stays until it has recovered.
fn has_profile(device: &Device, wanted: &str) -> bool {
    device.profile.as_ref().map_or(!device.healthy, |profile| profile.eq_ignore_ascii_case(wanted))
}

/// A part matches as an IP's does. A shell's name has its card as a word: `xilinx_u250_gen3x16`.
fn is_board(device: &Device, wanted: &str) -> bool {
    let is_it = |board: &String| is_same_part(board, wanted) || has_words(board, &words(wanted));
    // Where that is only a part, the board's own name is its model.
    let is_model = |model: &String| has_words(model, &words(wanted));
    device.board.as_ref().is_some_and(is_it) || device.model.as_ref().is_some_and(is_model)
}

/// What a claim's `model` means.
enum Model {
    Pattern(glob::Pattern),
    /// Words, each of which the model must have: `h100` is in "NVIDIA H100 80GB HBM3".
    Words(Vec<String>),
}

impl Model {
    /// Wildcards make a pattern, and so does the whole name of one of the pool's models, which must
    /// not match longer names too.
    fn new(text: &str, devices: &[Device]) -> Self {
        let is_whole = |device: &Device| {
            device.model.as_ref().is_some_and(|model| model.eq_ignore_ascii_case(text))
        };
        let is_pattern = text.contains(['*', '?', '[']) || devices.iter().any(is_whole);
        match glob::Pattern::new(text) {
            Ok(pattern) if is_pattern => Self::Pattern(pattern),
            _ => Self::Words(words(text)),
        }
    }

    fn matches(&self, device: &Device) -> bool {
        let Some(model) = &device.model else { return false };
        match self {
            Self::Pattern(pattern) => {
                let any_case = glob::MatchOptions { case_sensitive: false, ..Default::default() };
                pattern.matches_with(model, any_case)
            }
            Self::Words(wanted) => has_words(model, wanted),
        }
    }
}

fn has_words(name: &str, wanted: &[String]) -> bool {
    let words = words(name);
    // People write `rtx4090` for "RTX 4090", and `mi 300x` for "MI300X".
    let has = |wanted: &str| {
        let runs = (1..=words.len()).flat_map(|length| words.windows(length));
        runs.into_iter().any(|run| run.concat() == wanted)
    };
    has(&wanted.concat()) || (!wanted.is_empty() && wanted.iter().all(|it| has(it)))
}

fn words(text: &str) -> Vec<String> {
    let words = text.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty());
    words.map(str::to_lowercase).collect()
}
