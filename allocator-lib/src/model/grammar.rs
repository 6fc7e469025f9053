//! The request grammar.

use std::str::FromStr;
use std::time::Duration;

use super::device::MAX_DEVICES;
use super::names::{LATER_OPTIONS, NameError, OPTIONS, nearest};
use super::request::{Claim, Count, NumaMode, Request, Topology};

/// The longest request that is read.
pub const MAX_REQUEST_BYTES: usize = 4096;

/// The most claims that it may have. Each is weighed against the others, under the store's lock.
const MAX_CLAIMS: usize = 64;

/// The longest time of a lease. It can be added to any clock.
pub const LONGEST_LEASE: Duration = Duration::from_secs(366 * 86400);

/// Why a text is not a request.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum RequestError {
    /// It is longer than [`MAX_REQUEST_BYTES`].
    #[error("the request has {0} bytes, and the limit is {MAX_REQUEST_BYTES}")]
    TooLong(usize),
    /// One of its items is wrong.
    #[error("cannot read {item:?} in the request: {problem}")]
    Item {
        /// The item as it was typed.
        item: String,
        /// What is wrong, and what to write instead.
        problem: String,
    },
}

impl FromStr for Request {
    type Err = RequestError;

    fn from_str(text: &str) -> Result<Self, RequestError> {
        Self::read(text, |_| false)
    }
}

impl Request {
    /// Reads a request on a host with pools. One for which `is_pool` holds wins over an option.
    pub fn read(text: &str, is_pool: impl Fn(&str) -> bool) -> Result<Self, RequestError> {
        if text.len() > MAX_REQUEST_BYTES {
            return Err(RequestError::TooLong(text.len()));
        }
        let mut parser = Parser::default();
        let text = text.trim_start_matches('\u{feff}');
        let items = unquote(text).split([',', ';', '\n']).map(unquote);
        for item in items.filter(|item| !item.is_empty()) {
            let (key, value) = match item.split_once('=') {
                Some((key, value)) => (key, Some(unquote(value))),
                None => (item, None),
            };
            let key = key.trim().to_ascii_lowercase();
            let is_claim = match key.as_str() {
                // Pools are often called this, and no profile or board is spelled like a count.
                "mig" | "board" => value.is_none_or(is_count),
                key => LATER_OPTIONS.contains(&key) && is_pool(key),
            };
            let outcome =
                if is_claim { parser.start_claim(&key, value) } else { parser.item(&key, value) };
            outcome.map_err(|problem| RequestError::Item { item: item.to_owned(), problem })?;
        }
        parser.request.claims.retain(|claim| claim.count != Count::Exactly(0));
        Ok(parser.request)
    }
}

/// A user's name as requests, caps and the history have it. It is copied into each event, so its
/// length has a limit.
pub fn user_label(text: &str) -> Result<String, String> {
    const LIMIT: usize = 200;
    match text.trim() {
        name if name.len() <= LIMIT => Ok(name.to_lowercase()),
        name => Err(format!("the user's name has {} bytes, and the limit is {LIMIT}", name.len())),
    }
}

/// Env files and Compose lists keep the quotes that a shell would remove.
fn unquote(text: &str) -> &str {
    let text = text.trim();
    // In `"a","b"` the outermost quotes are no pair.
    let inner = |quote| {
        text.strip_prefix(quote)?.strip_suffix(quote).filter(|inner| !inner.contains(quote))
    };
    inner('"').or_else(|| inner('\'')).map_or(text, str::trim)
}

#[derive(Default)]
struct Parser {
    request: Request,
    /// Whether the latest claim gave its count. If not, it is for as many devices as it names.
    counted: bool,
}

