//! Times as people type and read them, in their own zone.

use std::time::SystemTime;

use allocator_lib::printable;
use anyhow::{Context, Result, anyhow, bail, ensure};
use jiff::civil::{Date, DateTime, Time, Weekday};
use jiff::fmt::temporal::DateTimeParser;
use jiff::tz::{AmbiguousOffset, Offset, TimeZone};
use jiff::{SignedDuration, Timestamp};

const EXAMPLES: &str = "Write it as in \"tomorrow 09:00\", \"friday 2pm\", \"2027-01-05 09:00\", \
                        \"in 2h\" or \"now\"";
const WEEKDAYS: [&str; 7] =
    ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"];
#[rustfmt::skip]
const MONTHS: [&str; 12] = [
    "january", "february", "march", "april", "may", "june",
    "july", "august", "september", "october", "november", "december",
];

/// `Tue 2027-01-05 09:00 CET`, in the local zone. [`parse`] reads it back.
pub(in crate::cli) fn local(time: SystemTime) -> String {
    written(Timestamp::try_from(time).unwrap_or(Timestamp::MAX), &TimeZone::system())
}

fn written(time: Timestamp, zone: &TimeZone) -> String {
    let (civil, info) = (zone.to_datetime(time), zone.to_offset_info(time));
    let format = if civil.second() == 0 { "%a %F %R" } else { "%a %F %T" };
    let name = if zone.is_unknown() { "UTC" } else { info.abbreviation() };
    format!("{} {name}", civil.strftime(format))
}

/// The instant that `text` names, which is now or later.
pub(super) fn parse(text: &str) -> Result<SystemTime> {
    let zone = match (TimeZone::try_system(), std::env::var("TZ")) {
        (Err(_), Ok(name)) => bail!("TZ={name:?} is no zone. Use a name such as Europe/Berlin"),
        // As for the C library, a host without /etc/localtime is in UTC.
        (zone, _) => zone.unwrap_or(TimeZone::UTC),
    };
    let shown: String = printable(text).chars().take(60).collect();
    let time = parse_at(text, Timestamp::now(), &zone);
    Ok(time.with_context(|| format!("cannot book at \"{shown}\""))?.try_into()?)
}

fn parse_at(text: &str, now: Timestamp, zone: &TimeZone) -> Result<Timestamp> {
    let text = text.trim().to_lowercase();
    if let Some(delay) = text.strip_prefix("in").or_else(|| text.strip_prefix('+')) {
        let delay = humantime::parse_duration(delay.trim())
            .map_err(|_| anyhow!("give a time with its unit, as in \"in 90m\" or \"in 2h\""))?;
        return now.checked_add(delay).map_err(|_| anyhow!("that is too far ahead"));
    }
    let time = match text.parse() {
        _ if text == "now" => now,
        Ok(instant) => instant,
        Err(_) => Parts::of(&text)?.instant(now, zone)?,
    };
    ensure!(!is_past(time, now), "that is in the past: it is now {}", written(now, zone));
    Ok(time.max(now))
}

/// A time is not past during its own minute.
fn is_past(time: Timestamp, now: Timestamp) -> bool {
    now.duration_since(time) >= SignedDuration::from_mins(1)
}

/// What the words of a time have said, in any order.
#[derive(Default)]
struct Parts<'a> {
    /// Today is 0.
    days_ahead: Option<usize>,
    weekday: Option<Weekday>,
    year: Option<i16>,
    month: Option<i8>,
    day: Option<i8>,
    clock: Option<Time>,
    zone: Option<TimeZone>,
    /// A word that can only be what the zone is called at that time, such as `cest`.
    abbreviation: Option<&'a str>,
}

impl<'a> Parts<'a> {
    fn of(text: &'a str) -> Result<Self> {
        let is_gap = |c: char| c.is_whitespace() || c == ',';
        let mut words = text.split(is_gap).filter(|it| !["", "at", "on"].contains(it)).peekable();
        let mut parts = Self::default();
        while let Some(word) = words.next() {
            let half = words.next_if(|next| ["am", "pm", "a.m.", "p.m."].contains(next));
            parts.add(word, half.unwrap_or_default())?;
        }
        Ok(parts)
    }

