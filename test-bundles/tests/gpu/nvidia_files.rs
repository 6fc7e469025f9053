//! Whole trees of a driver's files, and images that have glibc's real loader and ldconfig.

use std::env::consts::ARCH;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use test_bundles::{Bundle, Run, compiled};

use crate::machine::{Machine, project_file};
use crate::nvidia_machine::{VERSION, bus_id};

/// Those of driver 580, each with the end of its soname unless that is the file's own.
const LIBRARIES: &str = "cuda:1 cudadebugger:1 nvcuvid:1 nvoptix:1 EGL_nvidia:0 GLESv1_CM_nvidia:1 \
    GLESv2_nvidia:2 GLX_nvidia:0 nvidia-allocator:1 nvidia-cfg:1 nvidia-eglcore nvidia-encode:1 \
    nvidia-fbc:1 nvidia-glcore nvidia-glsi nvidia-glvkspirv nvidia-gpucomp nvidia-gtk3 nvidia-ml:1 \
    nvidia-ngx:1 nvidia-nvvm:4 nvidia-opencl:1 nvidia-opticalflow:1 nvidia-pkcs11-openssl3 \
    nvidia-present nvidia-ptxjitcompiler:1 nvidia-rtcore nvidia-tls nvidia-vksc-core:1 \
    nvidia-vulkan-producer nvidia-wayland-client";

const OTHER_FILES: &str = "/etc/OpenCL/vendors/nvidia.icd /usr/share/vulkan/icd.d/nvidia_icd.json \
    /usr/share/vulkan/icd.d/nvidia_icd.ARCH.json /usr/share/vulkan/implicit_layer.d/nvidia_layers.json \
    /usr/share/glvnd/egl_vendor.d/10_nvidia.json /usr/share/nvidia/nvoptix.bin \
    /usr/share/egl/egl_external_platform.d/15_nvidia_gbm.json \
    /usr/share/egl/egl_external_platform.d/10_nvidia_wayland.json \
    /usr/share/egl/egl_external_platform.d/20_nvidia_xcb.json \
    /usr/share/X11/xorg.conf.d/nvidia-drm-outputclass.conf /usr/lib/xorg/modules/drivers/nvidia_drv.so \
    /usr/lib/xorg/modules/extensions/libglxserver_nvidia.so.VERSION \
    /lib/firmware/nvidia/VERSION/gsp_ga10x.bin /run/nvidia-persistenced/socket /tmp/nvidia-mps/control";

const PROGRAMS: &str =
    "debugdump persistenced cuda-mps-control cuda-mps-server imex imex-ctl xconfig";

pub(crate) const CSV_DIR: &str = "/etc/nvidia-container-runtime/host-files-for-container.d";

pub(crate) fn multiarch() -> String {
    format!("/usr/lib/{ARCH}-linux-gnu")
}

/// A library that knows `whose` it is, from more C `source` and compiler `options`.
pub(crate) fn library_from(soname: &str, whose: &str, source: &str, options: &[&str]) -> Vec<u8> {
    let soname = format!("-Wl,-soname,{soname}");
    let options = [&["-shared", "-nostdlib", &soname], options].concat();
    compiled(&format!("const char whose[] = \"{whose}\";\n{source}"), &options)
}

/// The same with nothing more, and without a run of the compiler for each.
pub(crate) fn library(soname: &str, whose: &str) -> Vec<u8> {
    const ROOM: usize = 64;
    static BLANK: LazyLock<Vec<u8>> =
        LazyLock::new(|| library_from(&"N".repeat(ROOM), &"W".repeat(ROOM), "", &[]));
    let mut bytes = BLANK.clone();
    for (letter, text) in [(b'N', soname), (b'W', whose)] {
        let at = bytes.windows(ROOM).position(|part| part == [letter; ROOM]).unwrap();
        bytes[at..=at + text.len()].copy_from_slice(format!("{text}\0").as_bytes());
    }
    bytes
}

