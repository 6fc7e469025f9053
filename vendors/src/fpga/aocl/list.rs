//! Parses the lists of cards and of minor numbers, in the syntax that Hadoop YARN gives them.

use allocator_lib::DeviceId;
use serde::Deserialize;

/// Cards by name and node number: `acl0/243:0,acl1/244:1`.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Cards(pub(super) Vec<(DeviceId, (u32, u32))>);

impl TryFrom<String> for Cards {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let mut cards = Vec::new();
        for item in items(&text) {
            let card = card(item).ok_or_else(|| {
                format!("{item:?} is not a card: write aclN/MAJOR:MINOR, such as acl0/243:0")
            })?;
            if cards.iter().any(|(id, number)| *id == card.0 || *number == card.1) {
                return Err(format!("{item:?} repeats the name or the numbers of another card"));
            }
            cards.push(card);
        }
        if cards.is_empty() {
            return Err("the list names no card: write some such as acl0/243:0".to_owned());
        }
        Ok(Self(cards))
    }
}

fn card(item: &str) -> Option<(DeviceId, (u32, u32))> {
    let (name, number) = item.split_once('/')?;
    let (major, minor) = number.split_once(':')?;
    let name = Some(name.trim().to_ascii_lowercase()).filter(|n| super::report::is_logical(n))?;
    Some((name.parse().ok()?, (major.trim().parse().ok()?, minor.trim().parse().ok()?)))
}

/// The minor numbers of the cards to lease: `0,1`, or `auto` for all.
#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Minors(pub(super) Option<Vec<u32>>);

impl TryFrom<String> for Minors {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        if text.trim().eq_ignore_ascii_case("auto") {
            return Ok(Self(None));
        }
        match items(&text).map(str::parse).collect::<Result<Vec<u32>, _>>() {
            Ok(minors) if !minors.is_empty() => Ok(Self(Some(minors))),
            _ => Err(format!("{text:?} is neither \"auto\" nor minor numbers such as \"0,1\"")),
        }
    }
}

fn items(text: &str) -> impl Iterator<Item = &str> {
    text.trim_start_matches('\u{feff}')
        .split([',', '\n'])
        .map(str::trim)
        .filter(|item| !item.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cards(text: &str) -> Result<Cards, String> {
        text.to_owned().try_into()
    }

    #[test]
    fn a_list_may_have_spaces_capitals_and_line_ends() {
        assert_eq!(cards(" ACL0 / 243:0,\r\n\r\nacl17/244:12\n"), cards("acl0/243:0,acl17/244:12"));
        assert_eq!(cards("acl17/244:12").unwrap().0, [("acl17".parse().unwrap(), (244, 12))]);
    }

    #[test]
    fn a_bad_list_is_refused_by_its_item() {
        assert!(cards("acl0/243:0,acl1/244=1").unwrap_err().contains("acl1/244=1"));
        assert!(cards("illegal/243:0").unwrap_err().contains("illegal"));
        assert!(cards("acl0/243:0,acl1/243:0").unwrap_err().contains("repeats"));
        assert!(cards(" \n").unwrap_err().contains("no card"));
    }

    #[test]
    fn minors_may_exceed_nine() {
        let minors = |text: &str| Minors::try_from(text.to_owned());
        assert_eq!(minors("0, 12"), Ok(Minors(Some(vec![0, 12]))));
        assert_eq!(minors("AUTO"), Ok(Minors(None)));
        assert!(minors("0-3").is_err() && minors("").is_err());
    }

    #[test]
    fn fuzz_aocl_lists() {
        devlease_fuzz::texts(["acl0/243:0,\nacl1/243:1", "0, 1"], |[cards, minors]| {
            Cards::try_from(cards.to_owned()).is_ok() & Minors::try_from(minors.to_owned()).is_ok()
        });
    }
}
