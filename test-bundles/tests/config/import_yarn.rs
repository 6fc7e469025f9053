//! `devlease import-yarn`.

use std::fs;

use test_bundles::{Host, Outcome, Run, assert_mentions};

use crate::{devices, unconfigured};

const GPU: (&str, &str) = ("resource-plugins", "yarn.io/gpu");
const FPGA: (&str, &str) = ("resource-plugins", "yarn.io/fpga");
const NUMA: (&str, &str) = ("numa-awareness.enabled", "true");

fn properties(properties: &[(&str, &str)]) -> String {
    let property = |(name, value): &(&str, &str)| {
        format!(
            "<property>\n<name>yarn.nodemanager.{name}</name>\n<value>{value}</value>\n</property>\n"
        )
    };
    properties.iter().map(property).collect()
}

fn site(body: &str) -> String {
    format!("<?xml version=\"1.0\"?>\n<configuration>\n{body}</configuration>\n")
}

fn import_file(host: &Host, text: &str, flags: &[&str]) -> Outcome {
    host.write("yarn-site.xml", text);
    host.devlease(&["import-yarn", "yarn-site.xml"]).args(flags).outcome()
}

fn import(host: &Host, given: &[(&str, &str)]) -> Outcome {
    import_file(host, &site(&properties(given)), &[])
}

/// The lines of a config that are neither comments nor blank.
fn settings(outcome: &Outcome) -> Vec<String> {
    let text = outcome.ok();
    text.lines()
        .filter(|line| !line.is_empty() && !line.starts_with('#'))
        .map(String::from)
        .collect()
}

#[test]
fn gpu_and_fpga_settings_become_pools() {
    let outcome = import(
        &unconfigured(),
        &[
            ("resource-plugins", "yarn.io/gpu, yarn.io/fpga"),
            ("resource-plugins.gpu.allowed-gpu-devices", "\n  0:0,\n  3:4\n"),
            ("resource-plugins.gpu.path-to-discovery-executables", "/opt/nvidia/bin/"),
            ("resource-plugins.gpu.discovery-timeout", "2500"),
            ("resource-plugins.fpga.allowed-fpga-devices", "AUTO"),
            ("resource-plugins.fpga.device-discovery-script", "/opt/list"),
            ("resource-plugins.fpga.path-to-discovery-executables", "/opt/hld/bin/aocl"),
            ("resource-plugins.fpga.vendor-plugin.class", "org.apache.IntelFpgaOpenclPlugin"),
            ("aux-services", "mapreduce_shuffle"),
        ],
    );
    let expected = r#"detect = false
        [pools.gpu]
        vendor = "nvidia"
        allowed_devices = "0:0,3:4"
        nvidia_smi = "/opt/nvidia/bin/nvidia-smi"
        timeout = "2500ms"
        [pools.fpga]
        vendor = "intel-opencl"
        discovery_script = "/opt/list"
        aocl = "/opt/hld/bin/aocl""#;
    assert_eq!(settings(&outcome), Vec::from_iter(expected.lines().map(str::trim)));
    assert_eq!(outcome.stderr, "");
}

#[test]
fn written_file_serves_the_cards_that_yarn_allowed() {
    let host = unconfigured();
    host.shell("mkdir -p hardware/dev; cd hardware/dev; mknod acla c 60 0; mknod aclb c 60 1").ok();
    let text = site(&properties(&[
        FPGA,
        ("resource-plugins.fpga.available-devices", "acl0/60:0,acl1/60:1"),
        ("resource-plugins.fpga.allowed-fpga-devices", "1"),
    ]));
    assert_mentions(&import_file(&host, &text, &["--write"]).ok(), &["Wrote", "config.toml"]);
    assert_eq!(devices(&host.devlease(&["status", "--json"]).ok()), ["fpga:acl1"]);

    let (first, other) = (fs::read(host.config()).unwrap(), site(&properties(&[GPU])));
    assert_mentions(&import_file(&host, &other, &["--write"]).fails(), &["--force"]);
    host.write("etc/conf.d/gpu.toml", "[pools.gpu]\nvendor = \"amd\"");
    let clash = import_file(&host, &other, &["--write", "--force"]).fails();
    assert_mentions(&clash, &["not written", "gpu.toml"]);
    assert_eq!(fs::read(host.config()).unwrap(), first);
}