impl Parser {
    fn item(&mut self, key: &str, value: Option<&str>) -> Result<(), String> {
        let required = |example| {
            value
                .filter(|v| !v.is_empty())
                .ok_or(format!("it needs a value, such as {key}={example}"))
        };
        match key {
            "wait" => set(&mut self.request.wait, duration(required("10m")?)?),
            "numa" => set(&mut self.request.numa, required("bind")?.parse()?),
            "user" => set(&mut self.request.user, user_label(required("team-a")?)?),
            "for" => set(&mut self.request.terms.time, lease_length(required("2h")?)?),
            "priority" => set(&mut self.request.terms.priority, required("low")?.parse()?),
            "booking" => {
                set(&mut self.request.terms.booking, required("demo")?.parse().map_err(text)?)
            }
            "signal" => set(&mut self.request.terms.signal, required("USR1")?.parse()?),
            "join" => set(&mut self.request.join, required("train-7")?.to_owned()),
            "id" => self.id(required("0")?),
            "model" => set(&mut self.claim()?.model, pattern(required("a100")?)?),
            "memory" => set(&mut self.claim()?.memory, size(required("40G")?)?),
            "mig" => set(&mut self.claim()?.profile, profile(required("3g.40gb")?)?),
            "board" => set(&mut self.claim()?.board, required("xc7a35t")?.to_lowercase()),
            "ip" => set(&mut self.claim()?.ip, required("vadd")?.parse().map_err(text)?),
            "topology" => set(&mut self.claim()?.topology, required("pack")?.parse()?),
            "shared" => flag(&mut self.claim()?.shared, value),
            "optional" => flag(&mut self.claim()?.optional, value),
            "observe" => flag(&mut self.claim()?.observe, value),
            pool => self.start_claim(pool, value),
        }
    }

    fn claim(&mut self) -> Result<&mut Claim, String> {
        let problem = "an option comes after the pool that it is for, as in fpga,ip=vadd";
        self.request.claims.last_mut().ok_or_else(|| problem.to_owned())
    }

    fn start_claim(&mut self, pool: &str, value: Option<&str>) -> Result<(), String> {
        if pool.contains([' ', '\t', ':']) || value.is_some_and(|value| value.contains('=')) {
            return Err(
                "separate items with commas, and give values with =, as in fpga=2,ip=vadd".into()
            );
        }
        if pool == "devlease_request" {
            return Err("the variable's value should not repeat its name".into());
        }
        let name = pool.parse().map_err(text)?;
        let count = match value.map(|value| (value, value.parse())) {
            None => Count::Exactly(1),
            Some((_, Ok(count @ ..=MAX_DEVICES))) => Count::Exactly(count),
            Some((_, Ok(_))) => return Err(format!("the limit is {MAX_DEVICES} devices")),
            Some((value, _)) if value.eq_ignore_ascii_case("all") => Count::All,
            Some(_) => {
                let is_time = ["time", "duration", "limit", "walltime"].contains(&pool);
                let option = is_time
                    .then_some("for")
                    .or_else(|| nearest(pool, OPTIONS.into_iter().chain(LATER_OPTIONS)))
                    .map(|o| format!(". Did you mean the option {o}?"));
                return Err(format!(
                    "a pool takes a whole number or all{}",
                    option.unwrap_or_default()
                ));
            }
        };
        if self.request.claims.len() == MAX_CLAIMS {
            return Err(format!(
                "a request may have {MAX_CLAIMS} claims. One claim can take many devices, as in \
                 {pool}=8 or {pool},id=0,id=1"
            ));
        }
        self.counted = value.is_some();
        self.request.claims.push(Claim::new(name, count));
        Ok(())
    }

    fn id(&mut self, id: &str) -> Result<(), String> {
        let counted = self.counted;
        let claim = self.claim()?;
        if claim.count == Count::Exactly(0) {
            return Err(format!(
                "it asks for no device, and names one. For that device, write {},id={id}",
                claim.pool
            ));
        }
        if !claim.ids.iter().any(|known| known == id) {
            claim.ids.push(id.to_owned());
        }
        if !counted {
            claim.count = Count::Exactly(claim.ids.len());
        }
        Ok(())
    }
}

fn is_count(value: &str) -> bool {
    value.parse::<usize>().is_ok() || value.eq_ignore_ascii_case("all")
}

