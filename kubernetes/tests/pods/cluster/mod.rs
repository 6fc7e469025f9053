//! A real cluster on private hosts, with the driver installed by its chart.

mod api;
mod components;
mod node;

use std::fs;
use std::ops::Deref;

use serde_json::Value;
use test_bundles::{Generation, Host, Podman, Run, program, wait_until};

pub(crate) use components::{ACCOUNT, ADMIN, Component, tool};
pub(crate) use node::Node;

pub(crate) const SHIPPED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../packaging/kubernetes");
pub(crate) const RESOURCES: &str = "/apis/resource.k8s.io/v1";

const DRIVER_IMAGE: &str = "localhost/devlease-dra:test";

pub(crate) struct Cluster<'h> {
    /// The first has the control plane too.
    pub(crate) nodes: Vec<Node<'h>>,
}

/// Most tests have their pools, and so their pods, on the first node.
impl<'h> Deref for Cluster<'h> {
    type Target = Node<'h>;

    fn deref(&self) -> &Node<'h> {
        &self.nodes[0]
    }
}

impl<'h> Cluster<'h> {
    /// Makes a node of each host, and returns once each driver has registered with its kubelet.
    pub(crate) fn start(hosts: &'h [Host]) -> Self {
        let pki = hosts[0].path(components::PKI);
        let nodes = hosts.iter().zip(1..).map(|(host, number)| Node::new(host, number, &pki));
        let cluster = Self { nodes: nodes.collect() };
        for component in [Component::Etcd, Component::ApiServer, Component::Proxy] {
            cluster.run(component);
        }
        let image = cluster.build_image();
        for node in &cluster.nodes {
            node.start_containerd();
            node.ctr(&["images", "import", &image]).ok();
        }
        fs::remove_file(image).expect("remove the image's archive");
        cluster.await_api();
        cluster.nodes[1..].iter().for_each(|node| cluster.connect(node));
        cluster.nodes.iter().for_each(|node| node.run(Component::Kubelet));
        cluster.run(Component::Controllers);
        cluster.run(Component::Scheduler);
        let grant =
            ["--clusterrole=system:kubelet-api-admin", "--user=kube-apiserver-kubelet-client"];
        cluster.kubectl(&["create", "clusterrolebinding", "logs-and-exec"]).args(grant).ok();
        cluster.install();
        cluster.until("the drivers register", || {
            cluster.nodes.iter().all(|node| node.driver_log().contains("registered"))
        });
        cluster
    }

    /// Returns the path of its archive.
    fn build_image(&self) -> String {
        let context = program("devlease-dra").with_file_name("");
        let podman = Podman::new(self.host, Generation::New);
        let file = format!("--file={SHIPPED}/Containerfile");
        podman.command(&["build", &file, "--tag", DRIVER_IMAGE]).arg(context).ok();
        let archive = self.host.path("driver.tar").display().to_string();
        podman.command(&["save", "--output", &archive, DRIVER_IMAGE]).ok();
        archive
    }

    /// Lays a cable from the first node's network namespace to this one's.
    fn connect(&self, node: &Node<'_>) {
        let first = self.running.lock().unwrap()[&Component::Etcd].pid();
        let (near, far) = (&self.address, &node.address);
        let port = format!("to-{far}");
        let script = format!(
            "set -e; busybox ip link add type veth; busybox ip link set veth1 name {port}
            busybox ip link set {port} netns {first}; busybox ip link set veth0 up
            busybox ip route add {near} dev veth0 src {far}"
        );
        node.host.shell(&script).ok();
        let script = format!(
            "busybox ip link set {port} up && busybox ip route add {far} dev {port} src {near}"
        );
        self.host.shell(&script).ok();
    }

    fn install(&self) {
        let mut helm = self.host.command(tool("helm"));
        helm.args(["install", "devlease", SHIPPED, "--namespace=devlease", "--create-namespace"]);
        helm.args(["--set", &format!("image={DRIVER_IMAGE},classes.spread=spread")]);
        helm.env("KUBECONFIG", ADMIN).env("HOME", "/run/helm").ok();
    }

    pub(crate) fn await_api(&self) {
        self.until("the API server is ready", || self.fetch("/readyz") == "ok");
    }

    /// Waits for `condition`. If the wait fails, it shows what the cluster has to say.
    #[track_caller]
    pub(crate) fn until(&self, what: &str, mut condition: impl FnMut() -> bool) {
        let _report = Report(self);
        wait_until(what, || {
            for node in &self.nodes {
                let mut running = node.running.lock().unwrap();
                let ended =
                    running.iter_mut().find_map(|(name, job)| (!job.is_running()).then_some(*name));
                drop(running);
                assert_eq!(ended, None, "a component has ended on {}", node.name);
            }
            condition()
        });
    }

    /// The verb of each API call that the drivers have made.
    pub(crate) fn driver_calls(&self) -> Vec<String> {
        let log = fs::read_to_string(self.host.path("audit.log")).unwrap_or_default();
        let events = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        events.filter_map(|event| Some(event["verb"].as_str()?.to_owned())).collect()
    }

    pub(crate) fn driver_writes(&self) -> usize {
        let calls = self.driver_calls();
        calls.iter().filter(|verb| !["get", "list", "watch"].contains(&verb.as_str())).count()
    }
}

struct Report<'c, 'h>(&'c Cluster<'h>);

impl Drop for Report<'_, '_> {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            return;
        }
        let show = |name: &str, log: String| {
            let lines: Vec<_> = log.lines().collect();
            println!("-- {name}\n{}", lines[lines.len().saturating_sub(15)..].join("\n"));
        };
        for node in &self.0.nodes {
            for (component, job) in node.running.lock().unwrap().iter() {
                show(&format!("{component:?} on {}", node.name), job.stderr());
            }
            show(&format!("the driver on {}", node.name), node.driver_log());
        }
        show("events", self.0.kubectl(&["events", "--all-namespaces"]).outcome().stdout);
        let offers = "jsonpath={range .items[*]}{.spec.pool} {.spec.devices[*].name}{'\\n'}{end}";
        show("offers", self.0.kubectl(&["get", "resourceslices", "-o", offers]).outcome().stdout);
    }
}
