//! What holds for every file that is edited.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};

use super::{Engine, Site, Way};

const SAMPLES: [(Engine, &str, &str); 2] = [
    (Engine::Docker, "daemon.json", "{\n\t\"dns\": [\"10.0.0.1\"]\n}\n"),
    (Engine::Containerd, "config.toml", "# Ours, café.\nversion = 2\n\n[debug]\nlevel = 'warn'\n"),
];

#[test]
fn a_windows_file_gets_the_same_edit_and_keeps_its_style() {
    let windows = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    for (engine, name, text) in SAMPLES {
        let [clean, saved] = [text, &windows(text)].map(|text| Site::with(engine, name, text));
        clean.register(Way::DefaultWrapper);
        saved.register(Way::DefaultWrapper);
        assert_eq!(saved.read(name), windows(&clean.read(name)));
        saved.remove();
        assert_eq!(saved.read(name), windows(text));
    }
}

#[test]
fn blank_and_missing_files_are_filled_in() {
    for (engine, name, _) in SAMPLES {
        let blank = ["", " \n\n"].map(|text| Site::with(engine, name, text));
        for site in blank.into_iter().chain([Site::new(engine)]) {
            site.register(Way::Wrapper);
            assert_eq!(site.ways(), [Way::Wrapper]);
        }
    }
}

#[test]
fn removing_where_nothing_is_registered_touches_nothing() {
    for engine in Engine::OF_THE_HOST.into_iter().chain([Engine::Runc]) {
        let site = Site::new(engine);
        assert!(engine.remove(&site.etc()).unwrap().is_empty(), "{engine}");
    }
}

#[test]
fn each_change_leaves_a_backup_with_the_files_own_mode() {
    let (engine, name, text) = SAMPLES[0];
    let site = Site::with(engine, name, text);
    fs::set_permissions(site.etc().join(name), Permissions::from_mode(0o640)).unwrap();
    site.register(Way::Wrapper);
    let registered = site.read(name);
    site.register(Way::DefaultWrapper);

    let names = ["daemon.json", "daemon.json.devlease-1.bak", "daemon.json.devlease-2.bak"];
    assert_eq!(site.names_in(""), names);
    assert_eq!([site.read(names[1]), site.read(names[2])], [text, &registered]);
    for name in names {
        assert_eq!(site.etc().join(name).metadata().unwrap().permissions().mode() & 0o777, 0o640);
    }
}

#[test]
fn a_link_stays_a_link_even_if_its_file_is_missing() {
    for exists in [true, false] {
        let site = Site::with(Engine::Docker, if exists { "kept/real" } else { "other" }, "{}");
        symlink("kept/real", site.etc().join("daemon.json")).unwrap();
        site.register(Way::Wrapper);
        assert!(site.etc().join("daemon.json").is_symlink());
        assert!(site.read("kept/real").contains("devlease-runtime"));
    }
}

#[test]
fn a_file_that_does_not_parse_is_named_with_the_place() {
    for (engine, name, text, site) in [
        (Engine::Docker, "daemon.json", "{\n  \"debug\": true,\n}", "line 3 column 1"),
        (Engine::Docker, "daemon.json", "[]", "line 1"),
        (Engine::Docker, "daemon.json", r#"{"runtimes": []}"#, "\"runtimes\" must be an object"),
        (Engine::Docker, "daemon.json", r#"{"runtimes": {"a": {}}, "runtimes": {}}"#, "twice"),
        (Engine::Containerd, "config.toml", "version = 2\n[plugins\n", "line 2, column 9"),
        (Engine::Containerd, "config.toml", "version = 2\nplugins = 1", "plugins must be a table"),
        (Engine::Crio, "crio.conf.d/10-a", "\n\nkey = \n", "line 3"),
        (Engine::Podman, "containers.conf", "[engine]\n[engine]\n", "line 2"),
    ] {
        Site::with(engine, name, text).assert_refuses(Way::Wrapper, &[name, site, "left alone"]);
    }
}

#[test]
fn a_file_in_another_encoding_is_refused() {
    let site = Site::with(Engine::Docker, "daemon.json", "");
    fs::write(site.etc().join("daemon.json"), b"\xff\xfe{\0}\0").unwrap();
    site.assert_refuses(Way::Wrapper, &["daemon.json", "UTF-8"]);
}

#[test]
fn a_missing_program_is_not_registered() {
    let site = Site::new(Engine::Crio);
    fs::remove_file(site.dir.path().join("bin/devlease-hook")).unwrap();
    site.assert_refuses(Way::Hooks, &["$DIR/bin/devlease-hook", "beside devlease"]);
}

#[test]
fn if_one_file_cannot_be_written_none_changes() {
    let site = Site::with(Engine::Crio, "crio.conf", "");
    let plan = Engine::Crio.register(&site.etc(), Way::Hooks, &site.programs()).unwrap();
    site.write("crio.conf.d", "a file where the folder must go");
    assert!(format!("{:#}", plan.apply().unwrap_err()).contains("99-devlease.conf"));
    assert_eq!(site.names_in("devlease-hooks.d"), [""; 0]);
}

#[test]
fn a_configuration_reaches_the_wrapper_through_a_launcher() {
    for engine in [Engine::Containerd, Engine::Crio, Engine::Podman] {
        let site = Site { config: Some("/srv/it's $(mine).toml"), ..Site::new(engine) };
        site.register(Way::Wrapper);
        let words = shlex::split(&site.read("devlease-launcher")).unwrap();
        let command = ["$DIR/bin/devlease-runtime", "--devlease-config", "/srv/it's $(mine).toml"];
        assert_eq!(words[words.len() - 4..][..3], command);
        assert_eq!(site.ways(), [Way::Wrapper]);
        site.remove();
        assert!(!site.etc().join("devlease-launcher").exists());
    }
}
