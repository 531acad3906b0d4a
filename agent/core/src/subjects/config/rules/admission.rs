//! Pods that the kubelet has turned away for want of a device plugin.

use std::sync::Arc;

use crate::model::{Fault, Rule, Severity, WorkloadName};

/// Only a warning, since nothing runs without its device.
pub fn rejected(name: &Arc<WorkloadName>, uid: &str, resource: &str) -> Fault {
    let message = format!(
        "The kubelet has failed {name} at admission, since the plugin for {resource} had not reported healthy \
         devices; it will not try again, so bring the plugin back and then delete or recreate the pod."
    );
    let fault = Fault::new(Rule::DeviceNotReady, message).with_severity(Severity::Warning);
    fault.of(name).about(uid).comparing(resource, "not ready")
}
