use std::fs;
use std::path::Path;
use std::time::Duration;

use allocator_lib::{Call, Holding, Inventory, LeaseId, NumaMode};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tempfile::TempDir;
use test_bundles::assert_mentions;

use super::*;

const SEATS: &str = "[pools.cad]\nvendor = \"static\"\ndevices = [{ id = \"Seat1\" }]\n";

/// Detection looks at a root that has nothing.
fn parse(text: &str) -> Result<Config, ConfigError> {
    Config::parse("c.toml".as_ref(), &format!("sysroot = \"/nonexistent\"\n{text}"))
}

#[track_caller]
fn refusal(text: &str) -> String {
    Config::parse("c.toml".as_ref(), text).err().expect("a refusal").to_string()
}

fn call(pool: &Pool) -> Call {
    Call::new(pool.name.clone(), "/nonexistent".into(), Duration::from_secs(1))
}

fn discover(pool: &Pool) -> Inventory {
    pool.vendor.discover(&call(pool)).unwrap()
}

fn folder(files: &[(&str, &str)]) -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    files.iter().for_each(|(name, text)| write(&dir.path().join(name), text));
    dir
}

fn write(path: &Path, text: impl AsRef<[u8]>) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, text).unwrap();
}

fn load(dir: &TempDir) -> Result<Config, String> {
    let loaded = Config::load(Some(&dir.path().join("config.toml")));
    loaded.map_err(|error| error.to_string().replace(&format!("{}/", dir.path().display()), ""))
}

fn pools(config: &Config) -> Vec<String> {
    config.pools.iter().map(|pool| format!("{}={}", pool.name, pool.vendor.kind())).collect()
}

#[test]
fn ip_lies_in_the_state_folder_by_default() {
    assert_eq!(parse("").unwrap().ip_dirs, [Path::new("/var/lib/devlease/ip")]);
    assert_eq!(parse("state_dir = \"/s\"").unwrap().ip_dirs, [Path::new("/s/ip")]);
    assert!(parse("ip_dirs = []").unwrap().ip_dirs.is_empty());
}

#[test]
fn each_top_level_key_arrives() {
    let config = parse(
        r#"runtime = "crun"
        allowed_runtimes = ["/opt/runsc"]
        max_ip_size = "1Gi"
        syslog_socket = "/run/log"
        boot_grace = "1s"
        default_wait = "2s"
        max_wait = "3s"
        settle = "4s"
        numa = "bind"
        numa_nodes = [{ id = 1, cpus = "2-3", memory = "1G" }, { id = 0, cpus = "0", memory = "2G" }]
        user_variable = "TEAM"
        env_requests = false
        named_devices = "deny"
        gpus_flag = "count"
        gpus_pool = "cards"
        privileged = "hide""#,
    );
    let Config { policy, guards, .. } = config.as_ref().unwrap();
    let config = config.as_ref().unwrap();
    assert_eq!(config.runtime.as_deref(), Some("crun"));
    assert_eq!(config.allowed_runtimes, ["/opt/runsc"]);
    assert_eq!((config.max_ip_size, config.env_requests), (1 << 30, false));
    assert_eq!(config.syslog_socket, Path::new("/run/log"));
    assert_eq!(config.user_variable.as_deref(), Some("TEAM"));
    let times = [policy.boot_grace, policy.default_wait, policy.max_wait, policy.settle];
    assert_eq!(times.map(|time| time.as_secs()), [1, 2, 3, 4]);
    assert_eq!(policy.numa, NumaMode::Bind);
    assert_eq!(Vec::from_iter(policy.numa_nodes.iter().map(|node| node.id)), [0, 1]);
    assert_eq!((guards.named_devices, guards.gpus_flag), (NamedDevices::Deny, GpusFlag::Count));
    assert_eq!((guards.gpus_pool.as_str(), guards.privileged), ("cards", Privileged::Hide));
}

#[test]
fn each_pool_key_arrives() {
    let config = parse(
        r#"[pools.fpga]
        vendor = "simulated"
        sysroot = "/host"
        timeout = "1s"
        program_timeout = "2s"
        refresh_after = "3s"
        max_shared = 4
        max_per_request = 5
        max_per_user = 6
        reset = true
        reprogram = true
        lenient = true
        skip_open = true
        ip_from_container = true"#,
    )
    .unwrap();
    let Pool { policy, origin, sysroot: root, name, .. } = &config.pools[0];
    assert_eq!((origin.as_str(), root.as_path()), ("c.toml:2", Path::new("/host")));
    let times = [policy.timeout, policy.program_timeout, policy.refresh_after];
    assert_eq!(times.map(|time| time.as_secs()), [1, 2, 3]);
    let caps = (policy.max_shared, policy.max_per_request, policy.max_per_user);
    assert_eq!(caps, (4, Some(5), Some(6)));
    assert_eq!(
        (policy.reset, policy.reprogram),
        (allocator_lib::Reset::Always, allocator_lib::Reprogram::Always)
    );
    assert!(policy.lenient && policy.skip_open);
    assert_eq!(config.ip_from_container, std::slice::from_ref(name));
}

