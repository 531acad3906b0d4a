//! The small guest's spare PCI functions, which are real, and NVIDIA's GPUs, which are files.

use std::fs;
use std::os::fd::AsRawFd;
use std::path::Path;

use super::{sh, try_sh};

const MADE_UP: &str = "/sys/bus/pci/devices /sys/class /sys/kernel/iommu_groups";

pub fn reset() {
    try_sh(&format!("umount /proc/driver {MADE_UP}"));
    sh("cd /dev && rm -rf nvidia* dri infiniband kfd vfio/noiommu-* vfio/devices");
    if Function::BOTH.iter().any(|function| !function.directory().exists()) {
        sh("echo 1 > /sys/bus/pci/rescan");
    }
    Function::BOTH
        .iter()
        .filter(|function| function.directory().join("driver").exists())
        .for_each(|one| one.unbind());
}

#[derive(Clone, Copy)]
pub struct Function(pub &'static str);

impl Function {
    pub const BOTH: [Self; 2] = [Self("0000:00:10.0"), Self("0000:00:11.0")];

    /// With an IOMMU, these two are in one group. The second has a driver of the host's.
    pub const SIBLINGS: [Self; 2] = [Self("0000:00:12.0"), Self("0000:00:12.1")];

    pub fn directory(self) -> std::path::PathBuf {
        Path::new("/sys/bus/pci/devices").join(self.0)
    }

    pub fn bind(self, driver: &str) {
        fs::write(self.directory().join("driver_override"), driver).unwrap();
        fs::write("/sys/bus/pci/drivers_probe", self.0).unwrap();
        assert!(fs::read_link(self.directory().join("driver")).unwrap().ends_with(driver));
    }

    pub fn unbind_command(self) -> String {
        format!("/bin/echo {} > {}/driver/unbind", self.0, self.directory().display())
    }

    pub fn unbind(self) {
        sh(&self.unbind_command());
    }

    pub fn group(self) -> String {
        fs::read_link(self.directory().join("iommu_group"))
            .unwrap()
            .file_name()
            .unwrap()
            .display()
            .to_string()
    }

    /// Asks VFIO itself.
    pub fn has_viable_group(self) -> bool {
        const GET_STATUS: nix::libc::c_ulong = 0x3b67;
        let group =
            fs::File::options().read(true).write(true).open(format!("/dev/vfio/{}", self.group())).unwrap();
        let mut status = [8_u32, 0];
        // SAFETY: the call writes two integers, and the first says that there is room for just those.
        assert_eq!(unsafe { nix::libc::ioctl(group.as_raw_fd(), GET_STATUS, status.as_mut_ptr()) }, 0);
        status[1] & 1 == 1
    }

    /// Hides the real functions and classes, for what no kernel here can show.
    pub fn make_up_sysfs() {
        sh(&format!("for folder in {MADE_UP}; do mount -t tmpfs none $folder; done"));
    }

    /// Makes it up with this driver, and with a node of this class, for which a spare terminal stands in.
    pub fn make_up(self, driver: &str, class: &str, node: &str, minor: u32) {
        let (directory, name) = (self.directory().display().to_string(), node.rsplit('/').next().unwrap());
        sh(&format!(
            "mkdir -p {directory}/{class}/{name} /sys/class/{class} $(dirname {node}) && ln -s {driver} {directory}/driver"
        ));
        sh(&format!("ln -s {directory}/{class}/{name} /sys/class/{class}/ && mknod {node} c 4 {minor}"));
    }

    /// Puts a made-up function into a group of VFIO's no-IOMMU mode.
    pub fn make_up_group(self, group: u32) {
        let (link, folder) =
            (self.directory().join("iommu_group"), format!("/sys/kernel/iommu_groups/{group}"));
        sh(&format!(
            "rm -rf {folder} && mkdir -p {folder}/devices/{} && ln -sfn {folder} {}",
            self.0,
            link.display()
        ));
        try_sh(&format!("mknod /dev/vfio/noiommu-{group} c 4 {}", 30 + group));
    }
}

/// A made-up `/proc/driver/nvidia` with two GPUs. Spare terminals stand in for their nodes.
pub struct Gpus;

impl Gpus {
    pub const UUIDS: [&str; 2] =
        ["GPU-aaaaaaaa-0000-0000-0000-000000000000", "GPU-bbbbbbbb-0000-0000-0000-000000000000"];

    /// The first GPU has minor 1, since order and minor need not agree.
    pub fn install() {
        sh("mount -t tmpfs none /proc/driver && mkdir /dev/nvidia-caps");
        let nodes = [
            "nvidia0",
            "nvidia1",
            "nvidiactl",
            "nvidia-caps/nvidia-cap12",
            "nvidia-caps/nvidia-cap13",
            "nvidia-caps/nvidia-cap21",
            "nvidia-caps/nvidia-cap22",
        ];
        for (minor, name) in (40..).zip(nodes) {
            sh(&format!("mknod /dev/{name} c 4 {minor}"));
        }
        for (instance, minor) in [("gi1", 12), ("gi1/ci0", 13), ("gi2", 21), ("gi2/ci0", 22)] {
            write(
                &format!("capabilities/gpu1/mig/{instance}/access"),
                &format!("DeviceFileMinor: {minor}\nDeviceFileMode: 292\n"),
            );
        }
        Self::describe(0, Self::UUIDS[0], 1);
        Self::describe(1, Self::UUIDS[1], 0);
    }

    pub fn describe(index: usize, uuid: &str, minor: u32) {
        let text = format!("Model: \t\t Lab\nGPU UUID: \t {uuid}\nDevice Minor: \t {minor}\n");
        write(&format!("gpus/0000:0{index}:00.0/information"), &text);
    }

    pub fn remove(index: usize) {
        fs::remove_dir_all(format!("/proc/driver/nvidia/gpus/0000:0{index}:00.0")).unwrap();
    }
}

fn write(name: &str, content: &str) {
    let path = Path::new("/proc/driver/nvidia").join(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    super::replace_file(path.to_str().unwrap(), content);
}
