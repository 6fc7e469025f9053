//! The drop-ins and hooks.d files of CRI-O and Podman.

use serde_json::json;

use super::{Engine, Site, Way};

const CRIO: &str = "crio.conf.d/99-devlease.conf";
const PODMAN: &str = "containers.conf.d/99-devlease.conf";

const PACKAGED: &str = r#"[crio.runtime]
default_runtime = "crun"

[crio.runtime.runtimes.crun]
runtime_path = "/usr/libexec/crio/crun"
runtime_root = "/run/crun"
monitor_path = "/usr/libexec/crio/conmon"
allowed_annotations = ["io.containers.trace-syscall"]
"#;

#[test]
fn crios_handler_keeps_the_default_ones_runtime_root_and_monitor() {
    let site = Site::with(Engine::Crio, "crio.conf.d/10-crio.conf", PACKAGED);
    site.register(Way::DefaultWrapper);
    assert!(site.read("devlease-launcher").contains("RUNTIME=/usr/libexec/crio/crun\n"));
    let expected = r#"[crio.runtime]
default_runtime = "devlease"

[crio.runtime.runtimes.devlease]
runtime_path = "$DIR/etc/devlease-launcher"
runtime_root = "/run/crun"
monitor_path = "/usr/libexec/crio/conmon"
allowed_annotations = ["io.containers.trace-syscall"]
"#;
    assert_eq!(site.read(CRIO), expected);
    assert_eq!(site.ways(), [Way::DefaultWrapper]);
}

#[test]
fn no_backup_lands_among_the_drop_ins_since_crio_reads_them_all() {
    let site = Site::with(Engine::Crio, "crio.conf.d/10-crio.conf", PACKAGED);
    site.register(Way::DefaultWrapper);
    site.register(Way::Hooks);
    assert_eq!(site.names_in("crio.conf.d"), ["10-crio.conf", "99-devlease.conf"]);
    site.remove();
    assert_eq!(site.names_in("crio.conf.d"), ["10-crio.conf"]);
    assert!(site.read("99-devlease.conf.devlease-1.bak").contains("runtime_path"));
    assert!(!site.etc().join("devlease-hooks.d").exists());
}

#[test]
fn a_later_drop_in_that_sets_the_default_is_named() {
    let site = Site::with(Engine::Crio, "crio.conf.d/99-nvidia.toml", PACKAGED);
    site.assert_refuses(Way::DefaultWrapper, &["default_runtime", "99-nvidia.toml"]);
}

#[test]
fn crio_gets_two_hooks_and_keeps_its_other_folders() {
    let site = Site::with(Engine::Crio, "crio.conf", "[crio.runtime]\nhooks_dir = ['$DIR/a']\n");
    site.register(Way::Hooks);
    let folders = "[crio.runtime]\nhooks_dir = [\"$DIR/a\", \"$DIR/etc/devlease-hooks.d\"]\n";
    assert_eq!(site.read(CRIO), folders);
    let files = ["devlease-poststop.json", "devlease-prestart.json"];
    assert_eq!(site.names_in("devlease-hooks.d"), files);
    let hook = site.json("devlease-hooks.d/devlease-prestart.json");
    assert_eq!(hook["hook"]["args"], json!(["devlease-hook", "prestart"]));
    assert_eq!([&hook["stages"], &hook["when"]], [&json!(["prestart"]), &json!({"always": true})]);
    assert_eq!(site.ways(), [Way::Hooks; 2]);
}

#[test]
fn podman_keeps_its_default_hooks_folder_and_those_appended_to_it() {
    let appended = "[engine]\nhooks_dir = ['$DIR/a', {append = true}]\n";
    let site = Site::with(Engine::Podman, "containers.conf.d/10-a.conf", appended);
    site.write("containers.conf.d/notes.txt", "Podman doesn't read this.");
    site.register(Way::Hooks);
    let folders = r#"["/usr/share/containers/oci/hooks.d", "$DIR/a", "$DIR/etc/devlease-hooks.d"]"#;
    let conmon = r#"conmon_path = ["$DIR/etc/devlease-conmon"]"#;
    assert_eq!(site.read(PODMAN), format!("[engine]\nhooks_dir = {folders}\n{conmon}\n"));
    assert_eq!(site.names_in("devlease-hooks.d"), ["devlease-precreate.json"]);
}

#[test]
fn precreate_is_never_put_where_crio_reads() {
    let site = Site::new(Engine::Podman);
    site.write("../crio/crio.conf", "crio.runtime.hooks_dir = ['$DIR/etc/devlease-hooks.d/']");
    site.assert_refuses(Way::Hooks, &["CRI-O reads that folder", "$DIR/crio"]);
}

#[test]
fn crio_is_never_sent_to_a_folder_with_precreate() {
    let mut site = Site::new(Engine::Podman);
    site.register(Way::Hooks);
    site.engine = Engine::Crio;
    site.assert_refuses(Way::Hooks, &["devlease-precreate.json"]);
}

#[test]
fn the_operators_own_lines_in_the_drop_in_stay() {
    let own = "# Ours.\n[containers]\nlog_driver = 'journald'\n";
    let site = Site::with(Engine::Podman, PODMAN, own);
    site.register(Way::DefaultWrapper);
    site.remove();
    assert_eq!(site.read(PODMAN), own);
}

#[test]
fn a_main_file_named_by_path_is_edited_in_place_and_given_back() {
    let text = "[engine]\n# Quicker.\nruntime = \"crun\" # so far\nhooks_dir = [\"/a\"]\n";
    let site = Site::with(Engine::Podman, "containers.conf", text);
    let file = site.etc().join("containers.conf");
    for way in [Way::DefaultWrapper, Way::Hooks] {
        Engine::Podman.register(&file, way, &site.programs()).unwrap().apply().unwrap();
    }
    assert!(site.read("containers.conf").contains("# Quicker.\nruntime = \"devlease\" # so far"));
    assert_eq!(site.ways(), [Way::DefaultWrapper, Way::Hooks]);
    Engine::Podman.remove(&file).unwrap().apply().unwrap();
    assert_eq!(site.read("containers.conf"), text);
}

#[test]
fn the_operators_conmon_is_still_the_one_that_runs_and_is_given_back() {
    let text = "[engine]\nconmon_path = [\"/opt/my conmon\"]\n";
    for file in ["containers.conf", PODMAN] {
        let site = Site::with(Engine::Podman, file, text);
        site.register(Way::Hooks);
        assert!(site.read("devlease-conmon").contains("for conmon in '/opt/my conmon'; do"));
        site.remove();
        assert_eq!(site.read(file), text);
        assert!(!site.etc().join("devlease-conmon").exists());
    }
}
