//! Parses what `aocl diagnose` prints.
//!
//! Before SDK 17 that is one table for all cards. 17.0 gives each card a dashed banner, and later
//! versions a `Device Name:` block. The Cyclone V SoC runtime has one card and no table.

use crate::fpga::sysfs::is_pci_address;

/// One card of the report.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Card {
    /// What `aocl program` calls it, such as `acl0`.
    pub(super) name: String,
    /// What its board package calls it, such as `aclnalla_pcie0`.
    pub(super) physical: Option<String>,
    pub(super) model: Option<String>,
    pub(super) board: Option<String>,
    pub(super) bus_id: Option<String>,
    /// Why it can't be used.
    pub(super) problem: Option<String>,
}

const STATUSES: [&str; 3] = ["Passed", "Failed", "Uninitialized"];

pub(super) fn parse(report: &str) -> Vec<Card> {
    let lines: Vec<&str> = report.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
    let heads: Vec<(usize, &str)> = lines
        .iter()
        .enumerate()
        .filter_map(|(at, line)| Some((at, heading(line, lines.get(at + 1).copied())?)))
        .collect();
    if heads.is_empty() {
        return table(&lines);
    }
    let ends = heads.iter().skip(1).map(|(at, _)| *at).chain([lines.len()]);
    heads.iter().zip(ends).map(|(&(at, name), end)| section(name, &lines[at + 1..end])).collect()
}

/// Whether `name` is `acl` and a number.
pub(super) fn is_logical(name: &str) -> bool {
    name.strip_prefix("acl").is_some_and(|n| !n.is_empty() && n.bytes().all(|b| b.is_ascii_digit()))
}

/// The card whose section starts at `line`.
fn heading<'a>(line: &'a str, next: Option<&'a str>) -> Option<&'a str> {
    let name = match line {
        "Device Name:" => next?,
        _ => line.strip_prefix("--")?.trim_matches(['-', ' ']),
    };
    is_logical(name).then_some(name)
}

/// A card with a section of its own, which ends with its own verdict.
fn section(name: &str, lines: &[&str]) -> Card {
    let verdict = lines.iter().position(|line| line.contains("DIAGNOSTIC_"));
    let body = &lines[..verdict.unwrap_or(lines.len())];
    let mut card = rows(body).into_iter().next().unwrap_or_else(|| {
        let last = body.iter().rfind(|line| !line.starts_with("--")).unwrap_or(&"nothing");
        Card { problem: Some(format!("aocl diagnose says: {last}")), ..Card::default() }
    });
    if !verdict.is_some_and(|at| lines[at].contains("DIAGNOSTIC_PASSED")) {
        card.problem.get_or_insert_with(|| "aocl diagnose did not pass it".to_owned());
    }
    Card { name: name.to_owned(), ..card }
}

/// Cards that share one verdict, so that only their rows tell them apart.
fn table(lines: &[&str]) -> Vec<Card> {
    let mut cards = rows(lines);
    if cards.is_empty() {
        cards.extend(system_on_chip(lines));
    }
    for (position, card) in cards.iter_mut().enumerate() {
        let logical = card.physical.clone().filter(|name| is_logical(name));
        card.name = logical.unwrap_or_else(|| format!("acl{position}"));
    }
    cards
}

fn system_on_chip(lines: &[&str]) -> Option<Card> {
    let named = lines.iter().find_map(|line| line.strip_prefix("Board name:"))?;
    let (board, model) = named.split_once(':')?;
    let passed = lines.iter().any(|line| line.contains("DIAGNOSTIC_PASSED"));
    Some(Card {
        physical: Some("acl0".to_owned()),
        model: Some(model.trim().to_owned()),
        board: Some(board.trim().to_owned()),
        problem: (!passed).then(|| "aocl diagnose did not pass it".to_owned()),
        ..Card::default()
    })
}

/// The rows under a `Status Information` header, each with the lines that continue it.
fn rows(lines: &[&str]) -> Vec<Card> {
    let header = |line: &&&str| line.contains("Status") && line.ends_with("Information");
    let mut cards: Vec<Card> = Vec::new();
    for line in lines.iter().skip_while(|line| !header(line)) {
        match (row(line), cards.last_mut()) {
            (Some(card), _) => cards.push(card),
            (None, Some(card)) if card.bus_id.is_none() => card.bus_id = bus_id(line),
            _ => {}
        }
    }
    cards
}

/// A long name runs into its status, as in `aclnalla_pcie0Passed`. Names end in a digit, or in a
/// hexadecimal id after `_`, which tells a row from a sentence that has one of the statuses in it.
fn row(line: &str) -> Option<Card> {
    let found = STATUSES.iter().filter_map(|status| Some((line.find(status)?, *status)));
    let (at, status) = found.min()?;
    let physical = line[..at].trim_end();
    let word = physical.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c));
    if !word || !physical.contains(|c: char| c.is_ascii_digit() || c == '_') {
        return None;
    }
    let information = line[at + status.len()..].trim();
    let mut card = Card { physical: Some(physical.to_owned()), ..Card::default() };
    if status == "Passed" {
        let model = information.trim_end_matches(&format!("({physical})")).trim_end();
        card.model = Some(model.to_owned()).filter(|model| !model.is_empty());
    } else {
        card.problem = Some(format!("aocl diagnose says {status}: {information}"));
    }
    Some(card)
}

