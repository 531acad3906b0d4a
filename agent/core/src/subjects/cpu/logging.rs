//! Which of the cpuset writes that are no finding get a record. The others are only counted.

use std::sync::Arc;

use crate::model::{CpuSet, CpusetWrite, Event, EventKind, Outcome, Resource, WorkloadName};

/// Whether the write changes something, or tries to, that bears on a workload or an exclusive CPU.
pub fn is_notable(write: &CpusetWrite, exclusive: &CpuSet) -> bool {
    // Of a value that cannot be read, nobody knows what it was meant to do.
    let Some(value) = &write.value else { return true };
    match write.outcome {
        Outcome::Refused => return true,
        // The kernel turns down some of the empty values that systemd writes at each reload.
        Outcome::Failed(_) if value.is_empty() => return false,
        _ if write.previous.as_ref() == Some(value) => return false,
        _ => {}
    }
    let concerns_exclusive_cpus = || match &write.previous {
        // An empty value lifts a limit, which lets the cgroup onto whatever its parent has.
        Some(_) if value.is_empty() => !exclusive.is_empty(),
        previous => previous.iter().chain([value]).any(|cpus| cpus.intersects(exclusive)),
    };
    write.workload.is_some()
        || write.is_near_workloads
        || (write.resource == Resource::Cpus && concerns_exclusive_cpus())
}

pub fn event(write: CpusetWrite, workload: Option<&Arc<WorkloadName>>) -> Event {
    let CpusetWrite { cgroup_path, resource, text, value, previous, outcome, actor, is_past_judging, .. } =
        write;
    let (file, target) = (resource.file_name(), workload.map_or(&cgroup_path, |name| &name.name));
    let verb = if outcome == Outcome::Done { " wrote " } else { " failed to write " };
    let is_list = !text.is_empty() && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b',' | b'-'));
    let shown: &str = if is_list { &text } else { &format!("{text:?}") };
    let message = actor.sentence(&[verb, shown, " to ", file, " of ", target, "."]);
    Event {
        actor: Some(actor),
        file: Some(file.to_owned()),
        observed: Some(value.map_or(text, |value| value.list())),
        previous: previous.map(|previous| previous.list()),
        errno: Some(outcome.errno()),
        cgroup: Some(cgroup_path),
        unjudged: is_past_judging && workload.is_some(),
        ..Event::new(EventKind::CpusetWrite, message, workload)
    }
}
