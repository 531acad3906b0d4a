//! A pod must not start before its device plugin is there.

use std::sync::Arc;
use std::time::SystemTime;

use crate::model::{Action, DeviceAllocation, Fault, Rule, Severity, WorkloadName};

fn fault(name: &Arc<WorkloadName>, allocation: &DeviceAllocation, message: String) -> Fault {
    let about = format!("{} {}", allocation.holder.member, allocation.resource);
    Fault::new(Rule::DeviceNotReady, message)
        .of(name)
        .about(about)
        .comparing(devices(allocation), "not ready")
}

fn devices(allocation: &DeviceAllocation) -> String {
    format!("{} ({})", allocation.ids.join(", "), allocation.resource)
}

pub fn held(name: &Arc<WorkloadName>, allocation: &DeviceAllocation, until: SystemTime) -> Fault {
    let until = humantime::format_rfc3339_seconds(until).to_string();
    let message = format!(
        "The start of {name} is held until its plugin reports {} healthy, or until {until} at the latest; check the \
         plugin.",
        devices(allocation)
    );
    Fault { until: Some(until), ..fault(name, allocation, message) }
        .about(format!("{name} {} {}", allocation.holder.group, allocation.resource))
        .with_action(Action::Held)
        .with_severity(Severity::Warning)
}

pub fn too_early(name: &Arc<WorkloadName>, allocation: &DeviceAllocation, inferred: bool) -> Fault {
    let devices = devices(allocation);
    if inferred {
        let message = format!(
            "{name} started before the present plugin for {devices} did; unless an earlier one had registered, \
             restart the container."
        );
        return fault(name, allocation, message).with_severity(Severity::Warning);
    }
    let (to, what) = if name.task.is_some() { ("Nomad", "task") } else { ("this kubelet", "container") };
    let message = format!(
        "{name} started before its plugin had reported {devices} healthy to {to}; restart the {what} once the plugin \
         is back."
    );
    fault(name, allocation, message)
}