/// The address in `bus:slot.func = 02:00.00,`. No layout gives the PCI domain.
fn bus_id(line: &str) -> Option<String> {
    let (_, rest) = line.split_once("bus:slot.func")?;
    let (slot, function) =
        rest.trim_start_matches([' ', '=']).split([',', ' ']).next()?.split_once('.')?;
    let address = format!("0000:{}.{}", slot.to_ascii_lowercase(), function.parse::<u8>().ok()?);
    is_pci_address(&address).then_some(address)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn summary(report: &str) -> Vec<String> {
        let line = |card: Card| {
            let known = [card.physical, card.bus_id].map(|text| text.unwrap_or("-".to_owned()));
            let health = if card.problem.is_none() { "ok" } else { "bad" };
            format!("{} {} {health}", card.name, known.join(" "))
        };
        parse(report).into_iter().map(line).collect()
    }

    fn banner(index: usize, verdict: &str) -> String {
        format!(
            "----- acl{index} -----\nPhys Dev Name  Status   Information\n\
             aclnalla_pcie{index}Passed   nalla_pcie (aclnalla_pcie{index})\n{verdict}-----\n"
        )
    }

    #[test]
    fn one_table_lists_every_card_with_its_own_status() {
        let report = "device_name Status Information\r\n\r\n\
            acl0 Passed Stratix V board\r\n  PCIe dev_id = 2494, bus:slot.func = 0A:00.00,\r\n\
            acl1 Failed Board name not available.\r\n  Failed to read the version.\r\n\
            Found 1 active device(s)\r\nDIAGNOSTIC_PASSED\r\n";
        assert_eq!(summary(report), ["acl0 acl0 0000:0a:00.0 ok", "acl1 acl1 - bad"]);
    }

    #[test]
    fn a_table_of_physical_names_numbers_its_cards_by_position() {
        let report = "Phys Dev Name  Status   Information\nacla10_ref0   Passed   A (acla10_ref0)\n\
                      acla10_ref1   Passed   A (acla10_ref1)\n";
        assert_eq!(summary(report), ["acl0 acla10_ref0 - ok", "acl1 acla10_ref1 - ok"]);
    }

    #[test]
    fn any_number_of_banners_is_read() {
        let cards = parse(&(0..40).map(|n| banner(n, "DIAGNOSTIC_PASSED")).collect::<String>());
        assert_eq!(cards.len(), 40);
        assert_eq!((&*cards[10].name, cards[10].model.as_deref()), ("acl10", Some("nalla_pcie")));
    }

    #[test]
    fn a_failed_card_neither_borrows_a_verdict_nor_hides_the_others() {
        let report =
            banner(0, "") + &banner(1, "DIAGNOSTIC_PASSED") + "----- acl2 -----\nNo card\n";
        let expected = ["acl0 aclnalla_pcie0 - bad", "acl1 aclnalla_pcie1 - ok", "acl2 - - bad"];
        assert_eq!(summary(&report), expected);
    }

    #[test]
    fn an_uninitialised_card_is_unusable_although_its_block_passes() {
        let block = |name: &str, row: &str| {
            format!(
                "------\nDevice Name:\n{name}\n\nBSP Install Location:\n/opt/asp\n\n\
                 Physical Dev Name   Status            Information\n\n{row}\n\nASP DIAGNOSTIC_PASSED\n"
            )
        };
        let report = "ICD System Diagnostics\nICD diagnostics PASSED\nBSP Diagnostics\n".to_owned()
            + &block(
                "acl0",
                "ofs_ee00000         Uninitialized     PR slot function not configured",
            )
            + &block(
                "acl1",
                "ofs_ee00001         Passed            OFS (ofs_ee00001)\n PCIe b1:00.0",
            )
            + "------\nWarning:\nNo devices attached for package:\n/opt/other\nDIAGNOSTIC_FAILED\n";
        assert_eq!(summary(&report), ["acl0 ofs_ee00000 - bad", "acl1 ofs_ee00001 - ok"]);
    }

    #[test]
    fn a_system_on_chip_reports_its_board() {
        let cards = parse("Board name: de10_nano_sharedonly : Cyclone V SoC\nDIAGNOSTIC_PASSED\n");
        assert_eq!(cards[0].board.as_deref(), Some("de10_nano_sharedonly"));
        assert_eq!((&*cards[0].name, &cards[0].problem), ("acl0", &None));
    }

    #[test]
    fn fuzz_aocl_diagnose() {
        let seeds = [
            &banner(0, "PCIe dev_id = 2494, bus:slot.func = 02:00.00,\nDIAGNOSTIC_PASSED\n"),
            "Device Name:\nacl1\ndevice_name Status Information\npac_ef00000 Failed no board\n",
            "Board name: de10 : Cyclone V\nDIAGNOSTIC_PASSED\n",
        ];
        devlease_fuzz::seeds(seeds).and_corpus(&["yarn"]).text(|report| {
            let cards = parse(report);
            assert!(cards.iter().all(|card| is_logical(&card.name)));
            assert!(cards.iter().flat_map(|card| &card.physical).all(|node| !node.contains('/')));
            !cards.is_empty()
        });
    }
}
