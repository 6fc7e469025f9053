//! A limit on the JSON that others write. One on its bytes is not enough: as a tree in memory, an
//! object of seven bytes takes five hundred.

use serde::de::DeserializeOwned;

/// The most values that a text may have: objects, lists, strings, numbers and the rest.
pub const MAX_VALUES: usize = 250_000;

/// A text has more than [`MAX_VALUES`].
#[derive(Debug, thiserror::Error)]
#[error("it has more than the limit of 250,000 JSON values")]
pub struct TooManyValues;

/// Refuses a text whose tree would be too large, without building it. It needn't be valid.
pub fn check_size(text: &[u8]) -> Result<(), TooManyValues> {
    // Each value takes a byte at least, so the usual text is not even read.
    if text.len() > MAX_VALUES && values_in(text) > MAX_VALUES {
        return Err(TooManyValues);
    }
    Ok(())
}

/// [`serde_json::from_slice`], after [`check_size`].
pub fn parse<T: DeserializeOwned>(text: &[u8]) -> serde_json::Result<T> {
    check_size(text).map_err(serde::de::Error::custom)?;
    serde_json::from_slice(text)
}

/// Each value but the outermost follows a comma, or is the first in its object or list.
fn values_in(text: &[u8]) -> usize {
    let (mut count, mut previous, mut bytes) = (1, b' ', text.iter().copied());
    while let Some(byte) = bytes.find(|byte| !byte.is_ascii_whitespace()) {
        let is_first = matches!(previous, b'[' | b'{') && !matches!(byte, b']' | b'}');
        count += usize::from(is_first || byte == b',');
        if byte == b'"' {
            while bytes.find(|byte| matches!(byte, b'"' | b'\\')) == Some(b'\\') {
                bytes.next();
            }
        }
        previous = byte;
    }
    count
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    #[test]
    fn values_are_counted_and_what_is_in_strings_is_not() {
        for (text, count) in [
            ("0", 1),
            ("[ ]", 1),
            (r#"{ "a": [1, {}, [[]]], "b": null }"#, 7),
            (r#"["[,{\",", "\\", 0]"#, 4),
        ] {
            assert_eq!(values_in(text.as_bytes()), count, "{text}");
        }
    }

    #[test]
    fn one_value_past_the_limit_is_refused() {
        let list = |items: usize| format!("[{}0]", "0,".repeat(items - 1));
        assert!(check_size(list(MAX_VALUES - 1).as_bytes()).is_ok());
        let error = parse::<Vec<u8>>(list(MAX_VALUES).as_bytes()).unwrap_err();
        assert_eq!(error.to_string(), "it has more than the limit of 250,000 JSON values");
    }

    #[test]
    fn fuzz_json_values() {
        fn size(value: &Value) -> usize {
            let items = value.as_array().into_iter().flatten();
            let fields = value.as_object().into_iter().flat_map(|it| it.values());
            1 + items.chain(fields).map(size).sum::<usize>()
        }
        devlease_fuzz::seeds([r#"{ "a": [1, {}, [[]]], "b": "[,\"\\" }"#]).bytes(|text| {
            let count = values_in(text);
            // A repeated key counts twice.
            serde_json::from_slice(text).inspect(|tree| assert!(size(tree) <= count)).is_ok()
        });
    }
}
