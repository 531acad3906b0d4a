//! From a PCI function to its nodes, and back.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use allocguard_core::model::{DeviceKind, DeviceNode, DeviceNumber, Hardware, Interface};

use crate::host::files::names_in;

const PCI: &str = "/sys/bus/pci/devices";
/// Each class of node that a function can have, and the folder of its nodes.
const CLASSES: [(&str, &str); 5] = [
    ("vfio-dev", "/dev/vfio/devices"),
    ("drm", "/dev/dri"),
    ("infiniband_verbs", "/dev/infiniband"),
    ("accel", "/dev/accel"),
    ("uio", "/dev"),
];

/// The kernel's spelling of a PCI address, if `text` is one.
pub fn pci_address(text: &str) -> Option<String> {
    let (domain, rest) = text.split_once(':')?;
    let is_hex = |digits: &[u8]| digits.iter().all(u8::is_ascii_hexdigit);
    let [b0, b1, b':', d0, d1, b'.', function] = *rest.as_bytes() else { return None };
    ((4..=5).contains(&domain.len()) && is_hex(domain.as_bytes()) && is_hex(&[b0, b1, d0, d1, function]))
        .then(|| text.to_lowercase())
}

fn link_name(link: PathBuf) -> Option<String> {
    Some(fs::read_link(link).ok()?.file_name()?.to_str()?.to_owned())
}

/// A function as it is now, and the paths of the nodes that lead to it.
pub fn function(address: &str) -> (Hardware, Vec<String>) {
    let directory = Path::new(PCI).join(address);
    let driver = link_name(directory.join("driver"));
    // The link is made anew each time.
    let binding = driver.as_ref().and_then(|_| fs::symlink_metadata(directory.join("driver")).ok());
    let may_have_interface = driver.as_ref().is_some_and(|name| !name.contains("vfio"));
    let hardware = Hardware {
        id: address.to_owned(),
        present: driver.is_some() || directory.exists(),
        driver,
        binding: binding.map(|link| link.ino()),
        interface: if may_have_interface { interface_of(&directory) } else { Interface::None },
        iommu_group: link_name(directory.join("iommu_group")).and_then(|group| group.parse().ok()),
    };
    let in_class = |(class, folder): (&str, &'static str)| {
        names_in(directory.join(class)).into_iter().map(move |name| format!("{folder}/{name}"))
    };
    let mut paths: Vec<_> = CLASSES.into_iter().flat_map(in_class).collect();
    if let Some(group) =
        hardware.iommu_group.filter(|_| hardware.driver.as_ref().is_some_and(|name| name.contains("vfio")))
    {
        paths.extend([format!("/dev/vfio/{group}"), format!("/dev/vfio/noiommu-{group}")]);
    }
    paths.retain(|path| Path::new(path).exists());
    (hardware, paths)
}

/// The folder shows only the interfaces of the namespace in which sysfs was mounted.
fn interface_of(function: &Path) -> Interface {
    match fs::read_dir(function.join("net")).map(|mut names| names.next()) {
        Ok(Some(_)) => Interface::OnTheHost,
        Ok(None) => Interface::Elsewhere,
        Err(_) => Interface::None,
    }
}

/// Of the functions of one IOMMU group, the first whose driver keeps VFIO from using it. Asking the group itself
/// would take it from its owner.
pub fn blocker_among(functions: &[String]) -> Option<(String, String)> {
    let blocks = |address: &String| {
        let directory = Path::new(PCI).join(address);
        let driver = link_name(directory.join("driver"))?;
        let is_bridge =
            || fs::read_to_string(directory.join("class")).is_ok_and(|class| class.starts_with("0x0604"));
        (!driver.contains("vfio") && driver != "pci-stub" && !is_bridge()).then(|| (address.clone(), driver))
    };
    functions.iter().filter(|_| functions.len() > 1).find_map(blocks)
}

/// Fills in what the kernel says about a node of this name: the functions behind it, and its number.
pub fn trace(node: &mut DeviceNode) {
    let Some((folder, name)) = node.host_path.rsplit_once('/') else { return };
    let class = match node.vfio_group() {
        Some(group) => {
            node.leads_to = names_in(format!("/sys/kernel/iommu_groups/{group}/devices"));
            node.blocked_by = blocker_among(&node.leads_to);
            Path::new("/sys/class/vfio").join(name)
        }
        None => {
            let of_folder = CLASSES.iter().filter(|(_, own)| folder.ends_with(own));
            let mut entries = of_folder.map(|(class, _)| Path::new("/sys/class").join(class).join(name));
            let Some(entry) = entries.find(|entry| entry.exists()) else { return };
            node.leads_to.extend(function_above(&entry));
            entry
        }
    };
    let file = class.join("dev");
    let stated = fs::read_to_string(&file).ok().and_then(|text| {
        let (major, minor) = text.trim().split_once(':')?;
        Some(DeviceNumber { kind: DeviceKind::Char, major: major.parse().ok()?, minor: minor.parse().ok()? })
    });
    node.contradicted_by = stated
        .filter(|stated| Some(*stated) != node.number)
        .map(|stated| (file.display().to_string(), stated));
}

fn function_above(entry: &Path) -> Option<String> {
    entry.canonicalize().ok()?.iter().rev().find_map(|name| pci_address(name.to_str()?))
}

fn by_number(kind: DeviceKind) -> &'static Path {
    Path::new(if kind == DeviceKind::Char { "/sys/dev/char" } else { "/sys/dev/block" })
}

fn entry_of(DeviceNumber { kind, major, minor }: DeviceNumber) -> PathBuf {
    by_number(kind).join(format!("{major}:{minor}"))
}

/// The host's node for this number: the `likely` path, or the one that the kernel names.
pub fn node_path(number: DeviceNumber, likely: &str) -> Option<String> {
    let details = fs::read_to_string(entry_of(number).join("uevent")).unwrap_or_default();
    let named = details.lines().find_map(|line| Some(format!("/dev/{}", line.strip_prefix("DEVNAME=")?)));
    let leads_to_it = |path: &String| super::number_at(path) == Some(number);
    [Some(likely.to_owned()), named].into_iter().flatten().find(leads_to_it)
}

/// Differs for each device that has had this number.
pub fn registration(number: DeviceNumber) -> Option<u64> {
    fs::metadata(entry_of(number)).ok().map(|entry| entry.ino())
}

/// How many devices the kernel has under this major number.
pub fn count_with_major(DeviceNumber { kind, major, .. }: DeviceNumber) -> usize {
    let prefix = format!("{major}:");
    names_in(by_number(kind)).iter().filter(|name| name.starts_with(&prefix)).count()
}

/// Whether a number that led to these functions is in use again. Their nodes go when the number is freed.
pub fn is_reused(number: DeviceNumber, led_to: &[String]) -> bool {
    let entry = entry_of(number);
    let Some(name) = link_name(entry.clone()) else { return false };
    let group = name.trim_start_matches("noiommu-");
    let mut leads_to = names_in(format!("/sys/kernel/iommu_groups/{group}/devices"));
    leads_to.extend(function_above(&entry));
    !leads_to.iter().any(|address| led_to.contains(address))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_address_is_one() {
        assert_eq!(pci_address("0000:3B:02.7").as_deref(), Some("0000:3b:02.7"));
        assert!(pci_address("10000:01:00.0").is_some());
        for other in ["3b:02.7", "0000:3b:02.7-1", "../.:3b:02.7", "GPU-1::2", "é:é"] {
            assert_eq!(pci_address(other), None, "{other}");
        }
    }
}