#[test]
fn letter_case_matters_only_in_the_users_own_names() {
    let config = parse(
        "NUMA = \" Prefer \"\nMax_Wait = \"10M\"\n[Pools.CAD]\nVendor = \"Static\"\n\
         DEVICES = [{ ID = \"Seat1\" }]\nEnv = { Path = \"A\", PATH = \"b\" }",
    )
    .unwrap();
    assert_eq!((config.policy.numa, config.policy.max_wait.as_secs()), (NumaMode::Prefer, 600));
    assert_eq!(pools(&config), ["cad=static"]);
    let pool = &config.pools[0];
    let devices = discover(pool).devices;
    assert_eq!(devices[0].id.as_str(), "Seat1");
    let holding = Holding::new(LeaseId::random().unwrap(), "owner", devices);
    let env = pool.vendor.prepare(&call(pool), &holding).unwrap().env;
    assert_eq!((env["Path"].as_str(), env["PATH"].as_str()), ("A", "b"));
}

#[test]
fn byte_order_mark_and_crlf_change_neither_result_nor_line() {
    let saved = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let config = Config::parse("c.toml".as_ref(), &saved(&format!("detect = false\n{SEATS}")));
    assert_eq!(pools(&config.unwrap()), ["cad=static"]);
    assert_eq!(refusal(&saved("\n\nsetle = 1")), refusal("\n\nsetle = 1"));
}

#[test]
fn unknown_key_is_named_with_its_line_and_the_nearest_valid_one() {
    let meant =
        |line, key, meant| format!("c.toml:{line}: unknown key {key:?}. Did you mean {meant:?}?");
    assert_eq!(refusal("\nstate_dri = \"/x\""), meant(2, "state_dri", "state_dir"));
    assert_eq!(refusal("[pool.a]"), meant(1, "pool", "pools"));
    assert_eq!(refusal("[pools.a]\nvendr = \"static\""), meant(2, "vendr", "vendor"));
    assert_eq!(refusal(&format!("{SEATS}pahts = []")), meant(4, "pahts", "paths"));
    assert_eq!(refusal(&format!("{SEATS}max-shared = 2")), meant(4, "max-shared", "max_shared"));
    let nested = "[pools.a]\nvendor = \"static\"\ndevices = [\n{ id = \"x\", node = [] },\n]";
    assert_eq!(refusal(nested), meant(4, "node", "nodes"));
    assert_mentions(&refusal("store_path = 1"), &["The nearest is \"", "state_dir"]);
}

#[test]
fn top_level_key_below_a_pool_is_told_to_move_up() {
    let message = refusal(&format!("{SEATS}state_dir = \"/s\""));
    assert_mentions(&message, &["c.toml:4", "state_dir", "above the first [table]"]);
}

#[test]
fn bad_value_is_named_with_what_would_do() {
    let pool = |keys: &str| format!("{SEATS}{keys}");
    let cases: &[(&str, &[&str])] = &[
        ("state_dir = \"state\"", &["c.toml:1: state_dir", "absolute"]),
        ("ip_dirs = [\n\"/a\",\n\"~/ip\"]", &["c.toml:3: ip_dirs", "~/ip", "absolute"]),
        ("ip_dirs = \"/a\"", &["a list"]),
        ("runtime = \"./runc\"", &["./runc", "absolute"]),
        ("detect = \"no\"", &["detect", "true or false"]),
        ("settle = 30", &["settle", "unit", "30s"]),
        ("max_wait = \"500000000000y\"", &["at most a year"]),
        ("max_ip_size = \"4\"", &["unit", "16G"]),
        ("numa = \"bnid\"", &["Did you mean \"bind\"", "off, prefer, bind"]),
        ("numa = true", &["numa", "prefer"]),
        ("user_variable = \"$USER\"", &["bare name"]),
        ("settle = \"1s\"\nSettle = \"2s\"", &["c.toml:2", "already set at c.toml:1"]),
        ("\nruntime = runc", &["c.toml:2", "TOML"]),
        ("settle\u{a0}= \"1s\"", &["\\u{a0}", "plain space"]),
        ("runtime = “runc”", &["“", "plain space or quote"]),
        ("[[pools]]", &["pools", "a table"]),
        ("[pools.wait]", &["c.toml:1", "request option"]),
        ("[pools.a]", &["pool \"a\"", "no vendor", "static"]),
        ("[pools.a]\nvendor = \"nvida\"", &["c.toml:2", "Did you mean \"nvidia\""]),
        ("[pools.acme.com]\nvendor = \"static\"", &["[pools.\"acme.com\"]"]),
        ("[pools.a]\nvendor = \"static\"", &["c.toml:1: pool \"a\"", "no devices"]),
        ("[pools.a]\nvendor = \"simulated\"\ncount = 999", &["256"]),
        ("[[ip]]\nname = \"vadd\"", &["c.toml:1", "an artifact, or a url"]),
        (&pool("max_shared = 0"), &["c.toml:4: max_shared", "1 or more"]),
        (&pool("timeout = \"0s\""), &["c.toml:4: timeout"]),
        (&pool("reset = true"), &["static can't reset"]),
        (&pool("paths = [\"/dev/[\"]"), &["c.toml:4: paths", "not a pattern"]),
        (&pool("env = { N = 1 }"), &["c.toml:4: N", "text in quotes"]),
        (&pool("env = { \"A B\" = \"\" }"), &["not a variable name"]),
    ];
    for (text, parts) in cases {
        assert_mentions(&refusal(text), parts);
    }
}

