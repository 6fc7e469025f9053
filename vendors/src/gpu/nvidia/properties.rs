//! What an image can require of a card and its driver.

use std::collections::BTreeMap;
use std::fmt;

use allocator_lib::Call;
use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::cards::Card;
use super::smi::{self, Smi};
use crate::gpu::field;

/// The brands that requirements call by another name than nvidia-smi's without its spaces.
const BRANDS: [(&str, &str); 6] = [
    ("nvidiavirtualapplications", "vapps"),
    ("nvidiavirtualpc", "vpc"),
    ("nvidiavirtualcomputeserver", "vcs"),
    ("nvidiartxvirtualworkstation", "vws"),
    ("nvidiacloudgaming", "cloudgaming"),
    ("nvidiavgaming", "cloudgaming"),
];

/// Each is `None` if it is unknown.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Properties {
    pub(super) driver: Option<String>,
    /// The newest CUDA that the driver has.
    pub(super) cuda: Option<String>,
    /// The compute capability, such as `8.6`.
    pub(super) arch: Option<String>,
    /// In lower case.
    pub(super) brand: Option<String>,
}

impl Properties {
    /// Those of each of the healthy `cards`, by its address. The report is slow, so only one card of
    /// each model is asked. What stood in the way is returned too.
    pub(super) fn of_cards(
        smi: Option<&Smi>,
        call: &Call,
        cards: &[Card],
        driver: &str,
    ) -> (BTreeMap<String, Self>, Option<anyhow::Error>) {
        let (mut all, mut models, mut failure) = (BTreeMap::new(), BTreeMap::new(), None);
        for card in cards.iter().filter(|card| card.problem.is_none()) {
            let properties = models.entry(&card.model).or_insert_with(|| {
                let call = smi::with_half_the_time(call);
                let asked = smi.map(|smi| Self::ask(smi, &call, &["-i", &card.bus_id]));
                let known = asked.and_then(|it| it.map_err(|error| failure = Some(error)).ok());
                Self { driver: Some(driver.to_owned()), ..known.unwrap_or_default().0 }
            });
            all.insert(card.bus_id.clone(), properties.clone());
        }
        (all, failure)
    }

    /// Those of the first card that `selection` names, and its model.
    pub(super) fn ask(
        smi: &Smi,
        call: &Call,
        selection: &[&str],
    ) -> Result<(Self, Option<String>)> {
        let report = smi.listing(call, &[&["-q"], selection].concat())?;
        let get = |key| field(&report, key, ':').filter(|value| !["", "N/A"].contains(value));
        // Since driver 610 the keys have new names, and a remark follows the old ones' values.
        let version = |keys: [_; 2]| keys.into_iter().find_map(get).and_then(first_number);
        let brand = get("Product Brand").map(|brand| {
            let brand = brand.replace(' ', "").to_ascii_lowercase();
            BRANDS
                .iter()
                .find(|(long, _)| *long == brand)
                .map_or(brand, |(_, short)| (*short).into())
        });
        // Drivers before 510 refuse the field.
        let query = [&["--query-gpu=compute_cap", "--format=csv"], selection].concat();
        let arch = smi.run(call, &query).ok().and_then(|csv| first_number(csv.lines().nth(1)?));
        let driver = version(["KMD Version", "Driver Version"]);
        let cuda = version(["CUDA UMD Version", "CUDA Version"]);
        Ok((Self { driver, cuda, arch, brand }, get("Product Name").map(str::to_owned)))
    }
}

fn first_number(text: &str) -> Option<String> {
    let word = text.split_whitespace().next()?;
    word.starts_with(|c: char| c.is_ascii_digit()).then(|| word.to_owned())
}

impl fmt::Display for Properties {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { driver, cuda, arch, brand } = self;
        let all = [("cuda", cuda), ("driver", driver), ("arch", arch), ("brand", brand)];
        let known =
            all.iter().filter_map(|(name, value)| Some(format!("{name}={}", value.as_ref()?)));
        f.write_str(&Vec::from_iter(known).join(", "))
    }
}
