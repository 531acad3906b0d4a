//! Where libvirt puts a domain's threads.
//!
//! | With systemd-machined | Without |
//! |---|---|
//! | `machine.slice/machine-qemu\x2d1\x2ddb1.scope/libvirt/vcpu0` | `machine/qemu-1-db1.libvirt-qemu/vcpu0` |
//!
//! Before libvirt 7.1 the scope has no `libvirt` in it.

pub const EMULATOR: &str = "emulator";

#[derive(Debug, PartialEq)]
pub struct Thread {
    pub domain_id: u32,
    /// What is left of the domain's name in the cgroup's.
    pub short_name: String,
    /// `emulator`, `vcpu0` or `iothread1`.
    pub name: String,
}

impl Thread {
    pub fn parse(cgroup_path: &str) -> Option<Self> {
        let (above, name) = cgroup_path.rsplit_once('/')?;
        let is_numbered =
            |kind| name.strip_prefix(kind).is_some_and(|number: &str| number.parse::<u32>().is_ok());
        if name != EMULATOR && !is_numbered("vcpu") && !is_numbered("iothread") {
            return None;
        }
        let (_, machine) = above.strip_suffix("/libvirt").unwrap_or(above).rsplit_once('/')?;
        let scope = machine.strip_prefix("machine-").and_then(|rest| rest.strip_suffix(".scope"));
        let machine = scope.or_else(|| machine.strip_suffix(".libvirt-qemu"))?.replace(r"\x2d", "-");
        let (id, short_name) = machine.strip_prefix("qemu-")?.split_once('-')?;
        Some(Self { domain_id: id.parse().ok()?, short_name: short_name.to_owned(), name: name.to_owned() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_layout_has_the_domain_and_the_thread() {
        for path in [
            r"/machine.slice/machine-qemu\x2d12\x2ddb\x2d1.scope/libvirt/vcpu3",
            r"/machine.slice/machine-prod.slice/machine-qemu\x2d12\x2ddb\x2d1.scope/vcpu3",
            "/machine/qemu-12-db-1.libvirt-qemu/vcpu3",
        ] {
            let expected = Thread { domain_id: 12, short_name: "db-1".into(), name: "vcpu3".into() };
            assert_eq!(Thread::parse(path), Some(expected));
        }
        for path in [
            r"/machine.slice/machine-qemu\x2d12\x2ddb.scope/libvirt",
            r"/machine.slice/machine-lxc\x2d12\x2ddb.scope/libvirt/emulator",
            "/machine/qemu-12-db.libvirt-qemu/vcpus",
        ] {
            assert_eq!(Thread::parse(path), None, "{path}");
        }
    }
}
