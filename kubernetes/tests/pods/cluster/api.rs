//! Talks to the API server. The tests poll it all the time, so that starts no program.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::time::Duration;

use serde_json::Value;

use super::Cluster;
use super::components::{ADMIN, PROXY, tool};

impl Cluster<'_> {
    /// The body of the answer, whatever its status, or nothing. Each of `headers` ends its line.
    pub(crate) fn call(&self, method: &str, path: &str, headers: &str, body: &str) -> String {
        let exchange = || -> io::Result<String> {
            let mut stream = UnixStream::connect(self.host.path(PROXY))?;
            stream.set_read_timeout(Some(Duration::from_secs(60)))?;
            // In this version the answer has no chunks, and ends with the connection.
            let request = format!(
                "{method} {path} HTTP/1.0\r\nHost: localhost\r\nContent-Type: application/json\r\n\
                 Content-Length: {}\r\n{headers}\r\n{body}",
                body.len()
            );
            stream.write_all(request.as_bytes())?;
            let mut answer = String::new();
            stream.read_to_string(&mut answer)?;
            Ok(answer.split_once("\r\n\r\n").unwrap_or_default().1.to_owned())
        };
        exchange().unwrap_or_default()
    }

    pub(crate) fn fetch(&self, path: &str) -> String {
        self.call("GET", path, "", "")
    }

    pub(crate) fn get(&self, path: &str) -> Value {
        serde_json::from_str(&self.fetch(path)).unwrap_or_default()
    }

    pub(crate) fn list(&self, path: &str) -> Vec<Value> {
        self.get(path)["items"].as_array().cloned().unwrap_or_default()
    }

    /// Creates the objects, in the namespace `default` unless they are classes.
    #[track_caller]
    pub(crate) fn apply(&self, objects: &[Value]) {
        for object in objects {
            let [version, kind] = ["apiVersion", "kind"].map(|key| object[key].as_str().unwrap());
            let root = if version == "v1" { "api" } else { "apis" };
            let collection = match kind.to_lowercase() {
                class if class.ends_with("class") => format!("{class}es"),
                other => format!("namespaces/default/{other}s"),
            };
            let path = format!("/{root}/{version}/{collection}?fieldValidation=Strict");
            let answer = self.call("POST", &path, "", &object.to_string());
            assert!(answer.contains("creationTimestamp"), "cannot create {object}: {answer}");
        }
    }

    pub(crate) fn kubectl(&self, args: &[&str]) -> Command {
        let mut command = self.host.command(tool("kubectl"));
        command.env("KUBECONFIG", ADMIN).arg("--cache-dir=/run/kubectl").args(args);
        command
    }
}