#[test]
fn pasted_text_neither_floods_nor_drives_the_terminal() {
    let message = refusal(&format!("detect = \"\\u001b[2J{}\"", "x".repeat(100_000)));
    assert!(message.len() < 1000 && !message.contains('\x1b'), "{message}");
}

#[test]
fn revision_changes_with_the_vendors_settings_alone() {
    let revision = |text: &str| parse(text).unwrap().pools[0].revision.clone();
    assert_eq!(revision(SEATS), revision(&format!("# Moved.\n\n{SEATS}max_shared = 2")));
    assert_ne!(revision(SEATS), revision(&SEATS.replace("Seat1", "Seat2")));
    assert_ne!(revision(SEATS), revision(&format!("{SEATS}sysroot = \"/other\"")));
}

#[test]
fn drop_ins_add_keys_pools_and_ip_in_the_order_of_their_names() {
    let ip =
        |name| format!("[[ip]]\nname = {name:?}\nurl = \"http://h/a.bin\"\nsha256 = \"{:064}\"", 0);
    let dir = folder(&[
        ("config.toml", &format!("detect = false\n{}", ip("vadd"))),
        ("conf.d/2.TOML", &format!("{SEATS}{}", ip("gzip"))),
        ("conf.d/1.toml", "runtime = \"crun\"\n[pools.fpga]\nvendor = \"simulated\""),
        ("conf.d/1.toml.dpkg-old", "not a config"),
        ("conf.d/.#1.toml", "not a config"),
    ]);
    let config = load(&dir).unwrap();
    assert_eq!(pools(&config), ["fpga=simulated", "cad=static"]);
    assert_eq!(Vec::from_iter(config.ip.iter().map(|ip| ip.name().as_str())), ["vadd", "gzip"]);
    assert_eq!((config.runtime.as_deref(), config.files.len()), (Some("crun"), 3));
    assert_eq!(config.path, Some(dir.path().join("config.toml")));
}

#[test]
fn what_two_files_define_is_named_in_both_places() {
    let twice = |text: &str| {
        let again = format!("\n{}", text.replace("cad", "CAD"));
        load(&folder(&[("config.toml", text), ("conf.d/a.toml", &again)])).err().unwrap()
    };
    assert_mentions(&twice(SEATS), &["conf.d/a.toml:2", "\"cad\"", "config.toml:1"]);
    assert_mentions(&twice("numa = \"off\""), &["conf.d/a.toml:2", "numa", "config.toml:1"]);
}

#[test]
fn file_that_cannot_be_a_config_is_refused_with_the_cause() {
    let dir = folder(&[]);
    let path = dir.path().join("config.toml");
    let refused = |cause| assert_mentions(&load(&dir).err().unwrap(), &["config.toml", cause]);
    refused("No such file");
    write(&path, b"\xff\xfed\0");
    refused("UTF-16");
    write(&path, b"\n# caf\xe9");
    refused("line 2");
    fs::File::create(&path).unwrap().set_len(1 << 40).unwrap();
    refused("4.0 MiB");
    write(&path, format!("more = [{}]", "{},".repeat(140_000)));
    refused("400,000");
    fs::remove_file(&path).unwrap();
    std::os::unix::fs::symlink("/dev/zero", &path).unwrap();
    refused("a device");
    fs::remove_file(&path).unwrap();
    rustix::fs::mkfifoat(rustix::fs::CWD, &path, 0o600.into()).unwrap();
    refused("pipe");
}