#[test]
fn numa_nodes_keep_yarns_memory_and_get_the_hosts_cpus() {
    let host = unconfigured();
    let nodes = "hardware/sys/devices/system/node";
    host.write(format!("{nodes}/online"), "0-1");
    for (id, cpus) in ["0-3", "4-7"].iter().enumerate() {
        host.write(format!("{nodes}/node{id}/cpulist"), cpus);
        host.write(format!("{nodes}/node{id}/meminfo"), "MemTotal: 99999999 kB");
    }
    let given = |ids, read| {
        let topology = [("numa-awareness.node-ids", ids), ("numa-awareness.read-topology", read)];
        let node = [("numa-awareness.1.memory", "8192"), ("numa-awareness.1.cpus", "2")];
        import(&host, &[&[NUMA][..], &topology, &node].concat())
    };

    let outcome = given("0,1", "false");
    let expected = [
        r#"numa = "prefer""#,
        "numa_nodes = [",
        r#"  { id = 0, cpus = "0-3", memory = "1024Mi" },"#,
        r#"  { id = 1, cpus = "4-7", memory = "8192Mi" },"#,
        "]",
    ];
    assert_eq!(settings(&outcome), expected);
    assert_mentions(&outcome.stderr, &["numa-awareness.1.cpus", "4-7"]);
    host.write(host.config(), outcome.stdout);
    host.status();

    assert_eq!(settings(&given("0,1", "TRUE")), expected[..1]);
    let elsewhere = given("1,2", "false");
    assert_eq!(settings(&elsewhere), expected[..1]);
    assert_mentions(&elsewhere.stderr, &["no node 2"]);
}

#[test]
fn what_is_left_out_is_named_on_stderr_and_in_the_file() {
    let body = properties(&[
        GPU,
        ("resource-plugins.gpu.docker-plugin", "nvidia-docker-v2"),
        ("resource-plugins.gpu.new-thing", "1"),
        ("resource-plugins.fpga.available-devices", "acl0/243:0"),
        ("pluggable-device-framework.enabled", "true"),
        (
            "pluggable-device-framework.device-classes",
            "a.NvidiaGPUPluginForRuntimeV2,a.NECVEPlugin",
        ),
    ]) + r#"<xi:include xmlns:xi="http://www.w3.org/2001/XInclude" href="more.xml"/>"#;
    let outcome = import_file(&unconfigured(), &site(&body), &[]);
    assert_eq!(settings(&outcome), ["detect = false", "[pools.gpu]", "vendor = \"nvidia\""]);
    let omitted = ["docker-plugin", "new-thing", "available-devices", "nec-ve", "more.xml"];
    assert_mentions(&outcome.stdout, &omitted);
    assert_mentions(&outcome.stderr, &omitted);
    assert_eq!(outcome.stderr.lines().count(), omitted.len());
}

#[test]
fn file_is_read_as_hadoop_reads_it() {
    let script = "resource-plugins.fpga.device-discovery-script";
    let body = r#"<property name="sdk" value="/opt/${version}"/>
        <property><name> version </name><value>17<!-- was 16 -->.0</value><final>true</final></property>
        <property><name>version</name><value>18.0</value></property>"#;
    let body = body.to_owned() + &properties(&[GPU, FPGA, (script, "<![CDATA[${sdk}/list]]>")]);
    let saved = format!("\u{feff}\n{}", site(&body)).replace('\n', "\r\n");
    let outcome = import_file(&unconfigured(), &saved, &[]);
    let expected =
        ["[pools.fpga]", "vendor = \"intel-opencl\"", "discovery_script = \"/opt/17.0/list\""];
    assert_eq!(settings(&outcome)[1..], expected);
}

#[test]
fn yarns_text_stays_text_in_the_result() {
    let host = unconfigured();
    let pool = "\"\n[pools.x]\nvendor = 'simulated'\n#";
    let (path, name) = (format!("/a{pool}"), format!("resource-plugins.b{pool}"));
    let given = [FPGA, ("resource-plugins.fpga.device-discovery-script", &path), (&name, "1")];
    host.write(host.config(), import(&host, &given).ok());
    let status = host.devlease(&["status", "--json"]).outcome();
    assert_eq!(devices(&status.stdout), Vec::<String>::new());
}

#[test]
fn bad_file_or_value_converts_nothing_and_is_named() {
    let host = unconfigured();
    let allowed = "resource-plugins.gpu.allowed-gpu-devices";
    let with = |given: &[(&str, &str)]| site(&properties(given));
    let cases: &[(String, &[&str])] = &[
        ("[gpu]\nmodule.enabled=true".into(), &["not XML"]),
        ("<allocations/>".into(), &["<configuration>"]),
        (with(&[(allowed, "0:0")]), &["no FPGAs, GPUs", "devlease init", allowed]),
        (with(&[GPU, (allowed, "0,1")]), &[allowed, "index:minor"]),
        (with(&[GPU, (allowed, "${env.GPUS}")]), &[allowed, "env.GPUS"]),
        (with(&[GPU, (allowed, &format!("${{yarn.nodemanager.{allowed}}}"))]), &["circle"]),
        (with(&[("numa-awareness.enabled", "yes")]), &["numa-awareness.enabled", "yes"]),
    ];
    for (text, parts) in cases {
        let outcome = import_file(&host, text, &["--write"]);
        assert_mentions(&outcome.fails(), parts);
        assert!(outcome.stdout.is_empty() && !host.config().exists());
    }
    host.write("latin-1.xml", b"<configuration><!-- J\xfcrgen --></configuration>");
    assert_mentions(&host.devlease(&["import-yarn", "latin-1.xml"]).fails(), &["not UTF-8. Save"]);
    let endless = host.devlease(&["import-yarn", "/dev/zero"]).fails();
    assert_mentions(&endless, &["/dev/zero", "1 MiB"]);
}
