//! Devices in a machine's sysfs, laid out as the kernel does: folders, links and `uevent` files.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;
use std::process::Command;

use crate::machine::Machine;

impl Machine {
    /// Makes `link` lead to `target` by a relative path.
    pub(crate) fn link_up(&self, link: &str, target: &str) {
        let (path, climb) = (self.path(link), "../".repeat(link.matches('/').count() - 2));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::create_dir_all(self.path(target).parent().unwrap()).unwrap();
        let _ = fs::remove_file(&path);
        symlink(climb + target[1..].split_once('/').unwrap().1, path).unwrap();
    }

    /// Adds the device `folder` to a `subsystem`, such as `bus/usb` or `class/tty`.
    pub(crate) fn sysfs_device(&self, folder: &str, subsystem: &str, files: &[(&str, &str)]) {
        self.write(&format!("{folder}/uevent"), "");
        for (file, text) in files {
            self.write(&format!("{folder}/{file}"), format!("{text}\n"));
        }
        let list = if subsystem.starts_with("bus/") { "/devices" } else { "" };
        self.link_up(&format!("/sys/{subsystem}{list}/{}", name(folder)), folder);
        self.link_up(&format!("{folder}/subsystem"), &format!("/sys/{subsystem}"));
    }

    /// Adds a PCI function below the `bridges`, the first of which is its root, and returns its folder.
    pub(crate) fn pci_function(&self, path: &str, driver: &str, files: &[(&str, &str)]) -> String {
        let folder = format!("/sys/devices/{path}");
        self.sysfs_device(&folder, "bus/pci", files);
        let driver = format!("/sys/bus/pci/drivers/{driver}");
        self.link_up(&format!("{driver}/{}", name(path)), &folder);
        self.link_up(&format!("{folder}/driver"), &driver);
        folder
    }

    /// Gives the device `parent` a member of `class` with the node `/dev/NODE`, and returns its numbers.
    pub(crate) fn class_node(&self, parent: &str, class: &str, node: &str) -> String {
        let path = format!("/dev/{node}");
        self.node(&path);
        let number = self.path(&path).metadata().unwrap().rdev();
        let (major, minor) = (rustix::fs::major(number), rustix::fs::minor(number));
        let (folder, dev) =
            (format!("{parent}/{class}/{}", name(node)), format!("{major}:{minor}"));
        let uevent = format!("MAJOR={major}\nMINOR={minor}\nDEVNAME={node}");
        self.sysfs_device(
            &folder,
            &format!("class/{class}"),
            &[("uevent", &uevent), ("dev", &dev)],
        );
        if !parent.ends_with("/virtual") {
            self.link_up(&format!("{folder}/device"), parent);
        }
        self.link_up(&format!("/sys/dev/char/{dev}"), &folder);
        dev
    }

    /// Runs an unpacked `program` where the machine's sysfs is /sys, and `dev` is /dev. The variable
    /// `THROUGH` can name a command that starts it.
    pub(crate) fn real(&self, program: &Path, dev: &Path) -> Command {
        let script = r#"
            mkdir -p "$2/devices/system" "$3/shm" "$4" && mount --bind /sys/devices/system "$2/devices/system" &&
            mount --rbind "$2" /sys && mount --bind "$3" /dev && mount --bind "$4" /run &&
            program=$1 && shift 4 && exec $THROUGH "$program" "$@""#;
        let libraries = format!("../root/usr/lib/{}-linux-gnu", std::env::consts::ARCH);
        let libraries = program.parent().unwrap().join(libraries);
        let mut command = self.host.command("unshare");
        command.args(["--mount", "sh", "-c", script, "sh"]).arg(program);
        command.arg(self.path("/sys")).arg(dev).arg(self.path("/run"));
        command.env("LD_LIBRARY_PATH", format!("{0}:{0}/libibverbs", libraries.display()));
        command
    }
}

fn name(path: &str) -> &str {
    Path::new(path).file_name().unwrap().to_str().unwrap()
}
