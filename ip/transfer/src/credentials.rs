//! Finds what `docker login`, `podman login` or `oras login` has stored for a registry.
//!
//! See containers-auth.json(5), and the protocol of docker-credential-helpers.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs, io};

use allocator_lib::host::tool::Tool;
use anyhow::{Context, Result, anyhow, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use devlease_ip::Reference;
use serde_json::Value;

/// A helper may ask a person to unlock a keyring.
const PATIENCE: Duration = Duration::from_secs(120);

pub(crate) enum Secret {
    /// `USER:PASSWORD`.
    Password(Vec<u8>),
    /// An OAuth 2 refresh token.
    Identity(String),
    /// A token that the registry takes as it is.
    Bearer(String),
}

pub(crate) struct Login {
    pub(crate) secret: Secret,
    pub(crate) file: PathBuf,
}

fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// Engines and systemd set no `HOME`, and a static program can't ask the C library for it.
fn home() -> Option<PathBuf> {
    variable("HOME").or_else(|| {
        let (users, uid) = (fs::read_to_string("/etc/passwd").ok()?, uid().to_string());
        let mut entries = users.lines().map(|line| line.split(':').collect::<Vec<_>>());
        entries.find_map(|fields| Some(fields.get(5).filter(|_| fields[2] == uid)?.into()))
    })
}

fn uid() -> u32 {
    rustix::process::geteuid().as_raw()
}

pub(crate) fn config_home() -> Option<PathBuf> {
    variable("XDG_CONFIG_HOME").or_else(|| Some(home()?.join(".config")))
}

/// The engines' files, the preferred first.
fn files() -> Vec<PathBuf> {
    let runtime = variable("XDG_RUNTIME_DIR").unwrap_or(format!("/run/user/{}", uid()).into());
    let docker = variable("DOCKER_CONFIG").map(|dir| dir.join("config.json"));
    let files = [
        variable("REGISTRY_AUTH_FILE"),
        docker.clone(),
        Some(runtime.join("containers/auth.json")),
        Some(format!("/run/containers/{}/auth.json", uid()).into()),
        config_home().map(|dir| dir.join("containers/auth.json")),
        home().filter(|_| docker.is_none()).map(|dir| dir.join(".docker/config.json")),
    ];
    files.into_iter().flatten().collect()
}

/// The first login for `reference`, from the `named` file or else from the engines'.
pub(crate) fn find(reference: &Reference, named: Option<&Path>) -> Result<Option<Login>> {
    for file in named.map_or_else(files, |file| vec![file.to_owned()]) {
        let context = || format!("cannot use the credentials in {}", file.display());
        let text = match fs::read_to_string(&file) {
            Err(error) if named.is_none() && is_not_ours(&error) => continue,
            text => text.with_context(context)?,
        };
        let text = text.trim_start_matches('\u{feff}').trim();
        let config = if text.is_empty() { Ok(Value::Null) } else { serde_json::from_str(text) };
        if let Some(secret) =
            secret(&config.with_context(context)?, reference).with_context(context)?
        {
            return Ok(Some(Login { secret, file }));
        }
    }
    Ok(None)
}

fn is_not_ours(error: &io::Error) -> bool {
    use io::ErrorKind::{NotADirectory, NotFound, PermissionDenied};
    matches!(error.kind(), NotFound | NotADirectory | PermissionDenied)
}

/// A key as `HOST[/PATH]`. One with a scheme is a URL, of which only the host counts.
fn scope(key: &str) -> String {
    let key = key.to_lowercase();
    let (host, path) = match key.split_once("://") {
        Some((_, rest)) => (rest.split('/').next().unwrap_or_default(), ""),
        None => key.split_at(key.find('/').unwrap_or(key.len())),
    };
    let is_hub = ["index.docker.io", "registry-1.docker.io"].contains(&host);
    format!("{}{}/", if is_hub { "docker.io" } else { host }, path.trim_end_matches('/'))
}

/// The entry whose key is the longest start of `reference`.
fn entry<'a>(table: &'a Value, reference: &Reference) -> Option<&'a Value> {
    let wanted = scope(&format!("{}/{}", reference.host, reference.repository));
    let entries = table.as_object()?.iter().map(|(key, value)| (scope(key), value));
    Some(entries.filter(|(key, _)| wanted.starts_with(key)).max_by_key(|(key, _)| key.len())?.1)
}