    /// Adds `word`, which `half` may follow as "am" or "pm".
    fn add(&mut self, word: &'a str, half: &str) -> Result<()> {
        let number = word.trim_end_matches(['s', 't', 'n', 'd', 'r', 'h', '.']);
        let is_numeric = word.starts_with(|c: char| c.is_ascii_digit());
        if let Some((date, time)) = word.split_once('t').filter(|it| is_numeric && it.0.len() > 7) {
            self.add(date, "")?;
            self.add(time, half)
        } else if let Some(clock) = clock(&format!("{word}{half}")) {
            set(&mut self.clock, clock?, "time of day")
        } else if let Some(days) = ["today", "tomorrow"].iter().position(|it| *it == word) {
            set(&mut self.days_ahead, days, "day")
        } else if let Some(weekday) = number_among(&WEEKDAYS, word) {
            set(&mut self.weekday, Weekday::from_monday_one_offset(weekday)?, "weekday")
        } else if let Some(month) = number_among(&MONTHS, word) {
            set(&mut self.month, month, "month")
        } else if let Some(zone) = zone(word) {
            set(&mut self.zone, zone, "zone")
        } else if let Ok(year @ 1970..) = word.parse() {
            set(&mut self.year, year, "year")
        } else if let Ok(day) = number.parse() {
            set(&mut self.day, day, "day")
        } else if is_numeric {
            self.add_date(word)
        } else {
            ensure!(
                !["next", "this"].contains(&word),
                "people differ on \"{word}\". Give the date"
            );
            ensure!(word != "midnight", "midnight has two days. Write 00:00, or 23:59");
            ensure!(self.clock.is_some() && self.abbreviation.is_none(), unknown(word));
            self.abbreviation = Some(word);
            Ok(())
        }
    }

    /// A date in numbers, if it has only one reading.
    fn add_date(&mut self, word: &str) -> Result<()> {
        let numbers = word.trim_end_matches('.').split(['-', '/', '.']).map(str::parse);
        let numbers: Vec<i16> = numbers.collect::<Result<_, _>>().map_err(|_| unknown(word))?;
        let (year, month, day) = match numbers[..] {
            [year @ 1970..=9999, month, day] => (Some(year), month, day),
            [_, _] if word.contains('.') => {
                bail!("{word} can be a date or a time of day. Write them as in 2027-01-05 09:30")
            }
            [first, second] | [first, second, 1970..=9999] => {
                let (month, day) = (first.min(second), first.max(second));
                ensure!(
                    day > 12 || day == month,
                    "{word} can have the day or the month first. Write it as in 2027-01-05 or 5 Jan"
                );
                (numbers.get(2).copied(), month, day)
            }
            _ => bail!("write the date {word} with its whole year, as in 2027-01-05"),
        };
        year.map_or(Ok(()), |year| set(&mut self.year, year, "year"))?;
        set(&mut self.month, month.try_into().map_err(|_| unknown(word))?, "month")?;
        set(&mut self.day, day.try_into().map_err(|_| unknown(word))?, "day")
    }

    /// The first instant that fits and is not past or, if there is none, one that is.
    fn instant(&self, now: Timestamp, local: &TimeZone) -> Result<Timestamp> {
        let clock = self.clock.with_context(|| format!("it has no time of day. {EXAMPLES}"))?;
        let zone = self.zone.as_ref().unwrap_or(local);
        let earliest = zone.to_datetime(now.checked_sub(SignedDuration::from_secs(59))?);
        let today = zone.to_datetime(now).date();
        let mut days = std::iter::successors(Some(today), |day| day.tomorrow().ok());
        let date = match (self.days_ahead, self.month, self.day, self.year) {
            (Some(ahead), None, None, None) => days.nth(ahead),
            (None, None, None, None) => days.find(|day| {
                day.to_datetime(clock) >= earliest
                    && self.weekday.is_none_or(|weekday| weekday == day.weekday())
            }),
            (None, Some(month), Some(day), year) => {
                let has_passed = (month, day) < (today.month(), today.day());
                let year = year.unwrap_or(today.year() + i16::from(has_passed));
                Date::new(year, month, day).ok()
            }
            _ => bail!("it doesn't name one day. {EXAMPLES}"),
        };
        let date = date.context("the calendar has no such day")?;
        let is_that_weekday = self.weekday.is_none_or(|weekday| weekday == date.weekday());
        ensure!(is_that_weekday, "{}", date.strftime("%F is a %A"));
        self.in_zone(date.to_datetime(clock), zone)
    }

