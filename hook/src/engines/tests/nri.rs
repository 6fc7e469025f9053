//! The script by which containerd and CRI-O launch the NRI plugin.

use super::{Engine, Site, Way};

const CONTAINERD: &str =
    "version = 3\n[plugins.'io.containerd.nri.v1.nri']\nplugin_path = '$DIR/etc/nri'\n";
const CRIO: &str = "[crio.nri]\nnri_plugin_dir = '$DIR/etc/nri'\n";

#[test]
fn the_script_is_all_that_changes_and_gets_no_backup_that_the_engine_would_launch() {
    for (engine, file, text) in [
        (Engine::Containerd, "config.toml", format!("{CONTAINERD}socket_path = '/run/a b'\n")),
        (Engine::Crio, "crio.conf", format!("{CRIO}nri_listen = '/run/a b'\n")),
    ] {
        let mut site = Site::with(engine, file, &text);
        assert_eq!(site.register(Way::Plugin), "");
        site.config = Some("/srv/mine.toml");
        site.register(Way::Plugin);
        let words = shlex::split(&site.read("nri/90-devlease")).unwrap();
        assert_eq!(words[1..3], ["--config=/srv/mine.toml", "--socket=/run/a b"]);
        assert_eq!((site.ways(), site.read(file)), (vec![Way::Plugin], text));
        site.remove();
        assert_eq!(site.names_in("nri"), [""; 0]);
    }
}

#[test]
fn one_engine_leaves_the_other_s_script_in_their_folder() {
    let mut site = Site::with(Engine::Containerd, "config.toml", CONTAINERD);
    site.write("crio.conf", CRIO);
    site.register(Way::Plugin);
    site.engine = Engine::Crio;
    site.remove();
    assert_eq!(site.names_in("nri"), ["90-devlease"]);
}

#[test]
fn an_engine_that_would_not_run_the_plugin_is_refused() {
    let validator = "[crio.nri.default_validator]\nnri_enable_default_validator = true\n\
                     nri_validator_reject_oci_hook_adjustment = true";
    for (engine, file, text, cause) in [
        (
            Engine::Containerd,
            "config.toml",
            format!("{CONTAINERD}disable = true"),
            "`disable = true`",
        ),
        (Engine::Crio, "crio.conf", format!("{CRIO}enable_nri = false"), "`enable_nri = false`"),
        (Engine::Crio, "crio.conf", format!("{CRIO}{validator}"), "reject_oci_hook_adjustment"),
        (Engine::Docker, "daemon.json", "{}".into(), "only containerd and CRI-O"),
    ] {
        Site::with(engine, file, &text).assert_refuses(Way::Plugin, &[cause]);
    }
}
