//! Just enough of a CRI client to run pods as the kubelet does, with curl for the transport.
//!
//! The field numbers are those of
//! <https://github.com/kubernetes/cri-api/blob/master/pkg/apis/runtime/v1/api.proto>.

use std::cell::Cell;
use std::path::PathBuf;

use test_bundles::{Host, IMAGE, PROBE, Run, wait_until};

use crate::story::{self, Containers};

/// A protobuf message.
type Message = Vec<u8>;

/// The namespace options for the host's network and a process namespace per container.
const NAMESPACES: [u8; 4] = [1 << 3, 2, 2 << 3, 1];

/// How the NRI plugin asks for another try.
pub(crate) const NOT_READY: &str = "not ready yet";

#[derive(Clone)]
pub(crate) struct Cri<'h> {
    pub(crate) host: &'h Host,
    pub(crate) socket: PathBuf,
}

pub(crate) struct Pod {
    id: String,
    name: String,
    config: Message,
    attempts: Cell<u8>,
}

/// What a pod says about one of its containers.
#[derive(Default)]
pub(crate) struct Options<'a> {
    pub(crate) env: &'a [(&'a str, &'a str)],
    pub(crate) cdi_names: &'a [&'a str],
    /// Nodes, as a device plugin names them.
    pub(crate) nodes: &'a [&'a str],
    /// Its user's id.
    pub(crate) user: u8,
    pub(crate) is_privileged: bool,
}

impl Cri<'_> {
    /// Runs a pod's sandbox on the runtime `handler`, or on the default one if that is empty.
    pub(crate) fn run_pod(&self, handler: &str, annotations: &[(&str, &str)]) -> Pod {
        self.run_sandbox(handler, annotations, false)
    }

    /// The same for a pod that asks for `request`, on the default runtime.
    pub(crate) fn run_pod_for(&self, request: &str) -> Pod {
        self.run_pod("", &[("devlease.io/request", request)])
    }

    pub(crate) fn run_privileged_pod(&self) -> Pod {
        self.run_sandbox("", &[], true)
    }

    fn run_sandbox(&self, handler: &str, annotations: &[(&str, &str)], privileged: bool) -> Pod {
        wait_until("CRI has the image", || {
            let status = self.call("ImageService/ImageStatus", &field(1, field(1, IMAGE)));
            status.is_ok_and(|image| !image.is_empty())
        });
        let name = self.host.id("pod");
        let metadata = [field(1, &name), field(2, &name), field(3, "default")].concat();
        let security = [field(1, NAMESPACES), small(6, privileged.into())].concat();
        let linux = [field(1, format!("/{name}")), field(2, security)].concat();
        let config = [field(1, metadata), pairs(7, annotations), field(8, linux)].concat();
        let request = [field(1, &config), field(2, handler)].concat();
        let id = self.text("RunPodSandbox", &request).unwrap();
        Pod { id, name, config, attempts: Cell::new(0) }
    }

    /// Starts an idle container in `pod`. Returns its id, or the engine's message.
    pub(crate) fn start(&self, pod: &Pod, name: &str, options: &Options) -> Result<String, String> {
        let id = self.create(pod, name, options)?;
        self.start_created(&id).map(|()| id)
    }

    /// Creates one, and tries again for as long as the plugin asks for that.
    pub(crate) fn create(
        &self,
        pod: &Pod,
        name: &str,
        options: &Options,
    ) -> Result<String, String> {
        let mut outcome = Err(String::new());
        wait_until("the container's devices are ready", || {
            outcome = self.create_once(pod, name, options);
            !outcome.as_ref().is_err_and(|message| message.contains(NOT_READY))
        });
        outcome
    }

    pub(crate) fn create_once(
        &self,
        pod: &Pod,
        name: &str,
        it: &Options,
    ) -> Result<String, String> {
        let labels = [
            ("io.kubernetes.pod.namespace", "default"),
            ("io.kubernetes.pod.name", &pod.name),
            ("io.kubernetes.container.name", name),
        ];
        let security =
            [small(2, it.is_privileged.into()), field(3, NAMESPACES), field(5, small(1, it.user))];
        let node = |path| field(8, [field(1, path), field(2, path), field(3, "rw")].concat());
        let config = [
            field(1, [field(1, name), small(2, pod.attempts.get())].concat()),
            field(2, [field(1, IMAGE), field(18, IMAGE)].concat()),
            pairs(6, it.env),
            it.nodes.iter().flat_map(node).collect(),
            pairs(9, &labels),
            field(15, field(2, security.concat())),
            it.cdi_names.iter().flat_map(|name| field(17, field(1, name))).collect(),
        ];
        let request = [field(1, &pod.id), field(2, config.concat()), field(3, &pod.config)];
        let id = self.text("CreateContainer", &request.concat())?;
        pod.attempts.set(pod.attempts.get() + 1);
        Ok(id)
    }

    pub(crate) fn start_created(&self, id: &str) -> Result<(), String> {
        self.call("RuntimeService/StartContainer", &field(1, id)).map(drop)
    }

    /// Runs `script`, which can call [`PROBE`]'s function, and returns what it has printed.
    pub(crate) fn exec(&self, id: &str, script: &str) -> String {
        let script = format!("exec 2>&1\n{PROBE}{script}");
        let request = [field(1, id), field(2, "sh"), field(2, "-c"), field(2, script)];
        self.text("ExecSync", &request.concat()).unwrap().trim_end().into()
    }

    /// Ends a container's processes, and leaves it in its pod.
    pub(crate) fn stop(&self, id: &str) {
        self.call("RuntimeService/StopContainer", &field(1, id)).unwrap();
    }

    pub(crate) fn remove(&self, id: &str) {
        self.call("RuntimeService/RemoveContainer", &field(1, id)).unwrap();
    }

    pub(crate) fn stop_pod(&self, pod: &Pod) {
        self.call("RuntimeService/StopPodSandbox", &field(1, &pod.id)).unwrap();
    }

    /// Makes a call, and returns the text in the first field of its answer.
    fn text(&self, method: &str, request: &[u8]) -> Result<String, String> {
        let answer = self.call(&format!("RuntimeService/{method}"), request)?;
        let Some(rest) = answer.strip_prefix(&[1 << 3 | 2]) else { return Ok(String::new()) };
        let (length, rest) = rest.split_at(rest.iter().position(|it| *it < 0x80).unwrap() + 1);
        let length = length.iter().rfold(0, |sum, byte| sum << 7 | usize::from(byte & 0x7f));
        Ok(String::from_utf8_lossy(&rest[..length]).into_owned())
    }

    fn call(&self, method: &str, request: &[u8]) -> Result<Message, String> {
        let length = u32::try_from(request.len()).unwrap().to_be_bytes();
        let body = self.host.write(self.host.id("answer"), "");
        let mut curl = self.host.command("curl");
        curl.args(["--silent", "--show-error", "--http2-prior-knowledge", "--noproxy", "*"])
            .args(["--header", "content-type: application/grpc", "--header", "te: trailers"])
            .args(["--data-binary", "@-", "--dump-header", "-", "--unix-socket"])
            .arg(&self.socket)
            .arg("--output")
            .arg(&body)
            .arg(format!("http://localhost/runtime.v1.{method}"));
        let headers = curl.input([&[0][..], &length, request].concat()).ok();
        if !headers.contains("grpc-status: 0") {
            return Err(headers);
        }
        Ok(std::fs::read(body).unwrap().split_off(5))
    }
}