/// A forward-compatible libcuda, with the `note` that those of CUDA 12 and later have.
pub(crate) fn libcuda_with_note(note: &str) -> Vec<u8> {
    let size = note.len() + 1;
    let source = format!(
        "__attribute__((section(\".note.cuda.fwd_compatibility\"), aligned(4), used)) static const \
         struct {{ int sizes[3]; char name[20], text[{size}]; }} note = \
         {{ {{19, {size}, 1}}, \"NVIDIA Corporation\", {note:?} }};"
    );
    library_from("libcuda.so.1", "compat", &source, &[])
}

impl Machine {
    pub(crate) fn link(&self, absolute: &str, target: &str) {
        fs::create_dir_all(self.path(absolute).parent().unwrap()).unwrap();
        symlink(target, self.path(absolute)).unwrap();
    }

    /// Installs a library of the host's as a package and ldconfig would.
    pub(crate) fn add_library(&self, folder: &str, file: &str, soname: &str) {
        self.write(&format!("{folder}/{file}"), library(soname, "host"));
        if soname != file {
            self.link(&format!("{folder}/{soname}"), file);
        }
    }

    /// Installs all the files of a driver, and gives the first card its DRM nodes.
    pub(crate) fn with_driver(self) -> Self {
        let folder = multiarch();
        for entry in LIBRARIES.split(' ') {
            let (name, end) = entry.split_once(':').unwrap_or((entry, VERSION));
            self.add_library(
                &folder,
                &format!("lib{name}.so.{VERSION}"),
                &format!("lib{name}.so.{end}"),
            );
        }
        for name in ["cuda", "nvcuvid", "nvidia-ml", "nvidia-encode"] {
            self.link(&format!("{folder}/lib{name}.so"), &format!("lib{name}.so.1"));
        }
        for name in ["gbm", "wayland", "xcb"].map(|name| format!("libnvidia-egl-{name}.so.1")) {
            self.add_library(&folder, &format!("{name}.1.2"), &name);
        }
        self.add_library(&folder, "libnvidia-nvvm70.so.4", "libnvidia-nvvm70.so.4");
        let vdpau = format!("libvdpau_nvidia.so.{VERSION}");
        self.add_library(&format!("{folder}/vdpau"), &vdpau, "libvdpau_nvidia.so.1");
        for file in OTHER_FILES.replace("ARCH", ARCH).replace("VERSION", VERSION).split(' ') {
            self.write(file, file);
        }
        for name in PROGRAMS.split(' ') {
            self.install(&format!("/usr/bin/nvidia-{name}"), name);
        }
        self.node("/dev/nvidia-modeset");
        for (node, kind) in [("card1", "card"), ("renderD128", "render")] {
            self.write(&format!("/sys/bus/pci/devices/{}/drm/{node}/dev", bus_id(0)), "");
            self.node(&format!("/dev/dri/{node}"));
            self.link(&format!("/dev/dri/by-path/pci-{}-{kind}", bus_id(0)), &format!("../{node}"));
        }
        self
    }

    /// Has nvidia-smi tell what an image can require.
    pub(crate) fn describe_cards(&self, cuda: &str, brand: &str, arch: &str) {
        let report = format!("CUDA Version : {cuda}\nGPU 0\n    Product Brand : {brand}\n");
        self.write("/smi/report", report);
        let query = fs::read_to_string(self.path("/smi/query")).unwrap();
        let values = ["compute_cap"].into_iter().chain(std::iter::repeat(arch));
        let lines = query.lines().zip(values).map(|(line, value)| format!("{line}, {value}\n"));
        self.write("/smi/query", lines.collect::<String>());
    }

