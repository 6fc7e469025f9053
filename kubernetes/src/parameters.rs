//! The parameters that a claim or a class gives the driver.

use allocator_lib::IpId;
use anyhow::{Result, bail, ensure};
use serde_json::Value;

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Parameters {
    /// What to program the devices with.
    pub(crate) ip: Option<IpId>,
}

impl Parameters {
    pub(crate) fn parse(value: &Value) -> Result<Self> {
        let Some(entries) = value.as_object() else {
            bail!("they must be a map, such as {{ip: vadd}}");
        };
        let mut parameters = Self::default();
        for (key, value) in entries {
            match (key.trim().to_lowercase().as_str(), value) {
                ("ip", Value::String(name)) => {
                    let earlier = parameters.ip.replace(name.parse()?);
                    ensure!(earlier.is_none(), "ip is given twice");
                }
                ("ip", _) => bail!("ip is {value}, and must be one name. Put it in quotes"),
                _ => bail!(
                    "{key:?} is not a parameter: the only one is ip. Devices are chosen by the \
                     request's count and selectors"
                ),
            }
        }
        Ok(parameters)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn letter_case_and_spaces_do_not_matter() {
        for value in [json!({"ip": "vadd"}), json!({"IP": "VAdd"}), json!({" ip": "vadd\r\n"})] {
            assert_eq!(Parameters::parse(&value).unwrap().ip.unwrap().as_str(), "vadd");
        }
        assert_eq!(Parameters::parse(&json!({})).unwrap(), Parameters::default());
    }

    #[test]
    fn fuzz_claim_parameters() {
        devlease_fuzz::seeds([r#"{"ip": "vadd:1.4"}"#, "{}"])
            .text(|text| serde_json::from_str(text).is_ok_and(|it| Parameters::parse(&it).is_ok()));
    }

    #[test]
    fn a_refusal_names_the_cause() {
        let cases = [
            (json!("ip=vadd"), "must be a map"),
            (json!({"bitstream": "vadd"}), "\"bitstream\" is not a parameter"),
            (json!({"ip": 1.1}), "in quotes"),
            (json!({"ip": ["a", "b"]}), "one name"),
            (json!({"ip": ""}), "not a valid IP name"),
            (json!({"ip": "../vadd"}), "not a path"),
            (json!({"ip": "vadd,fpga=2"}), "not a valid IP name"),
            (json!({"ip": "a", "IP": "b"}), "twice"),
        ];
        for (value, cause) in cases {
            let error = Parameters::parse(&value).unwrap_err().to_string();
            assert!(error.contains(cause), "{value}: {error}");
        }
    }
}