const NVIDIA: (&str, &str) = ("proc/driver/nvidia/version", "");
const AMD: (&str, &str) = ("sys/class/kfd/kfd/topology/generation_id", "1");
const INTEL: (&str, &str) = ("dev/acl0", "");

fn on(root: &TempDir, text: &str) -> Config {
    let dir = root.path();
    Config::parse("c.toml".as_ref(), &format!("sysroot = {dir:?}\nstate_dir = {dir:?}\n{text}"))
        .unwrap()
}

#[test]
fn detection_fills_only_what_the_files_leave_open() {
    let root = folder(&[NVIDIA, AMD, INTEL]);
    let detected = |text| pools(&on(&root, text)).join(" ");
    assert_eq!(detected(""), "gpu=nvidia amd=amd fpga=intel-opencl");
    assert_eq!(detected("detect = false"), "");
    assert_eq!(detected("pools.gpu.vendor = \"amd\""), "gpu=amd fpga=intel-opencl");
    assert_eq!(detected("pools.big.vendor = \"nvidia\""), "big=nvidia gpu=amd fpga=intel-opencl");
    assert_eq!(on(&root, "").pools[0].origin, Config::DETECTED);
}

/// Longer than any test machine has been up, so a wait that shouldn't happen never ends.
const JUST_BOOTED: &str = "boot_grace = \"1y\"\n";

/// Whether `request` is granted, and the pools that the allocator has by then.
fn pools_after_asking(config: &Config, request: &str) -> (bool, Vec<String>) {
    let (allocator, owner) =
        (config.allocator().unwrap(), allocator_lib::Owner::current_process().unwrap());
    let is_granted = allocator.acquire(&owner, &request.parse().unwrap()).is_ok();
    (is_granted, allocator.pools().iter().map(|pool| pool.name.to_string()).collect())
}

#[test]
fn start_after_a_boot_waits_for_its_devices() {
    let root = folder(&[]);
    let pool = "[pools.cam]\nvendor = \"static\"\npaths = [\"/cam*\"]";
    let config = on(&root, &format!("{JUST_BOOTED}{pool}"));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for (name, node) in [("cam0", "/dev/null"), ("cam1", "/dev/zero")] {
                std::thread::sleep(Duration::from_millis(50));
                std::os::unix::fs::symlink(node, root.path().join(name)).unwrap();
            }
        });
        assert_eq!(pools_after_asking(&config, "cam=2"), (true, vec!["cam".into()]));
    });
}

#[test]
fn start_after_a_boot_detects_again() {
    let root = folder(&[]);
    let mut config = on(&root, "");
    write(&root.path().join(NVIDIA.0), "");
    config.policy.boot_grace = allocator_lib::uptime() + Duration::from_secs(2);
    assert_eq!(pools_after_asking(&config, "gpu").1, ["gpu"]);
}

#[test]
fn start_waits_for_nothing_that_cannot_come_or_is_not_needed() {
    let root = folder(&[]);
    let cases = [
        ("", "cad"),
        ("", "typo"),
        ("", "gpu,optional"),
        ("", "gpu,wait=0s"),
        ("detect = false", "gpu"),
    ];
    for (keys, request) in cases {
        let config = on(&root, &format!("{JUST_BOOTED}{keys}\n{SEATS}"));
        assert_eq!(pools_after_asking(&config, request).1, ["cad"]);
    }
}

const SAMPLE: &str = r#"state_dir = "/var/lib/devlease"
default_wait = "5m"

[pools.gpu]
vendor = "nvidia"
max_shared = 4

[pools.capture]
vendor = "static"
devices = [
  { id = "left",  nodes = ["/dev/video0"], numa_node = 0 },
  { id = "right", nodes = ["/dev/video1"] },
]
env = { CAPTURE_SDK = "/opt/capture" }
mounts = [{ host = "/opt/capture", read_only = true }]
"#;

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn damaged_file_loads_or_is_refused_with_a_place(
        at: prop::sample::Index,
        cut in 0..12_usize,
        pasted in "[\\[\\]{}\"=.,\n a-z0-9é-]{0,4}",
    ) {
        let text = SAMPLE;
        let start = at.index(text.len() - cut);
        let damaged = format!("{}{pasted}{}", &text[..start], &text[start + cut..]);
        if let Err(error) = parse(&damaged) {
            prop_assert!(error.to_string().starts_with("c.toml:"), "{error}");
        }
    }
}

#[test]
fn fuzz_configuration() {
    devlease_fuzz::seeds([SAMPLE]).text(|text| {
        let refusal = parse(text).err().map(|error| error.to_string());
        assert!(!refusal.iter().any(|it| it.contains(char::is_control)), "{refusal:?}");
        refusal.is_none()
    });
}
