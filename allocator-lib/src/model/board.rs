//! The names of boards and parts, which people and tools spell in several ways.

/// Whether two names can be those of one part. Either may leave out the package, the speed grade,
/// and the `xc` that some headers have.
pub fn is_same_part(ours: &str, theirs: &str) -> bool {
    let bare = |part: &str| {
        let part = part.trim().to_ascii_lowercase().replace('-', "");
        part.strip_prefix("xc").unwrap_or(&part).to_owned()
    };
    // Either may go on with a package or a speed grade, but 6slx4 is no 6slx45.
    let starts = |long: &str, short: &str| {
        let whole_number =
            |rest: &str| !(short.ends_with(char::is_numeric) && rest.starts_with(char::is_numeric));
        let packaged = short.matches(|c: char| c.is_ascii_digit()).count() > 4;
        !short.is_empty()
            && long.strip_prefix(short).is_some_and(|rest| packaged || whole_number(rest))
    };
    let (ours, theirs) = (bare(ours), bare(theirs));
    starts(&theirs, &ours) || starts(&ours, &theirs)
}
