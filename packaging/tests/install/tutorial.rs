//! docs/tutorial.md, typed into a host that has only the package and Docker, both with their defaults.

use std::fs;

use serde_json::{Value, json};
use test_bundles::{Generation, Run, SOCKET, assert_mentions, wait_until};

use crate::machine::in_checkout;
use crate::setup::machine_with;

/// The words of `text`, but for process ids and lengths of time. Cards report in any order.
fn lasting(text: &str) -> Vec<&str> {
    let is_time = |word: &str| {
        word.trim_end_matches([',', '.'])
            .strip_suffix(['s', 'm', 'h'])
            .is_some_and(|number| number.parse::<f64>().is_ok())
    };
    let mut lines = Vec::from_iter(text.lines());
    lines.sort_unstable();
    let words = lines.into_iter().flat_map(str::split_whitespace);
    words.filter(|word| !word.starts_with("(pid-") && !is_time(word)).collect()
}

/// Each command of the console blocks, with its user and what the page says that it prints.
fn commands(page: &str) -> Vec<(&str, &str, String)> {
    let mut commands: Vec<(_, _, String)> = Vec::new();
    let blocks = page.split("```").filter_map(|block| block.strip_prefix("console\n"));
    for line in blocks.flat_map(str::lines) {
        match line.split_once("$ ").filter(|(user, _)| !user.contains(' ')) {
            Some(("", command)) => commands.push(("root", command, String::new())),
            Some((user, command)) => commands.push((user, command, String::new())),
            None => commands.last_mut().unwrap().2.extend([line, "\n"]),
        }
    }
    commands
}

#[test]
#[ignore = "it starts one more engine: run make test-package DIST=dist"]
fn the_tutorial_prints_what_it_shows() {
    let page = fs::read_to_string(in_checkout("docs/tutorial.md")).unwrap();
    let machine = machine_with(Generation::Old, &["docker", "dockerd"]);
    let _users = ["ann", "bob"].map(|name| machine.person(name));
    // With the store in the host's folder, its loop devices can be told from other tests'.
    let fresh = "rm /etc/devlease && mv /var/lib/devlease . && ln -s \"$PWD/devlease\" /var/lib";
    machine.sh(fresh).ok();
    let settings = json!({"bridge": "none", "iptables": false, "data-root": "/run/data"});
    machine.write(machine.inside("/etc/docker/daemon.json"), settings.to_string());
    let _daemon = machine.shell("unset DEVLEASE_CONFIG; exec dockerd").job();
    wait_until("dockerd answers", || machine.sh("docker version").outcome().status.success());
    let import =
        "mkdir -p image/bin && cp /bin/busybox image && image/busybox --install image/bin &&
                  tar -C image -c bin | docker import - busybox";
    machine.sh(import).ok();

    let report = machine.sh("devlease setup --yes").ok();
    assert_mentions(&report, &["docker      a container leased", "Ready"]);
    assert!(!machine.inside("/etc/devlease").exists());
    let mut jobs = vec![machine.sh("exec devlease serve").job()];
    wait_until("the broker listens", || machine.inside(SOCKET).exists());
    let pool = page.split("```").find_map(|block| block.strip_prefix("toml\n")).unwrap();
    machine.write(machine.inside("/etc/devlease/conf.d/tutorial.toml"), pool);

    let mut differing = Vec::new();
    for (user, command, shown) in commands(&page) {
        let script = "exec setpriv --reuid=\"$0\" --regid=\"$0\" --clear-groups sh -c \"$1\" 2>&1";
        let mut typed = machine.sh(script);
        typed.args([user, command.trim_end_matches('&')]);
        let printed = if command.ends_with('&') {
            let name = command.split(' ').skip_while(|word| *word != "--name").nth(1).unwrap();
            let job = typed.job();
            wait_until("it holds or waits", || {
                machine.sh("devlease status").ok().contains(name)
                    && job.stdout().lines().count() >= shown.lines().count()
            });
            wait_until("its cards are ready", || {
                shown.contains("queue") || machine.sh("devlease history").ok().contains(name)
            });
            let printed = job.stdout();
            jobs.push(job);
            printed
        } else {
            typed.outcome().stdout
        };
        if lasting(&printed) != lasting(&shown) {
            differing.push(format!("{user}$ {command}\n{printed}"));
        }
        if command.starts_with("devlease evict") {
            // Its heir's card is cleared first, which no reader is quick enough to see.
            wait_until("nobody waits for a card", || {
                let status = machine.sh("devlease status --json").ok();
                let status: Value = serde_json::from_str(&status).unwrap();
                let has_ip = |it: &Value| it["state"] == "leased" && !it["ip"].is_null();
                status["waiting"] == json!([])
                    && !status["devices"].as_array().unwrap().iter().any(has_ip)
            });
        }
    }
    assert!(differing.is_empty(), "the page should show:\n{}", differing.concat());
    assert_eq!(machine.sh("losetup --list | grep -c \"$PWD/\"; true").ok(), "0");
}