/// Gives each container a pod on `handler`, whose annotation holds the request.
pub(crate) struct Pods<'c>(pub(crate) &'c Cri<'c>, pub(crate) &'c str);

impl Containers for Pods<'_> {
    fn start(&self, ip: Option<&str>) -> Result<String, String> {
        let (Self(cri, handler), request) = (self, ip.map(story::request));
        let annotation = request.as_deref().map(|request| ("devlease.io/request", request));
        cri.start(&cri.run_pod(handler, annotation.as_slice()), "main", &Options::default())
    }

    fn exec(&self, id: &str, script: &str) -> String {
        self.0.exec(id, script)
    }

    fn remove(&self, id: &str) {
        self.0.remove(id);
    }
}

/// A field that holds a string or a message.
fn field(number: u8, contents: impl AsRef<[u8]>) -> Message {
    let contents = contents.as_ref();
    [varint(usize::from(number) << 3 | 2), varint(contents.len()), contents.into()].concat()
}

/// A field that holds a number or a switch.
fn small(number: u8, value: u8) -> Message {
    [varint(usize::from(number) << 3), varint(value.into())].concat()
}

fn varint(mut value: usize) -> Message {
    let mut bytes = Vec::new();
    while value >= 0x80 {
        bytes.push(value.to_le_bytes()[0] | 0x80);
        value >>= 7;
    }
    bytes.push(value.to_le_bytes()[0]);
    bytes
}

/// A map, or a list of keys and values, which look the same on the wire.
fn pairs(number: u8, pairs: &[(&str, &str)]) -> Message {
    let pair =
        |(key, value): &(&str, &str)| field(number, [field(1, key), field(2, value)].concat());
    pairs.iter().flat_map(pair).collect()
}
