//! Whole numbers as the API spells them.

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

type Units = (u64, [&'static str; 7]);

const BINARY: Units = (1024, ["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]);
const DECIMAL: Units = (1000, ["", "k", "M", "G", "T", "P", "E"]);

fn sizes((step, units): Units) -> impl Iterator<Item = (u64, &'static str)> {
    (0..).zip(units).map(move |(power, unit)| (step.pow(power), unit))
}

/// The API server's own spelling, so that what is read back equals what was written.
pub(crate) fn spell(number: u64) -> Quantity {
    let number = number.min(i64::MAX.unsigned_abs());
    let units = if number.is_multiple_of(1024) { BINARY } else { DECIMAL };
    let whole = sizes(units).filter(|(size, _)| *size <= number && number.is_multiple_of(*size));
    let (size, unit) = whole.last().unwrap_or((1, ""));
    Quantity(format!("{}{unit}", number / size))
}

/// Reads a whole number that the API server has spelt.
pub(crate) fn read(Quantity(text): &Quantity) -> Option<u64> {
    sizes(BINARY)
        .chain(sizes(DECIMAL))
        .find_map(|(size, unit)| text.strip_suffix(unit)?.parse::<u64>().ok()?.checked_mul(size))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_is_spelt_with_the_largest_whole_unit_and_read_back() {
        let sizes = [0, 999, 16_000, 81_559 << 20, 1 << 34, 40_000_000_000];
        let spelt = ["0", "999", "16k", "81559Mi", "16Gi", "39062500Ki"];
        assert_eq!(sizes.map(|bytes| spell(bytes).0), spelt);
        assert_eq!(sizes.map(|bytes| read(&spell(bytes))), sizes.map(Some));
        assert_eq!(spell(u64::MAX).0, "9223372036854775807");
    }

    #[test]
    fn fuzz_quantity() {
        devlease_fuzz::seeds(["16Gi", "40G", "999"]).text(|text| {
            let number = read(&Quantity(text.into()));
            let same = |it: &u64| assert_eq!(read(&spell(*it)), Some((*it).min(u64::MAX >> 1)));
            number.inspect(same).is_some()
        });
    }

    #[test]
    fn a_fraction_or_an_overflow_is_not_read() {
        for text in ["1500m", "99Ei", "-1", ""] {
            assert_eq!(read(&Quantity(text.into())), None, "{text}");
        }
    }
}
