//! Pools, claims and pods, as the tests make and watch them.

use std::fs;

use serde_json::{Value, json};
use test_bundles::{IDLE, IMAGE, PROBE};

use crate::cluster::RESOURCES;
use crate::{Cluster, Node};

const PODS: &str = "/api/v1/namespaces/default/pods";

/// Prints what each of the container's simulated cards holds.
pub(crate) const READ_BACK: &str =
    r#"for node in $(echo "$DEVLEASE_NODES" | tr , ' '); do head -c 9 "$node"; done; echo"#;

pub(crate) fn class(name: &str, pool: &str) -> Value {
    let expression = format!(r#"device.attributes["devlease.io"].pool == "{pool}""#);
    json!({
        "apiVersion": "resource.k8s.io/v1",
        "kind": "DeviceClass",
        "metadata": {"name": name},
        "spec": {"selectors": [{"cel": {"expression": expression}}]},
    })
}

pub(crate) fn request(name: &str, class: &str) -> Value {
    json!({"name": name, "exactly": {"deviceClassName": class}})
}

pub(crate) fn config(parameters: Value) -> Value {
    json!({"opaque": {"driver": "devlease.io", "parameters": parameters}})
}

/// A claim's `devices`, for one card of `class` that holds `ip`.
pub(crate) fn card(class: &str, ip: &str) -> Value {
    json!({"requests": [request("card", class)], "config": [config(json!({"ip": ip}))]})
}

/// A container that runs `script`, and then idles.
pub(crate) fn container(name: &str, script: &str, claims: Value) -> Value {
    let command = ["sh", "-c", &format!("{PROBE}{script}\n{IDLE}")];
    json!({"name": name, "image": IMAGE, "command": command, "resources": {"claims": claims}})
}

/// Templates for the claims `c0`, `c1` and so on, and last a pod that has them all.
pub(crate) fn pod_with(name: &str, claims: &[Value], script: &str) -> Vec<Value> {
    let (mut objects, mut sources, mut uses) = (Vec::new(), Vec::new(), Vec::new());
    for (index, devices) in claims.iter().enumerate() {
        let (claim, template) = (format!("c{index}"), format!("{name}-{index}"));
        objects.push(json!({
            "apiVersion": "resource.k8s.io/v1",
            "kind": "ResourceClaimTemplate",
            "metadata": {"name": template},
            "spec": {"spec": {"devices": devices}},
        }));
        sources.push(json!({"name": claim, "resourceClaimTemplateName": template}));
        uses.push(json!({"name": claim}));
    }
    objects.push(json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name},
        "spec": {
            "hostNetwork": true,
            "automountServiceAccountToken": false,
            "resourceClaims": sources,
            "containers": [container("main", script, json!(uses))],
        },
    }));
    objects
}

impl Node {
    /// Defines or changes pools, as an operator would while the driver runs.
    pub(crate) fn configure(&self, name: &str, toml: &str) {
        let draft = self.host.write(format!("etc/conf.d/{name}.draft"), toml);
        fs::rename(&draft, draft.with_extension("toml")).unwrap();
    }

    pub(crate) fn configure_cards(&self, pool: &str, count: usize, program_time: &str) {
        let keys =
            format!("vendor = 'simulated'\ncount = {count}\nprogram_time = '{program_time}'");
        self.configure(pool, &format!("[pools.{pool}]\n{keys}\n"));
    }

    /// The live leases on the pool, as `devlease status` shows them.
    pub(crate) fn leases(&self, pool: &str) -> Vec<Value> {
        let mut leases = self.host.status()["leases"].as_array().unwrap().clone();
        leases.retain(|lease| lease["devices"][0]["pool"] == pool);
        leases
    }

    /// How many loads have ended on the pool's cards.
    pub(crate) fn loads(&self, pool: &str) -> usize {
        let (log, cards) = (self.driver_log(), format!("{pool}:sim"));
        log.lines().filter(|line| line.contains(" programmed ") && line.contains(&cards)).count()
    }
}

