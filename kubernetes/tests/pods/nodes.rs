//! Two nodes: pods spread over them, and the second dies and comes back.

use std::collections::BTreeSet;
use std::fs;
use std::sync::{Mutex, PoisonError};

use rustix::process::Signal;
use serde_json::{Value, json};
use test_bundles::{Run, assert_mentions};

use crate::cluster::Component;
use crate::workload::{READ_BACK, card, class, pod_with};
use crate::{Cluster, Node, shared};

/// Gives `test` the second node to itself. Meanwhile the other tests go on, on the first.
fn with_second_node(test: impl FnOnce(&Cluster, &Node)) {
    static TURN: Mutex<()> = Mutex::new(());
    let cluster = shared();
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    test(&cluster, &cluster.nodes[1]);
}

/// Starts a pod on this card of `node`.
fn launch_on(cluster: &Cluster, node: &Node, pod: &str, (pool, id): (&str, &str), ip: &str) {
    let mut claim = card(pool, ip);
    let expression = format!(r#"device.attributes["devlease.io"].id == "{id}""#);
    claim["requests"][0]["exactly"]["selectors"] = json!([{"cel": {"expression": expression}}]);
    let mut objects = pod_with(pod, &[claim], READ_BACK);
    objects[1]["spec"]["nodeSelector"] = json!({"kubernetes.io/hostname": node.name});
    cluster.apply(&objects);
}

fn status_of(cluster: &Cluster, pod: &str) -> Value {
    cluster.pod(pod)["status"]["containerStatuses"][0].clone()
}

#[test]
fn pods_spread_over_both_nodes_and_no_card_has_two_holders() {
    with_second_node(|cluster, second| {
        // The chart has made this class.
        for node in &cluster.nodes {
            node.configure_cards("spread", 2, "0s");
        }
        let pods = [("s0", "vadd"), ("s1", "gzip"), ("s2", "gzip"), ("s3", "vadd")];
        for (pod, ip) in pods {
            cluster.launch(pod, "spread", ip);
            cluster.await_node(pod);
        }
        for (pod, ip) in pods {
            assert_eq!(cluster.output(pod), format!("{ip}-bits"));
        }
        let mut on_second = Vec::new();
        for node in &cluster.nodes {
            let is_here = |pod: &&str| cluster.pod(pod)["spec"]["nodeName"] == node.name;
            let here = Vec::from_iter(pods.map(|(pod, _)| pod).into_iter().filter(is_here));
            let leases = node.leases("spread");
            let holders = leases.iter().map(|it| it["name"].as_str().unwrap()[8..10].to_owned());
            assert_eq!(Vec::from_iter(BTreeSet::from_iter(holders)), here);
            let cards = BTreeSet::from_iter(leases.iter().map(|it| it["devices"].to_string()));
            assert_eq!((leases.len(), cards.len()), (2, 2));
            on_second = here;
        }

        cluster.launch("fifth", "spread", "gzip");
        cluster.await_event("fifth", "cannot allocate all claims");
        cluster.delete(&on_second[..1]);
        assert_eq!(cluster.output("fifth"), "gzip-bits");
        assert_eq!(cluster.pod("fifth")["spec"]["nodeName"], second.name);
        cluster.delete(&["s0", "s1", "s2", "s3", "fifth"]);
        cluster.until("all are released", || {
            cluster.nodes.iter().all(|node| node.leases("spread").is_empty())
        });
    });
}

#[test]
fn a_node_that_dies_gets_no_pods_and_comes_back_with_its_leases_cordons_and_designs() {
    with_second_node(|cluster, second| {
        second.configure_cards("death", 4, "0s");
        cluster.add_cards("death", 2, "0s");
        second.host.devlease(&["cordon", "death:sim3"]).ok();
        launch_on(cluster, second, "stays", ("death", "sim0"), "vadd");
        launch_on(cluster, second, "goes", ("death", "sim1"), "gzip");
        assert_eq!([cluster.output("stays"), cluster.output("goes")], ["vadd-bits", "gzip-bits"]);
        let kept = second.host.device("death", "sim0")["leases"].clone();

        second.kill(Component::Kubelet);
        second.signal_driver(Signal::KILL);
        second.kill_containerd();
        cluster.kubectl(&["delete", "pod", "--force", "goes"]).ok();
        let path = format!("/api/v1/nodes/{}", second.name);
        cluster.until("the node is missed", || {
            cluster.get(&path)["spec"]["taints"].to_string().contains("unreachable")
        });
        // The dead node has the fewer pods, and its slice still offers cards.
        cluster.launch("meanwhile", "death", "vadd");
        assert_eq!(cluster.output("meanwhile"), "vadd-bits");
        assert_eq!(cluster.pod("meanwhile")["spec"]["nodeName"], cluster.name);
        // Both containers still run there, whatever the API server says.
        let bundle = second.host.bundle("true").request("death,id=sim1");
        assert_mentions(&second.host.wrapper().refusal(&bundle), &["held by default/goes-c0-"]);
        launch_on(cluster, second, "heir", ("death", "sim1"), "gzip");

        second.start_containerd();
        second.run(Component::Kubelet);
        assert_eq!(cluster.output("heir"), "gzip-bits");
        assert_eq!(second.loads("death"), 2, "the card still had its design");
        assert_eq!(second.host.device("death", "sim0")["leases"], kept);
        let read = cluster.kubectl(&["exec", "stays", "--", "sh", "-c", READ_BACK]).ok();
        assert_eq!(read, "vadd-bits");
        assert_eq!(status_of(cluster, "stays")["restartCount"], 0);
        assert_eq!(second.host.device("death", "sim3")["state"], "cordoned");
        cluster.await_offer_on(second, "death", &["sim0", "sim1", "sim2"]);

        cluster.delete(&["stays", "heir", "meanwhile"]);
        cluster.until("no lease is left", || second.leases("death").is_empty());
        assert!(!second.host.shell("cat /run/cdi/*").outcome().stdout.contains("death:"));
    });
}

#[test]
fn cards_that_are_blank_after_a_reboot_are_programmed_before_their_pods_start() {
    with_second_node(|cluster, second| {
        let host = second.host;
        second.configure_cards("reboot", 3, "0s");
        cluster.apply(&[class("reboot", "reboot")]);
        launch_on(cluster, second, "old", ("reboot", "sim0"), "vadd");
        host.wrapper()
            .run(&host.bundle("true").request("reboot,id=sim1,ip=gzip,user=default"))
            .ok();
        host.devlease(&["cordon", "reboot:sim2"]).ok();
        assert_eq!(cluster.output("old"), "vadd-bits");
        let before = second.leases("reboot").remove(0);
        let cards = ["sim0", "sim1"].map(|id| host.device("reboot", id)["nodes"][0].clone());

        // What a reboot does: processes end, /run and the cards are blank, and the boot has a new id.
        second.kill(Component::Kubelet);
        second.kill_containers(r#"labels."io.kubernetes.pod.name""#);
        cluster.until("no task is left", || second.ctr(&["tasks", "list", "-q"]).ok().is_empty());
        for card in cards {
            fs::write(card.as_str().unwrap(), [0; 512]).unwrap();
        }
        let script = "set -e; rm -r /run/cdi /run/devlease.copies; cd /proc/sys/kernel/random
            cat uuid >/run/boot_id; mount --bind /run/boot_id boot_id";
        host.shell(script).ok();
        // The slice still says that its card has the design.
        launch_on(cluster, second, "new", ("reboot", "sim1"), "gzip");
        second.run(Component::Kubelet);

        cluster.until("the pod runs again", || {
            let status = status_of(cluster, "old");
            status["restartCount"] == 1 && status["ready"] == true
        });
        // Reading its card is the first that each does.
        assert_eq!([cluster.output("old"), cluster.output("new")], ["vadd-bits", "gzip-bits"]);
        let after = host.device("reboot", "sim0");
        assert_eq!(after["holders"], json!([before["owner"]]));
        assert_ne!(after["leases"][0], before["lease"]);
        cluster.await_offer_on(second, "reboot", &["sim0", "sim1"]);
        cluster.delete(&["old", "new"]);
        cluster.until("no lease is left", || second.leases("reboot").is_empty());
    });
}
