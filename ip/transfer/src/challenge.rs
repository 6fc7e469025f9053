//! Reads how a server wants a client to log in: RFC 9110, section 11.6.1.

use std::collections::BTreeMap;

/// The parameters of the Bearer challenge in a `WWW-Authenticate` header, by their lower-case names.
pub(crate) fn bearer(header: &str) -> Option<BTreeMap<String, String>> {
    let (mut found, mut is_bearer) = (None, false);
    for item in items(header) {
        let (name, value) = item.split_once('=').unwrap_or((&item, ""));
        let words: Vec<_> = name.split_whitespace().collect();
        if words.len() > usize::from(item.contains('=')) {
            is_bearer = words[0].eq_ignore_ascii_case("bearer");
        }
        if let Some(name) = words.last().filter(|_| is_bearer) {
            let parameters: &mut BTreeMap<_, _> = found.get_or_insert_default();
            parameters.insert(name.to_lowercase(), value.trim().to_owned());
        }
    }
    found
}

/// What stands between the commas, with its quoting undone.
fn items(header: &str) -> Vec<String> {
    let (mut items, mut item, mut is_quoted) = (Vec::new(), String::new(), false);
    let mut characters = header.chars();
    while let Some(character) = characters.next() {
        match character {
            '"' => is_quoted = !is_quoted,
            '\\' if is_quoted => item.extend(characters.next()),
            ',' if !is_quoted => items.push(std::mem::take(&mut item)),
            _ => item.push(character),
        }
    }
    items.push(item);
    items
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_bearer_challenge_is_read_whatever_stands_around_it() {
        let header = r#"Basic realm="x", bearer Realm="https://a/t?b=c", service = "r \"1\"",scope="a:pull,push", Other realm=y"#;
        let found = bearer(header).unwrap();
        let values = ["realm", "service", "scope"].map(|name| found[name].as_str());
        assert_eq!(values, ["https://a/t?b=c", "r \"1\"", "a:pull,push"]);
        assert_eq!(bearer(r#"Basic realm="Bearer x""#), None);
    }

    #[test]
    fn fuzz_challenge() {
        let seed = r#"Basic realm="a", Bearer realm="https://a/t",scope="a:b,\"c""#;
        devlease_fuzz::seeds([seed]).text(|header| bearer(header).is_some());
    }
}