fn text(error: NameError) -> String {
    error.to_string()
}

fn set<T: PartialEq>(slot: &mut Option<T>, value: T) -> Result<(), String> {
    if slot.as_ref().is_some_and(|earlier| *earlier != value) {
        return Err(
            "this option was already given another value. Keep one, or name the pool again \
                    to start another claim"
                .into(),
        );
    }
    *slot = Some(value);
    Ok(())
}

fn flag(slot: &mut bool, value: Option<&str>) -> Result<(), String> {
    *slot = match value.unwrap_or("true").to_ascii_lowercase().as_str() {
        "true" | "yes" => true,
        "false" | "no" => false,
        _ => return Err("write this option alone, or give it true or false".into()),
    };
    Ok(())
}

fn duration(value: &str) -> Result<Duration, String> {
    // In upper case, 10M would be ten months.
    humantime::parse_duration(&value.to_ascii_lowercase())
        .map_err(|_| "give a time with its unit, such as 30s, 10m or 2h".into())
}

/// Reads the length of a lease.
pub fn lease_length(value: &str) -> Result<Duration, String> {
    match duration(value)? {
        Duration::ZERO => Err("a lease needs some time".into()),
        time if time > LONGEST_LEASE => Err("the limit is a year".into()),
        time => Ok(time),
    }
}

fn size(value: &str) -> Result<u64, String> {
    match value.parse::<bytesize::ByteSize>() {
        Ok(size) if value.ends_with(char::is_alphabetic) => Ok(size.0),
        _ => Err("give a size with its unit, such as 40G (decimal) or 40Gi (binary)".into()),
    }
}

/// Tools print a profile as `MIG 3g.40gb`, and Kubernetes spells it `mig-3g.40gb`.
fn profile(value: &str) -> Result<String, String> {
    let value = value.to_ascii_lowercase();
    let name = value.strip_prefix("mig").map_or(&*value, |it| it.trim_start_matches([' ', '-']));
    let is_plain = |c: char| c.is_ascii_alphanumeric() || ".+-".contains(c);
    if name.is_empty() || !name.chars().all(is_plain) {
        return Err("give the name of a profile, such as 3g.40gb".into());
    }
    Ok(name.to_owned())
}

fn pattern(value: &str) -> Result<String, String> {
    glob::Pattern::new(value).map_err(|error| {
        format!("{}. Use a word such as a100, or a pattern such as *A100*", error.msg)
    })?;
    Ok(value.to_owned())
}

impl FromStr for Topology {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().to_ascii_lowercase().as_str() {
            "pack" => Ok(Self::Pack),
            "spread" => Ok(Self::Spread),
            _ => Err("the choices are pack and spread".into()),
        }
    }
}

