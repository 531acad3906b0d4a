//! A finding's `key`. Silences and users' own records hold keys, so the form here must never change.

use super::Scope;
use crate::model::{CgroupId, Fault, Resource, optional_in_key};

/// FNV-1a of the scope, the rule, what the fault is about and the workload's name, with a space between them. The name
/// is there because a cgroup's id comes up again after a reboot.
pub fn key_of(scope: Scope, fault: &Fault) -> String {
    let workload = optional_in_key(fault.workload.as_ref().map(|workload| &*workload.name));
    let text = format!("{} {} {} {workload}", scope_in_key(scope), fault.rule, fault.about);
    format!("{:016x}", const_fnv1a_hash::fnv1a_hash_str_64(&text))
}

fn scope_in_key(scope: Scope) -> String {
    let (name, resource) = match scope {
        Scope::Ledger => ("Ledger", ""),
        Scope::Brake => ("Brake", ""),
        Scope::DeviceNodes => ("DeviceNodes", ""),
        Scope::Holds => ("Holds", ""),
        Scope::Lockouts => ("Lockouts", ""),
        Scope::Sockets => ("Sockets", ""),
        Scope::PromisedSockets => ("PromisedSockets", ""),
        Scope::Mounts => ("Mounts", ""),
        Scope::NriDuplicates => ("NriDuplicates", ""),
        Scope::NriPlugins => ("NriPlugins", ""),
        Scope::Disputes => ("Disputes", ""),
        Scope::Config => ("Config", ""),
        Scope::Alignment => ("Alignment", ""),
        Scope::PublishedTopology => ("PublishedTopology", ""),
        Scope::Admissions => ("Admissions", ""),
        Scope::Cpuset(_, Resource::Cpus) => ("Cpuset", ", Cpus"),
        Scope::Cpuset(_, Resource::Mems) => ("Cpuset", ", Mems"),
        Scope::CpuHealth(_) => ("CpuHealth", ""),
        Scope::Tasks(_) => ("Tasks", ""),
        Scope::Descriptors(_) => ("Descriptors", ""),
        Scope::Reach(_) => ("Reach", ""),
        Scope::Start(_) => ("Start", ""),
        Scope::Intruders(_) => ("Intruders", ""),
    };
    match scope.cgroup() {
        Some(CgroupId(id)) => format!("{name}(CgroupId({id}){resource})"),
        None => name.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Rule, WorkloadName};

    #[test]
    fn keys_are_those_of_the_first_release() {
        let fault = |rule| Fault::new(rule, String::new());
        let name = |name: &str| WorkloadName { name: name.into(), ..WorkloadName::default() }.into();
        let (cpus, descriptors) =
            (Scope::Cpuset(CgroupId(42), Resource::Cpus), Scope::Descriptors(CgroupId(7)));
        for (scope, fault, key) in [
            (Scope::Ledger, fault(Rule::LedgerUnusable).about("/a"), "3137a7350cb27a31"),
            (cpus, fault(Rule::CpuDoublePin).of(&name("n/s/main")).about("n/a/main"), "0d483d40cb4ada84"),
            (descriptors, fault(Rule::DeviceForeign).of(&name("é\"'\n")), "6b418fe0ce2a8386"),
        ] {
            assert_eq!(key_of(scope, &fault), key);
        }
    }
}
