//! A device must be within its owner's reach, and no one else's.

use std::sync::Arc;

use crate::model::{Actor, DeviceNode, DeviceNumber, Fault, Rule, Severity, Shut, WorkloadName};

/// How a workload was found with a device.
#[derive(Clone, Copy)]
pub enum Access {
    Opened,
    Attempted,
    Holds,
}

/// With no `owner`, the device is unallocated.
pub fn foreign(
    opener: &Arc<WorkloadName>,
    owner: Option<&Arc<WorkloadName>>,
    (number, host_path): (DeviceNumber, &str),
    (actor, access): (&Actor, Access),
) -> Fault {
    let did = match access {
        Access::Opened => "opened",
        Access::Attempted => "tried to open",
        Access::Holds => "has a descriptor for",
    };
    let whose = owner.map_or_else(|| "unallocated".to_owned(), |owner| format!("allocated to {owner}"));
    let message = format!(
        "{actor} in {opener} {did} {host_path} ({number}), which is {whose}; request the device, or declare the \
         workload as infrastructure."
    );
    let fault = Fault::new(Rule::DeviceForeign, message)
        .of(opener)
        .by(Some(actor))
        .about(format!("{number} {whose}"))
        .comparing("no access", format!("{host_path} ({number})"));
    match owner {
        Some(owner) => fault.against(owner),
        None => fault.with_severity(Severity::Warning),
    }
}

/// The `foreign` access of a pod that may be a node agent.
pub fn by_possible_observer(foreign: Fault, plumbing: &str) -> Fault {
    let (what, _) = foreign.message.rsplit_once("; ").unwrap_or_default();
    let message = format!(
        "{what}. It mounts {plumbing}, and only its spec can tell whether it is a node agent; let allocguard read the \
         Kubernetes API, or declare the pod as infrastructure."
    );
    Fault { message, ..foreign }.with_severity(Severity::Warning)
}

pub fn locked_out(
    owner: &Arc<WorkloadName>,
    (number, host_path): (DeviceNumber, &str),
    actor: &Actor,
) -> Fault {
    let message = format!(
        "{owner} cannot open its {host_path} ({number}), since {actor} on the host has it open and it has room for \
         one user; stop that process."
    );
    let fault = Fault::new(Rule::DeviceUnusable, message).of(owner).by(Some(actor));
    fault.about(format!("{owner} {number}")).comparing(host_path, "open on the host")
}

pub fn shut_out(owner: &Arc<WorkloadName>, node: &DeviceNode, shut: Shut) -> Fault {
    let (path, Shut { mode, owner: (uid, gid), user: (user, group) }) =
        (node.container_path.as_deref().unwrap_or_default(), shut);
    let message = format!(
        "{owner} runs as {user}:{group}, and its {path} has mode {mode:04o} and belongs to {uid}:{gid}, so an open fails \
         with EACCES; turn on the runtime's device_ownership_from_security_context, or change the node's mode or group."
    );
    let fault =
        Fault::new(Rule::DeviceUnusable, message).of(owner).about(path).with_severity(Severity::Warning);
    fault.comparing(format!("access for {user}:{group}"), format!("{mode:04o} {uid}:{gid}"))
}

pub fn no_uvm(owner: &Arc<WorkloadName>, path: &str) -> Fault {
    let message = format!(
        "{owner} has a GPU and asks for compute, but has no {path}, so CUDA will fail; load nvidia-uvm on the host, \
         make any CDI spec anew, and restart the container."
    );
    Fault::new(Rule::DeviceMissing, message).of(owner).about(path).comparing(path, "absent in the container")
}

pub fn missing_inside(owner: &Arc<WorkloadName>, node: &DeviceNode) -> Fault {
    let (host_path, path) = (&node.host_path, node.container_path.as_deref().unwrap_or_default());
    let message = format!(
        "{owner} was given {host_path}, but has no node {path} inside its container; restart the container."
    );
    Fault::new(Rule::DeviceMissing, message).of(owner).about(path).comparing(path, "absent in the container")
}

pub fn wrong_inside(
    owner: &Arc<WorkloadName>,
    node: &DeviceNode,
    right: DeviceNumber,
    found: DeviceNumber,
) -> Fault {
    let (host_path, path) = (&node.host_path, node.container_path.as_deref().unwrap_or_default());
    let message = format!(
        "{path} in {owner} is {found}, but the {host_path} that it was given is {right}; restart the container."
    );
    Fault::new(Rule::DeviceMismatch, message).of(owner).about(path).comparing(right, found)
}

pub fn revoked(owner: &Arc<WorkloadName>, node: &DeviceNode, number: DeviceNumber, filter: &str) -> Fault {
    let host_path = &node.host_path;
    let message = format!(
        "{owner} is denied its own {host_path} ({number}) by {filter}; restart the container, and have the device \
         passed to the runtime so that every filter knows of it."
    );
    Fault::new(Rule::DeviceRevoked, message)
        .of(owner)
        .about(number)
        .comparing(format!("{host_path} ({number})"), "denied")
}

pub fn revoked_again_and_again(owner: &Arc<WorkloadName>) -> Fault {
    let message = format!(
        "Something keeps taking its devices away from {owner}, so allocguard has stopped restoring them; find what \
         updates the container's device rules."
    );
    Fault::new(Rule::WriterFight, message).of(owner)
}