    fn in_zone(&self, civil: DateTime, zone: &TimeZone) -> Result<Timestamp> {
        let found = zone.to_ambiguous_timestamp(civil);
        let (earlier, later) = (found.earlier()?, found.later()?);
        let [first, second] = [earlier, later].map(|time| written(time, zone));
        if let AmbiguousOffset::Gap { .. } = found.offset() {
            bail!("the clocks go forward then, and skip that time. Try \"{second}\"");
        }
        let Some(word) = self.abbreviation else {
            ensure!(
                earlier == later,
                "the clocks go back then, and that time comes twice. Write \"{first}\" or \
                 \"{second}\""
            );
            return Ok(earlier);
        };
        let is_named =
            |time: &Timestamp| zone.to_offset_info(*time).abbreviation().eq_ignore_ascii_case(word);
        [earlier, later].into_iter().find(is_named).with_context(|| {
            format!(
                "{word:?} is neither a day nor your zone, in which that is {first}. Give another \
                 zone as in UTC, +01:00 or Europe/Berlin"
            )
        })
    }
}

fn set<T>(part: &mut Option<T>, value: T, what: &str) -> Result<()> {
    ensure!(part.replace(value).is_none(), "it has more than one {what}. {EXAMPLES}");
    Ok(())
}

fn unknown(word: &str) -> anyhow::Error {
    anyhow!("{:?} is no day or time. {EXAMPLES}", word.chars().take(60).collect::<String>())
}

/// The place, from 1, of the name that `word` is or abbreviates.
fn number_among(names: &[&str], word: &str) -> Option<i8> {
    let word = word.trim_end_matches('.');
    (1..).zip(names).find(|(_, name)| word.len() >= 3 && name.starts_with(word)).map(|it| it.0)
}

fn zone(word: &str) -> Option<TimeZone> {
    match word {
        "z" | "utc" | "gmt" => Some(TimeZone::fixed(Offset::UTC)),
        // Not "cet" or "est", which are zones of their own that may differ from the user's.
        _ if !word.starts_with(['+', '-']) && !word.contains('/') => None,
        _ => DateTimeParser::new().parse_time_zone(word).ok(),
    }
}

