//! A real OCI registry on a test host's own loopback, and ORAS.

use std::path::PathBuf;
use std::process::Command;

use test_bundles::{Host, Job, Run, tool, wait_until};

pub(crate) const REGISTRY: &str = "127.0.0.1:5000";

/// The user `ci`, whose password is `secret`.
const HTPASSWD: &str = "ci:$2b$04$FKVaHaRUFAYUe./0izkqAeAF13Dp3fHYHinwIM7P3Ettoqumv5TGa\n";

/// Makes an authority, and signs a certificate for the server and one for a client.
const CERTIFICATES: &str = "set -e
    new() { openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=$1 \
        -keyout $1.key -out $1.pem $2; }
    new ca
    for name in server client; do
        new $name '-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:false
            -addext subjectAltName=IP:127.0.0.1,DNS:registry.test'
    done";

/// It stops when this is dropped, and its contents stay for the next.
pub(crate) struct Registry(Job);

impl Registry {
    pub(crate) fn open(host: &Host) -> Option<Self> {
        Self::start(host, "", "")
    }

    /// With TLS by the authority in `ca.pem`, and a password.
    pub(crate) fn closed(host: &Host, tls: &str) -> Option<Self> {
        host.shell(CERTIFICATES).ok();
        host.write("htpasswd", HTPASSWD);
        let tls = format!("tls: {{certificate: server.pem, key: server.key, {tls}}}");
        Self::start(host, &tls, "auth: {htpasswd: {realm: test, path: htpasswd}}")
    }

    /// `http` and `more` go into its configuration.
    pub(crate) fn start(host: &Host, http: &str, more: &str) -> Option<Self> {
        let storage = host.path("registry");
        let config = format!(
            "version: 0.1\nhttp: {{addr: '{REGISTRY}', {http}}}\n{more}\n\
             storage: {{filesystem: {{rootdirectory: {storage:?}}}}}\n"
        );
        let config = host.write("registry.yml", config);
        let job = host.command(tool("docker-registry")?).arg("serve").arg(config).job();
        wait_until("the registry listens", || job.stderr().contains("listening on"));
        Some(Self(job))
    }

    /// How many requests have had `text` in their first line.
    pub(crate) fn count(&self, text: &str) -> usize {
        self.0.stdout().matches(text).count()
    }
}

/// `command`, whose home is the test's.
pub(crate) fn at_home(host: &Host, mut command: Command) -> Command {
    command.env("HOME", host.path("home"));
    for name in ["DOCKER_CONFIG", "REGISTRY_AUTH_FILE", "XDG_CONFIG_HOME"] {
        command.env_remove(name);
    }
    command
}

pub(crate) struct Oras(PathBuf);

impl Oras {
    pub(crate) fn find() -> Option<Self> {
        tool("oras").map(Self)
    }

    pub(crate) fn run(&self, host: &Host, args: &str) -> String {
        at_home(host, host.command(&self.0)).args(args.split_whitespace()).ok()
    }
}
