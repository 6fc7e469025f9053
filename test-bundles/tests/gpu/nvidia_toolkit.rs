//! NVIDIA's real toolkit and devlease, each giving the same driver to the same image.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::json;
use test_bundles::{Bundle, Run, Runner, Runtime, compiled, from_source};

use crate::machine::Machine;
use crate::nvidia_files::{CSV_DIR, Image, libcuda_with_note, library, multiarch};
use crate::nvidia_machine::VERSION;

/// Each path with what it leads to, the names in the linker's cache, and whose libcuda is loaded.
const INVENTORY: &str = r#"find /dev /etc /lib /run /tmp /usr ! -type d ! -path '/dev/pts/*' >/all
    xargs stat -Lc '%n %F %t:%T' </all 2>/dev/null | grep -v ' regular '
    while read -r path; do [ ! -f "$path" ] || [ -z "${path##/dev/*}" ] || echo "$path"; done </all | xargs md5sum
    ldconfig -p | awk '/=>/ { print "cached", $1, $2 }'; echo loaded $(env -i /bin/whose libcuda.so.1)"#;

/// What is only the toolkit's means to its linker's cache, and that cache's own bytes.
const OF_ITS_HOOKS: [&str; 3] = ["/etc/ld.so.c", "/run/nvidia-ctk-hook", "/run/ldconfig"];

/// The folder of `nvidia-ctk`, `nvidia-cdi-hook` and `nvidia-container-runtime`.
fn toolkit() -> Option<PathBuf> {
    Some(from_source("nvidia-ctk")?.parent()?.to_owned())
}

/// Has the toolkit write its spec for the machine, and returns a runtime that applies it.
fn generate<'m>(machine: &'m Machine, toolkit: &Path, options: &[&str]) -> Runner<'m> {
    let (host, root) = (&machine.host, machine.path("/").components().collect::<PathBuf>());
    // It looks for DRM nodes in the real /sys.
    let script = r#"mkdir -p machine/sys/bus; mount --bind machine/sys/bus /sys/bus; exec "$@""#;
    let mut command = host.command("unshare");
    command.args(["--mount", "sh", "-ec", script, "sh"]).arg(toolkit.join("nvidia-ctk"));
    command.args(["cdi", "generate", "--output=theirs/nvidia.yaml", "--driver-root"]).arg(root);
    command.arg("--nvidia-cdi-hook-path").arg(toolkit.join("nvidia-cdi-hook")).args(options).ok();
    let config = format!(
        "[nvidia-container-runtime]\nmode = \"cdi\"\nruntimes = [{}]\n\
         [nvidia-container-runtime.modes.cdi]\nspec-dirs = [{}]\n",
        json!(Runtime::default().path()),
        json!(host.path("theirs"))
    );
    let config = host.write("theirs.toml", config);
    let runtime = toolkit.join("nvidia-container-runtime");
    let script = format!("NVIDIA_CTK_CONFIG_FILE_PATH={config:?} exec {runtime:?} \"$@\"");
    Runner::new(host, host.script("their-runtime", &script))
}

/// Fails if the toolkit's container has anything that devlease's lacks. Returns what it has.
fn compare(machine: &Machine, theirs: &Runner<'_>, furnish: impl Fn(&Image)) -> BTreeSet<String> {
    let inventory = |runner: &Runner<'_>, ask: &dyn Fn(Bundle) -> Bundle| -> BTreeSet<_> {
        let bundle = ask(machine.host.bundle(INVENTORY));
        let image = Image::of(&bundle);
        image.ldconfig(&[]);
        furnish(&image);
        // Their runtime edits nothing for `run`.
        runner.start(&bundle).wait().lines().map(str::to_owned).collect()
    };
    let theirs = inventory(theirs, &|bundle| bundle.env("NVIDIA_VISIBLE_DEVICES", "0"));
    let ours = inventory(&machine.host.wrapper(), &|bundle| bundle.request("gpu"));
    let is_meant = |line: &&String| OF_ITS_HOOKS.iter().all(|start| !line.contains(start));
    let missing: Vec<_> = theirs.difference(&ours).filter(is_meant).collect();
    assert!(missing.is_empty(), "only the toolkit gives {missing:#?}");
    theirs
}