    /// Makes it an Orin with JetPack 6, whose lists have been through an editor on Windows.
    pub(crate) fn with_jetpack(self) -> Self {
        let folder = format!("{}/nvidia", multiarch());
        self.load_module("540.4.0");
        for node in ["nvgpu/igpu0/ctrl", "nvhost-gpu", "nvmap", "dri/renderD128", "unlisted"] {
            self.node(&format!("/dev/{node}"));
        }
        self.add_library(&folder, "libcuda.so.1.1", "libcuda.so.1");
        self.add_library(&folder, "libnvrm_gpu.so", "libnvrm_gpu.so");
        self.link(&format!("{folder}/libcuda.so"), "libcuda.so.1");
        self.link(&format!("{}/libcuda.so", multiarch()), "nvidia/libcuda.so");
        self.write("/lib/firmware/tegra23x/nvhost_nvdec.fw", "firmware");
        let report = "CUDA Version : 12.6\nGPU 0\n    Product Name : Orin (nvgpu)";
        self.install("/usr/sbin/nvidia-smi", &format!("#!/bin/sh\necho '{report}'\n"));
        let devices = "dev, /dev/dri/renderD*\r\ndev, /dev/fb0\r\n\r\ndev, /dev/nvhost-gpu\r\n\
                       dev,/dev/nvgpu/igpu0/ctrl\r\n dev , /dev/nvmap";
        self.write(&format!("{CSV_DIR}/devices.csv"), devices);
        let drivers = format!(
            "lib, {folder}/libcuda.so.1.1\nlib, {folder}/libnvrm_gpu.so\nlib, {folder}/libgone.so\n\
             sym, {}/libcuda.so\nsym, {folder}/libcuda.so.1\ndir, /lib/firmware/tegra23x\n\
             lib, /usr/sbin/nvidia-smi\n",
            multiarch()
        );
        self.write(&format!("{CSV_DIR}/drivers.csv"), drivers);
        self
    }
}

/// The root of a bundle, with glibc, ldconfig and the program `whose`.
pub(crate) struct Image(pub(crate) PathBuf);

impl Image {
    pub(crate) fn of(bundle: &Bundle) -> Self {
        static WHOSE: LazyLock<Vec<u8>> = LazyLock::new(|| {
            compiled(
                &fs::read_to_string(project_file("test-bundles/tests/gpu/whose.c")).unwrap(),
                &[],
            )
        });
        let image = Self(bundle.rootfs());
        image.add("/etc/ld.so.conf", "include /etc/ld.so.conf.d/*.conf\n");
        image.add("/etc/ld.so.conf.d/opt.conf", "/opt/lib\n/lib64\n");
        image.add("/tmp/whose", &*WHOSE);
        let script = r#"install tmp/whose /sbin/ldconfig bin; rm tmp/whose
            for file in $(ldd bin/whose | grep -o '/[^ ]*'); do install -D "$file" ".$file"; done"#;
        Command::new("sh").args(["-ec", script]).current_dir(&image.0).ok();
        image
    }

    pub(crate) fn path(&self, absolute: &str) -> PathBuf {
        self.0.join(Path::new(absolute).strip_prefix("/").unwrap())
    }

    pub(crate) fn add(&self, absolute: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(absolute).parent().unwrap()).unwrap();
        fs::write(self.path(absolute), contents).unwrap();
    }

    /// Runs ldconfig, as the image's build would.
    pub(crate) fn ldconfig(&self, options: &[&str]) -> String {
        Command::new("/sbin/ldconfig").arg("-r").arg(&self.0).args(options).ok()
    }

    /// Installs a driver's libcuda into it, as a careless build does.
    pub(crate) fn with_stale_driver(self) -> Self {
        self.add("/opt/lib/libcuda.so.470.1", library("libcuda.so.1", "stale"));
        self.add("/opt/lib/libown.so.2.0", library("libown.so.2", "image"));
        self.ldconfig(&[]);
        self
    }

    /// Installs CUDA's package of forward-compatibility libraries.
    pub(crate) fn add_compat(&self, folder: &str, version: &str, libcuda: &[u8]) {
        let compiler = library("libnvidia-ptxjitcompiler.so.1", "compat");
        for (name, bytes) in [("libcuda", libcuda), ("libnvidia-ptxjitcompiler", &compiler)] {
            let path = format!("/usr/local/cuda-13/{folder}/{name}.so");
            self.add(&format!("{path}.{version}"), bytes);
            symlink(format!("{name}.so.{version}"), self.path(&format!("{path}.1"))).unwrap();
        }
        symlink("/usr/local/cuda-13", self.path("/usr/local/cuda")).unwrap();
    }
}