impl Cluster {
    /// Adds a pool of simulated FPGAs and a class of the same name, and waits for its slice.
    pub(crate) fn add_cards(&self, pool: &str, count: usize, program_time: &str) {
        self.configure_cards(pool, count, program_time);
        self.apply(&[class(pool, pool)]);
        self.until("the pool is published", || self.devices(pool).len() == count);
    }

    /// The pool's first slice on `node`. Reading it by name costs less than listing all.
    pub(crate) fn slice(&self, node: &Node, pool: &str) -> Value {
        self.get(&format!("{RESOURCES}/resourceslices/{}.{pool}.0.devlease.io", node.name))
    }

    pub(crate) fn devices(&self, pool: &str) -> Vec<Value> {
        self.devices_on(self, pool)
    }

    fn devices_on(&self, node: &Node, pool: &str) -> Vec<Value> {
        self.slice(node, pool)["spec"]["devices"].as_array().cloned().unwrap_or_default()
    }

    /// Waits until the pool's slice has exactly the devices with these ids.
    #[track_caller]
    pub(crate) fn await_offer(&self, pool: &str, ids: &[&str]) {
        self.await_offer_on(self, pool, ids);
    }

    #[track_caller]
    pub(crate) fn await_offer_on(&self, node: &Node, pool: &str, ids: &[&str]) {
        self.until(&format!("{pool} offers {ids:?}"), || {
            let devices = self.devices_on(node, pool);
            devices.iter().map(|device| &device["attributes"]["id"]["string"]).eq(ids)
        });
    }

    /// Starts a pod that asks for one card with `ip`, and prints what the card holds.
    pub(crate) fn launch(&self, pod: &str, class: &str, ip: &str) {
        self.apply(&pod_with(pod, &[card(class, ip)], READ_BACK));
    }

    /// Waits until the pod has a node. Pods that are to get different devices of a pool go one by one,
    /// or the scheduler may give two the same: github.com/kubernetes/kubernetes/pull/136269.
    #[track_caller]
    pub(crate) fn await_node(&self, pod: &str) {
        self.until(&format!("{pod} has a node"), || self.pod(pod)["spec"]["nodeName"].is_string());
    }

    /// Returns when the pods have gone, and so have been unprepared.
    #[track_caller]
    pub(crate) fn delete(&self, pods: &[&str]) {
        for pod in pods {
            self.call("DELETE", &format!("{PODS}/{pod}"), "", "");
        }
        self.until(&format!("{pods:?} go"), || pods.iter().all(|pod| self.pod(pod)["code"] == 404));
    }

    pub(crate) fn pod(&self, name: &str) -> Value {
        self.get(&format!("{PODS}/{name}"))
    }

    /// Waits for the first line that a container prints.
    #[track_caller]
    pub(crate) fn output_of(&self, pod: &str, container: &str) -> String {
        let path = format!("{PODS}/{pod}/log?container={container}");
        let mut log = String::new();
        self.until(&format!("{pod} prints"), || {
            log = self.fetch(&path);
            log.ends_with('\n') && !log.starts_with('{')
        });
        log.trim_end().to_owned()
    }

    #[track_caller]
    pub(crate) fn output(&self, pod: &str) -> String {
        self.output_of(pod, "main")
    }

    /// Waits for an event of the pod that mentions `text`, and returns its message.
    #[track_caller]
    pub(crate) fn await_event(&self, pod: &str, text: &str) -> String {
        let path = format!("/api/v1/events?fieldSelector=involvedObject.name={pod}");
        let mut found = None;
        self.until(&format!("{pod} has an event with {text:?}"), || {
            let events = self.list(&path);
            let mut messages = events.iter().filter_map(|event| event["message"].as_str());
            found = messages.find(|message| message.contains(text)).map(str::to_owned);
            found.is_some()
        });
        found.unwrap()
    }
}