impl FromStr for NumaMode {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().to_ascii_lowercase().as_str() {
            "off" => Ok(Self::Off),
            "prefer" => Ok(Self::Prefer),
            "bind" => Ok(Self::Bind),
            _ => Err("the choices are bind, prefer and off".into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Request {
        text.parse().unwrap_or_else(|error| panic!("{text:?}: {error}"))
    }

    #[test]
    fn a_request_prints_as_it_was_written() {
        for text in [
            "gpu",
            "gpu=2,model=*A100*,memory=40G,topology=pack",
            "gpu=all,memory=16Gi",
            "gpu,id=3,id=5",
            "gpu=2,mig=1g.10gb+me,fpga,board=xc7a35t",
            "gpu=1,id=3,id=5",
            "gpu=2,shared,optional",
            "fpga,ip=gzip,fpga,ip=aes",
            "acme.com/npu=4,wait=1h10m,numa=bind,user=team-a",
            "numa=prefer",
            &["gpu"; 64].join(","),
        ] {
            assert_eq!(parse(text).to_string(), text);
        }
    }

    #[test]
    fn case_spaces_quotes_and_line_ends_do_not_matter() {
        let clean = parse("fpga=2,ip=vadd,memory=40G,wait=10m");
        for typed in [
            " FPGA = 2 ; IP = VAdd , Memory = 40 gb, WAIT=10M ,",
            "\"fpga=2,ip=vadd,memory=40G,wait=10m\"\r",
            "fpga=2\r\n\r\nip='vadd'\r\nmemory=40g\r\nwait=10 min\r\n",
            "\u{feff}\"fpga=2\", \"ip='vadd'\", 'memory=40G', \"wait=10m\"",
        ] {
            assert_eq!(parse(typed), clean, "{typed:?}");
        }
    }

    #[test]
    fn a_profile_is_read_as_tools_print_it() {
        for typed in ["gpu, MIG = 3G.40GB", "gpu,mig=MIG 3g.40gb", "gpu,mig=mig-3g.40gb"] {
            assert_eq!(parse(typed).claims[0].profile.as_deref(), Some("3g.40gb"), "{typed}");
        }
    }

    #[test]
    fn a_pool_called_mig_or_board_can_have_that_option_too() {
        let request = parse("board=2,board=XC7A35T,mig,mig=1g.5gb,mig=all");
        assert_eq!(request.claims.len(), 3);
        assert_eq!(request.to_string(), "board=2,board=xc7a35t,mig,mig=1g.5gb,mig=all");
    }

    #[test]
    fn ids_set_the_count_unless_one_is_given() {
        assert_eq!(parse("gpu,id=0,id=1,id=0").claims[0].count, Count::Exactly(2));
        assert_eq!(parse("gpu=1,id=0,id=1").claims[0].count, Count::Exactly(1));
    }

    #[test]
    fn nothing_and_zero_ask_for_nothing() {
        for text in ["", " ", "''", "gpu=0", "fpga=0,ip=vadd"] {
            assert_eq!(parse(text), Request::default());
        }
    }

    #[test]
    fn a_bad_item_is_named_with_its_fix() {
        for (text, expected) in [
            ("gpu=two", "a whole number or all"),
            ("gpu=-1", "a whole number or all"),
            ("gpu=5000", "the limit is 4096"),
            ("gpu,modle=A100", "Did you mean the option model?"),
            ("gpu,memory=40", "40G (decimal)"),
            ("gpu,mig=3g 40gb", "such as 3g.40gb"),
            ("fpga,board=", "such as board=xc7a35t"),
            ("gpu,wait=30", "30s, 10m or 2h"),
            ("ip=vadd,fpga", "comes after the pool"),
            ("fpga ip=vadd", "separate items with commas"),
            ("fpga,ip=../x", "it is not a path"),
            ("fpga,ip=a,ip=b", "already given another value"),
            ("fpga,ip=", "such as ip=vadd"),
            ("gpu=0,id=1", "write gpu,id=1"),
            ("DEVLEASE_REQUEST=gpu", "should not repeat its name"),
            ("“gpu=2”", "letters, digits"),
            ("gpu,topology=ring", "pack and spread"),
            (&"gpu,".repeat(1025), "the limit is 4096"),
            (
                &"gpu,".repeat(65),
                "may have 64 claims. One claim can take many devices, as in gpu=8",
            ),
        ] {
            let message = text.parse::<Request>().unwrap_err().to_string();
            assert!(message.contains(expected), "{text:.20}: {message}");
        }
    }

    #[test]
    fn fuzz_request() {
        let seeds = [
            "gpu=2,id=0,id=1,model=a100,memory=40G,shared,optional,wait=1h,for=2h,priority=low,signal=USR1",
            "'fpga=all; ip=vadd:1.4,topology=spread,observe=no,board=xc7a35t\nnuma=bind,user=\"Ann\"'",
            "mig=1,mig=3g.40gb,memory=1.5Gi,booking=demo,join=train-7",
        ];
        devlease_fuzz::seeds(seeds).text(|text| {
            let Ok(request) = text.parse::<Request>() else { return false };
            let written = request.to_string();
            if written.len() <= MAX_REQUEST_BYTES {
                assert_eq!(written.parse(), Ok(request), "{written}");
            }
            true
        });
    }
}