fn text(value: &Value) -> Option<&str> {
    value.as_str().filter(|text| !text.is_empty())
}

fn secret(config: &Value, reference: &Reference) -> Result<Option<Secret>> {
    let helper = entry(&config["credHelpers"], reference).unwrap_or(&config["credsStore"]);
    if let Some(secret) = text(helper).map(|it| ask(it, &reference.host)).transpose()?.flatten() {
        return Ok(Some(secret));
    }
    let Some(entry) = entry(&config["auths"], reference) else { return Ok(None) };
    let field = |name| text(&entry[name]);
    Ok(if let Some(token) = field("registrytoken") {
        Some(Secret::Bearer(token.to_owned()))
    } else if let Some(token) = field("identitytoken") {
        Some(Secret::Identity(token.to_owned()))
    } else if let Some(pair) = field("auth") {
        let pair = BASE64_STANDARD.decode(pair.split_whitespace().collect::<String>());
        Some(Secret::Password(pair.map_err(|_| anyhow!("its \"auth\" is not base64"))?))
    } else {
        field("username").zip(field("password")).map(|(user, secret)| password(user, secret))
    })
}

fn password(user: &str, password: &str) -> Secret {
    Secret::Password(format!("{user}:{password}").into_bytes())
}

fn ask(helper: &str, host: &str) -> Result<Option<Secret>> {
    ensure!(
        !helper.contains('/'),
        "the credential helper {helper:?} is a path, and must be a name"
    );
    let program = format!("docker-credential-{helper}");
    let server = if scope(host) == "docker.io/" { "https://index.docker.io/v1/" } else { host };
    let variables =
        env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value)));
    let tool = variables.fold(Tool::new(&program), |tool, (name, value)| tool.env(&name, value));
    let output = tool.arg("get").input(server).output_within(PATIENCE)?;
    if !output.status.success() {
        // A helper reports its errors on stdout.
        let said = format!("{} {}", output.stdout.trim(), output.stderr.trim());
        ensure!(said.contains("credentials not found"), "{program} failed: {:.300}", said.trim());
        return Ok(None);
    }
    let answer: Value = serde_json::from_str(&output.stdout)
        .with_context(|| format!("{program} printed no JSON"))?;
    Ok(text(&answer["Secret"]).map(|secret| {
        match answer["Username"].as_str().unwrap_or_default() {
            "<token>" => Secret::Identity(secret.to_owned()),
            user => password(user, secret),
        }
    }))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_most_exact_key_wins_and_no_other_registry_gets_a_password() {
        let table = json!({
            "https://index.docker.io/v1/": "hub",
            "reg.example/team": "team",
            "Reg.Example": "host",
            "http://reg.example:5000": "port",
        });
        for (reference, key) in [
            ("docker.io/acme/vadd", Some("hub")),
            ("reg.example/team/vadd", Some("team")),
            ("reg.example/teammate/vadd", Some("host")),
            ("reg.example:5000/team/vadd", Some("port")),
            ("reg.example.org/team/vadd", None),
        ] {
            assert_eq!(
                entry(&table, &reference.parse().unwrap()).and_then(text),
                key,
                "{reference}"
            );
        }
    }

    #[test]
    fn fuzz_credentials_key() {
        let reference = "reg.example/team/vadd".parse().unwrap();
        devlease_fuzz::seeds(["https://Reg.Example/v1/", "reg.example/team/"]).text(|key| {
            let is_used = entry(&json!({ key: "secret" }), &reference).is_some();
            assert!(!is_used || key.to_lowercase().contains("reg.example"));
            is_used
        });
    }
}
