//! A device must be within its owner's reach, and no one else's.

use std::sync::Arc;

use crate::model::{Actor, DeviceNode, DeviceNumber, Fault, Rule, Severity, WorkloadName};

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
