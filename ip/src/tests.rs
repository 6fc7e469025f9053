//! The catalogue, on folders of its own.

use std::cell::Cell;
use std::fs::{self, File};
use std::path::PathBuf;

use allocator_lib::{Catalogue, Ip};
use rustix::fs::{CWD, FileType, Mode, mknodat};
use tempfile::TempDir;
use test_bundles::samples::{aocx, bit};

use super::stream::SILENT;
use super::*;

pub(super) const MAX_SIZE: u64 = 1000;

/// A catalogue of the folders `ip` and `more`.
pub(super) struct Host {
    dir: TempDir,
    pub(super) catalogue: FileCatalogue,
}

impl Host {
    pub(super) fn new() -> Self {
        let dir = TempDir::new().unwrap();
        let dirs = ["ip", "more"].map(|name| dir.path().join(name)).to_vec();
        let catalogue = FileCatalogue::new(&dir.path().join("state"), dirs, vec![], MAX_SIZE);
        Self { dir, catalogue }
    }

    /// The path of `name`, whose folder then exists.
    pub(super) fn path(&self, name: &str) -> PathBuf {
        let path = self.dir.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    pub(super) fn write(&self, name: &str, bytes: impl AsRef<[u8]>) -> PathBuf {
        fs::write(self.path(name), bytes).unwrap();
        self.path(name)
    }

    pub(super) fn fifo(&self, name: &str) {
        mknodat(CWD, self.path(name), FileType::Fifo, Mode::RUSR, 0).unwrap();
    }

    fn find(&self, name: &str, formats: &[&str]) -> Result<Vec<Ip>, String> {
        find(&self.catalogue, name, formats)
    }
}

pub(super) fn find(
    catalogue: &dyn Catalogue,
    name: &str,
    formats: &[&str],
) -> Result<Vec<Ip>, String> {
    let found = catalogue.find(&name.parse().unwrap(), &"fpga".parse().unwrap(), formats);
    found.map_err(|error| format!("{error:#}"))
}

#[track_caller]
pub(super) fn assert_refused(result: Result<Vec<Ip>, String>, parts: &[&str]) {
    let message = result.unwrap_err();
    assert!(parts.iter().all(|part| message.contains(part)), "{message}");
}

#[test]
fn a_name_in_any_case_has_a_build_per_board_and_a_bad_file_hides_none() {
    let host = Host::new();
    host.write("ip/VAdd.AOCX", aocx("a10", "1", "x"));
    host.write("ip/vadd/broken.aocx", "junk");
    host.write("ip/vadd/s10.aocx", aocx("s10", "2", "x"));
    host.write("ip/vadd/.partial.aocx", aocx("hidden", "3", "x"));
    host.write("ip/vadd.bit", bit("7z020"));
    host.write("ip/vadd2.aocx", aocx("other", "4", "x"));
    host.write("more/vadd.aocx", aocx("agilex", "5", "x"));
    let builds = host.find("vADD", &["aocx"]).unwrap();
    let boards: Vec<_> = builds.iter().map(|ip| ip.board.as_deref().unwrap()).collect();
    assert_eq!(boards, ["a10", "s10", "agilex"]);
    assert_eq!(
        host.catalogue.names().unwrap(),
        ["vadd", "vadd2"].map(|name| name.parse().unwrap())
    );
}

#[test]
fn a_miss_says_where_it_looked_and_what_is_near() {
    let host = Host::new();
    host.write("ip/vadd.bit", bit("7z020"));
    assert_refused(host.find("vad", &["bit"]), &["/ip or ", "/more", "Did you mean \"vadd\"?"]);
    assert_refused(host.find("vadd", &["aocx"]), &["loads .aocx files", "vadd.bit"]);
}

#[test]
fn what_is_no_regular_file_of_a_sane_size_is_refused_by_name() {
    let host = Host::new();
    host.fifo("ip/fifo.bin");
    std::os::unix::fs::symlink("/dev/zero", host.path("ip/zero.bin")).unwrap();
    host.write("ip/empty.bin", "");
    File::create(host.path("ip/huge.bin")).unwrap().set_len(1 << 40).unwrap();
    assert_refused(host.find("fifo", &[]), &["fifo.bin", "not a regular file"]);
    assert_refused(host.find("zero", &[]), &["zero.bin", "not a regular file"]);
    assert_refused(host.find("empty", &[]), &["empty.bin", "is empty"]);
    assert_refused(host.find("huge", &[]), &["huge.bin", "max_ip_size"]);
}

#[test]
fn a_vendor_without_formats_gets_any_file_unparsed() {
    let host = Host::new();
    host.write("ip/vadd.xclbin", "abc");
    host.write("ip/vadd.dtbo", "overlay");
    let [ip] = &host.find("vadd", &[]).unwrap()[..] else { panic!("not one build") };
    assert_eq!(ip.sha256, "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
    assert_refused(host.find("vadd", &["xclbin"]), &["it is no .xclbin file"]);
}

#[test]
fn an_overlay_goes_with_the_bitstream_of_its_name_or_folder() {
    let host = Host::new();
    for name in ["a.bit.bin", "a.dtbo", "b/top.bin", "b/pl.dtbo", "c.bin", "d.dtbo"] {
        host.write(&format!("ip/{name}"), "data");
    }
    let overlay = |name| host.find(name, &["bin"]).unwrap()[0].details.remove(header::OVERLAY);
    assert!(overlay("a").unwrap().ends_with("ip/a.dtbo"));
    assert!(overlay("b").unwrap().ends_with("ip/b/pl.dtbo"));
    assert_eq!(overlay("c"), None);
    assert_eq!(host.catalogue.names().unwrap().len(), 3);
}

#[test]
fn a_file_is_hashed_once_per_change_even_one_that_keeps_its_size_and_time() {
    let host = Host::new();
    let reads = Cell::new(0);
    let hash = || {
        let builds = host.catalogue.builds(&"a".parse().unwrap(), &|_, _| reads.update(|n| n + 1));
        builds.unwrap().remove(0).ip.sha256
    };
    let path = host.write("ip/a.bin", "one");
    let first = hash();
    assert_eq!((hash(), reads.get()), (first.clone(), 1));

    let modified = fs::metadata(&path).unwrap().modified().unwrap();
    File::open(host.write("ip/a.bin", "two")).unwrap().set_modified(modified).unwrap();
    assert_ne!(hash(), first);
    assert_eq!(reads.get(), 2);
}

#[test]
fn files_are_found_where_no_cache_can_be_written() {
    let host = Host::new();
    host.write("state", "not a folder");
    host.write("ip/a.bit", bit("7z020"));
    assert_eq!(host.find("a", &["bit"]).unwrap()[0].sha256.len(), 64);
}

#[test]
fn an_overlay_is_added_and_removed_with_its_last_bitstream() {
    let host = Host::new();
    host.write("build/top.dtbo", "overlay");
    let options = AddOptions { name: Some("vadd".parse().unwrap()), ..AddOptions::default() };
    let builds =
        [host.write("build/top.bit", bit("7z020")), host.write("build/top.bit.bin", "data")]
            .map(|path| host.catalogue.add(&path, &options, SILENT).unwrap());
    host.catalogue.remove(&builds[0]).unwrap();
    assert_eq!(fs::read(host.path("ip/vadd.dtbo")).unwrap(), b"overlay");
    host.catalogue.remove(&builds[1]).unwrap();
    assert_eq!(fs::read_dir(host.path("ip")).unwrap().count(), 0);
}

#[test]
fn a_source_is_checked_and_shown_without_its_secrets() {
    let source = |url: &str, sha256: &str| {
        toml::from_str::<Source>(&format!("name = 'a'\nurl = '{url}'\nsha256 = '{sha256}'"))
    };
    let sha256 = "AB".repeat(32);
    let good = source(" https://me:secret@ip.example/v1/A.XCLBIN?token=secret", &sha256).unwrap();
    assert_eq!(good.to_string(), "https://ip.example/v1/A.XCLBIN");
    let catalogue = FileCatalogue::new("/none".as_ref(), vec![], vec![good], MAX_SIZE);
    let builds = catalogue.builds(&"a".parse().unwrap(), SILENT).unwrap();
    assert!(builds[0].ip.path.ends_with("ab".repeat(32) + ".xclbin"));
    for (url, sha256, advice) in [
        ("https://ip.example/a.bit", "abc", "64 hexadecimal digits"),
        ("file:///srv/a.bit", &sha256, "ip_dirs"),
        ("https://ip.example/download", &sha256, "format = "),
    ] {
        assert!(source(url, sha256).unwrap_err().message().contains(advice), "{url}");
    }
}