fn with_nvml() -> Machine {
    let machine = Machine::new().with_cards(&[0]).with_driver();
    // The toolkit goes by the node's minor, which on a real host is the number in its name.
    machine.host.shell("cd machine/dev; rm nvidia0; mknod nvidia0 c 60 0").ok();
    let version = format!("-DVERSION=\"{VERSION}\"");
    let options = ["-shared", "-fPIC", "-Wl,-soname,libnvidia-ml.so.1", &version];
    let nvml = compiled(include_str!("libnvml.c"), &options);
    machine.write(&format!("{}/libnvidia-ml.so.{VERSION}", multiarch()), nvml);
    machine
}

#[test]
fn every_node_file_and_link_of_the_toolkits_is_given_too() {
    let Some(toolkit) = toolkit() else { return };
    let machine = with_nvml();
    let given = compare(&machine, &generate(&machine, &toolkit, &[]), |_| ());
    for part in
        ["renderD128", "nvidia-drm_gbm.so", "10-container.conf", "cached libvdpau", "loaded host"]
    {
        assert!(given.iter().any(|line| line.contains(part)), "no {part} in {given:#?}");
    }
}

#[test]
fn both_choose_the_same_libcuda() {
    let Some(toolkit) = toolkit() else { return };
    let machine = with_nvml();
    let theirs = generate(&machine, &toolkit, &[]);
    let noted = libcuda_with_note(r#"{"format":1,"CUDA version":"13.1","driver":[570,580]}"#);
    let unfit = libcuda_with_note(r#"{"format":1,"CUDA version":"13.3","driver":[590]}"#);
    let plain = library("libcuda.so.1", "compat");
    for (version, libcuda, whose) in [
        ("580.126.09", &noted, "compat"),
        ("610.43.02", &unfit, "host"),
        ("590.44.01", &plain, "compat"),
        ("580.126.09", &plain, "host"),
    ] {
        let given =
            compare(&machine, &theirs, |image| image.add_compat("compat", version, libcuda));
        assert!(given.contains(&format!("loaded {whose}")), "{version}");
    }
}

#[test]
fn the_toolkits_real_spec_serves_a_lease() {
    let Some(toolkit) = toolkit() else { return };
    let machine = with_nvml();
    generate(&machine, &toolkit, &[]);
    // Its paths are the machine's own, as on a host.
    let spec = fs::read_to_string(machine.host.path("theirs/nvidia.yaml")).unwrap();
    machine.write(
        "/etc/cdi/nvidia.yaml",
        spec.replace(machine.host.path("machine").to_str().unwrap(), ""),
    );
    let bundle =
        machine.host.bundle("whose libcuda.so.1; echo $NVIDIA_CTK_LIBCUDA_DIR").request("gpu");
    Image::of(&bundle);
    let seen = machine.host.wrapper().run(&bundle).ok();
    assert_eq!(seen, format!("host\n{}", multiarch()));
    machine.host.wrapper().run(&bundle.env("NVIDIA_REQUIRE_DRIVER", "driver>=600")).fails();
}

#[test]
fn on_a_jetson_too() {
    let Some(toolkit) = toolkit() else { return };
    let machine = Machine::new().with_jetpack();
    let list = |name| format!("--csv.file={}", machine.path(CSV_DIR).join(name).display());
    let theirs =
        generate(&machine, &toolkit, &["--mode=csv", &list("devices.csv"), &list("drivers.csv")]);
    let given = compare(&machine, &theirs, |_| ());
    assert!(
        given.contains("loaded host") && given.iter().any(|line| line.contains("nvmap")),
        "{given:#?}"
    );
}
