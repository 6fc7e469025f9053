//! What Helm makes of the chart. The cluster of the other tests is installed from it.

use std::collections::BTreeMap;
use std::process::Command;

use serde_json::{Value, json};
use test_bundles::{Run, assert_mentions};

use crate::cluster::{SHIPPED, tool};

fn helm(args: &[&str]) -> Command {
    let mut command = Command::new(tool("helm"));
    command.args(["template", "devlease", SHIPPED, "--kube-version=1.34.2"]).args(args);
    command
}

/// The objects that `command` prints, by `KIND/NAME`.
fn objects(command: &mut Command) -> BTreeMap<String, Value> {
    let text = command.ok();
    let all = text.split("\n---\n").map(|it| serde_yaml_ng::from_str::<Value>(it).unwrap());
    let key =
        |it: &Value| Some(format!("{}/{}", it["kind"].as_str()?, it["metadata"]["name"].as_str()?));
    all.filter_map(|object| Some((key(&object)?, object))).collect()
}

#[test]
fn with_no_values_it_is_the_kustomize_base_less_the_namespace() {
    let mut base = objects(Command::new(tool("kubectl")).args(["kustomize", SHIPPED]));
    base.remove("Namespace/devlease").unwrap();
    assert_eq!(objects(&mut helm(&["--namespace=devlease"])), base);

    let version = env!("CARGO_PKG_VERSION");
    assert_mentions(&base["DaemonSet/devlease-dra"].to_string(), &[&format!("dra:{version}\"")]);
    let chart = std::fs::read_to_string(format!("{SHIPPED}/Chart.yaml")).unwrap();
    assert_mentions(&chart, &[&format!("version: {version}\nappVersion: {version}\n")]);
}

#[test]
fn each_value_reaches_its_object() {
    let values = [
        "image=example.com/dra:1,imagePullPolicy=Always,imagePullSecrets[0].name=key",
        "nodeSelector.cards=true,resources.limits.memory=1Gi,terminationGracePeriodSeconds=900",
        "config=/etc/a b.toml,kubeletDir=/k,cdiDir=/c",
        r"classes.npu=Acme.com/npu,classes.fpga\.devlease\.io=",
    ];
    let all = objects(&mut helm(&["--namespace=cards", "--set", &values.join(",")]));
    let pod = &all["DaemonSet/devlease-dra"]["spec"]["template"]["spec"];
    assert_eq!(pod["imagePullSecrets"], json!([{"name": "key"}]));
    assert_eq!(pod["nodeSelector"], json!({"cards": "true", "kubernetes.io/os": "linux"}));
    assert_eq!(pod["terminationGracePeriodSeconds"], 900);
    let driver = &pod["containers"][0];
    assert_eq!([&driver["image"], &driver["imagePullPolicy"]], ["example.com/dra:1", "Always"]);
    let args = ["--host-root=/host", "--cdi-dir=/c", "--config=/etc/a b.toml", "--kubelet-dir=/k"];
    assert_eq!(driver["args"], json!(args));
    assert_eq!(driver["resources"]["limits"]["memory"], "1Gi");
    assert_eq!(driver["resources"]["requests"]["memory"], "32Mi");

    let classes = Vec::from_iter(all.keys().filter_map(|it| it.strip_prefix("DeviceClass/")));
    assert_eq!(classes, ["gpu.devlease.io", "npu"]);
    let selector = &all["DeviceClass/npu"]["spec"]["selectors"][0]["cel"]["expression"];
    assert_mentions(selector.as_str().unwrap(), &[r#".pool == "acme.com/npu""#]);
    let text = json!(all).to_string();
    assert_eq!(text.matches(r#""namespace":"#).count(), 3);
    assert_eq!(text.matches(r#""namespace":"cards""#).count(), 3);
}

#[test]
fn a_wrong_value_or_an_old_cluster_is_refused_by_name() {
    for (argument, cause) in [
        ("--set=kubeletdir=/k", "kubeletdir"),
        ("--set=image.tag=1", "image"),
        ("--set=cdiDir=run/cdi", "cdiDir"),
        ("--kube-version=1.34.1", "1.34.2"),
    ] {
        assert_mentions(&helm(&[argument]).fails(), &[cause]);
    }
}
