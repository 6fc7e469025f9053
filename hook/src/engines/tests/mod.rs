//! Tests of the edits, on files in a temporary folder.

mod cdi;
mod containerd;
mod drop_ins;
mod files;
mod json;
mod nri;
mod places;

use std::fs;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use super::{Engine, Programs, Way};

/// A folder with the programs in `bin`, and one engine's configuration in `etc`.
struct Site {
    dir: TempDir,
    engine: Engine,
    config: Option<&'static str>,
}

impl Site {
    fn new(engine: Engine) -> Self {
        let site = Self { dir: TempDir::new().unwrap(), engine, config: None };
        site.write("../bin/devlease-runtime", "");
        site.write("../bin/devlease-hook", "");
        site.write("../bin/devlease-nri", "");
        site
    }

    fn with(engine: Engine, name: &str, text: &str) -> Self {
        let site = Self::new(engine);
        site.write(name, text);
        site
    }

    fn etc(&self) -> PathBuf {
        self.dir.path().join("etc")
    }

    fn programs(&self) -> Programs {
        Programs::in_folder(self.dir.path().join("bin"), self.config.map(Path::new)).unwrap()
    }

    fn write(&self, name: &str, text: &str) {
        let path = self.etc().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text.replace("$DIR", self.dir.path().to_str().unwrap())).unwrap();
    }

    fn read(&self, name: &str) -> String {
        self.general(&fs::read_to_string(self.etc().join(name)).unwrap())
    }

    fn json(&self, name: &str) -> serde_json::Value {
        serde_json::from_str(&self.read(name)).unwrap()
    }

    fn general(&self, text: &str) -> String {
        text.replace(self.dir.path().to_str().unwrap(), "$DIR")
    }

    /// Registers, checks that a second time changes nothing, and returns the notes.
    #[track_caller]
    fn register(&self, way: Way) -> String {
        let plan = || self.engine.register(&self.etc(), way, &self.programs()).unwrap();
        let first = plan();
        first.apply().unwrap();
        assert_eq!(plan().diff(), "", "the second time");
        self.general(&first.notes.join("\n"))
    }

    /// Removes, and checks that a second time changes nothing.
    #[track_caller]
    fn remove(&self) {
        self.engine.remove(&self.etc()).unwrap().apply().unwrap();
        assert_eq!(self.engine.remove(&self.etc()).unwrap().diff(), "", "the second time");
        assert_eq!(self.ways(), []);
    }

    #[track_caller]
    fn assert_refuses(&self, way: Way, parts: &[&str]) {
        let error = self.engine.register(&self.etc(), way, &self.programs()).unwrap_err();
        let message = self.general(&format!("{error:#}"));
        assert!(parts.iter().all(|part| message.contains(part)), "{message}");
    }

    fn ways(&self) -> Vec<Way> {
        let found = self.engine.registrations(&self.etc()).unwrap();
        assert!(found.iter().all(|it| it.program.starts_with(self.dir.path().join("bin"))));
        found.iter().map(|registration| registration.way).collect()
    }

    fn names_in(&self, folder: &str) -> Vec<String> {
        let entries = fs::read_dir(self.etc().join(folder)).unwrap();
        let mut names: Vec<_> =
            entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }
}