/// The time of day in `word`, if that looks like one.
fn clock(word: &str) -> Option<Result<Time>> {
    let word = if word == "noon" { "12:00".into() } else { word.replace(".m.", "m") };
    let has_half = word.ends_with("am") || word.ends_with("pm");
    if !word.starts_with(|c: char| c.is_ascii_digit()) || !(has_half || word.contains(':')) {
        return None;
    }
    let formats = ["%H:%M", "%H:%M:%S", "%I%p", "%I:%M%p", "%I.%M%p", "%I:%M:%S%p"];
    let time = formats.into_iter().find_map(|format| Time::strptime(format, &word).ok());
    Some(time.with_context(|| format!("{word:?} is no time of day. Write it as in 14:00 or 2pm")))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Reads `text` in Berlin, on Thursday 2026-12-31 at 11:00:20.
    fn read(text: &str) -> Result<String, String> {
        let zone = TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
        let time = parse_at(text, "2026-12-31T10:00:20Z".parse().unwrap(), &zone);
        time.map(|time| written(time, &zone)).map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn each_spelling_of_a_time_gives_that_time() {
        let spellings = [
            ("Thu 2026-12-31 11:00:20 CET", "now| NOW |11:00|today 11am|thursday 11:00|in 0s"),
            ("Thu 2026-12-31 12:00 CET", "noon|12pm|Today at 12:00|thu 12:00|31 Dec 12:00"),
            (
                "Thu 2026-12-31 13:30:20 CET",
                "in 2h 30m|IN 150M|in 2 hours 30 minutes|+2h30m|in2.5h",
            ),
            ("Thu 2026-12-31 14:00 CET", "14:00|2pm|2 PM|2:00 p.m.|2.00pm|14:00:00|13:00 UTC"),
            ("Fri 2027-01-01 00:00 CET", "12am|00:00|tomorrow 0:00|1/1 00:00"),
            ("Fri 2027-01-01 09:00 CET", "9am|9:00|Tomorrow\t 09:00|9 am tomorrow|on Fri. at 9AM"),
            (
                "Thu 2027-01-07 09:00 CET",
                "thursday 9am|Thurs 09:00|jan 7th, 9am|7. January 2027 9am",
            ),
            (
                "Wed 2027-01-13 09:00 CET",
                "2027-01-13 09:00|2027-01-13T09:00|2027/1/13 9am|13/01/2027 9:00|1/13 9am|\
                 13.1.2027 09:00|2027-01-13T08:00:00Z|2027-01-13t08:00z|2027-01-13 03:00:00-05:00|\
                 2027-01-13 10:00 +02:00|2027-01-13 17:00 Asia/Tokyo",
            ),
            ("Thu 2027-07-01 09:00 CEST", "2027-07-01 09:00|2027-07-01T07:00:00Z"),
            ("Sun 2027-10-31 02:30 CEST", "2027-10-31 02:30 +02:00"),
            ("Sun 2027-10-31 02:30 CET", "2027-10-31T02:30:00+01:00"),
        ];
        for (time, texts) in spellings {
            for text in texts.split('|').chain([time]) {
                assert_eq!(read(text).as_deref(), Ok(time), "{text}");
            }
        }
    }

    #[test]
    fn time_without_one_meaning_is_refused_with_the_cause() {
        let causes = [
            ("01/02 9am|5.1.2027 09:00", "the day or the month first"),
            ("tomorrow 9.30", "a date or a time of day"),
            ("13/1/27 9am", "whole year"),
            ("2027-03-28 02:30", "skip that time. Try \"Sun 2027-03-28 03:30 CEST\""),
            ("2027-10-31 02:30", "02:30 CEST\" or \"Sun 2027-10-31 02:30 CET\""),
            ("today 10:59|2026-12-30 12:00|2020-01-01T00:00:00Z", "in the past"),
            ("|tomorrow|2027-01-05|tomorrow 9", "no time of day"),
            ("25:00|13pm|9:61", "is no time of day"),
            ("2027-02-29 9am|2027-13-01 9am", "no such day"),
            ("monday 2027-01-05 9am", "2027-01-05 is a Tuesday"),
            ("next friday 9am", "Give the date"),
            ("friday midnight", "two days"),
            ("9am 10am", "more than one time of day"),
            ("tomorrow 5 jan 9am|jan 9am", "one day"),
            ("tomorow 9am|soon|é", "is no day or time"),
            ("9am EST|2027-07-01 09:00 CET|9am tomorow", "nor your zone"),
            ("in 2|in", "with its unit"),
            ("in 99999years", "too far"),
        ];
        for (texts, cause) in causes {
            for text in texts.split('|') {
                assert!(read(text).is_err_and(|it| it.contains(cause)), "{text}: {:?}", read(text));
            }
        }
    }

    #[test]
    fn fuzz_time_and_date() {
        let seeds = [
            "now",
            "in 2h 30m",
            "tomorrow 9 p.m. UTC",
            "Fri. 5th Feb 2027 at 14:00 CET",
            "13/1 noon +01:00",
            "2027-10-31T02:30 CEST",
            "2027-01-05T09:00:00Z",
        ];
        devlease_fuzz::seeds(seeds).text(|text| {
            let Ok(shown) = read(text) else { return false };
            assert_eq!(read(&shown), Ok(shown));
            true
        });
    }
}
