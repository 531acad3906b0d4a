//! What pods in the API have asked for, and which of them the kubelet has turned away.

use std::collections::BTreeMap;

use allocguard_core::model::{Holder, Rejection, RejectionCause, Request, WorkloadName};

use crate::clients::kubernetes::{Container, Pod};

/// How the device manager's messages end, before the resource's name.
const PLUGIN_AWAY: [&str; 2] = ["cannot allocate unregistered device ", "cannot allocate unhealthy devices "];

fn whole_cpus(container: &Container) -> Option<u64> {
    let resources = &container.resources;
    resources.requests.get("cpu").or(resources.limits.get("cpu"))?.whole()
}

fn requests_of(pod: &Pod, is_from_plugin: impl Fn(&str) -> bool) -> impl Iterator<Item = (Holder, Request)> {
    let (spec, status) = (&pod.spec, &pod.status);
    let is_guaranteed = status.qos_class == "Guaranteed";
    let request = move |container: &Container| {
        let mut applied = status.container_statuses.iter().chain(&status.init_container_statuses);
        let is_resizing =
            applied.any(|own| own.name == container.name && whole_cpus(own) != whole_cpus(container));
        let is_entitled = is_guaranteed && spec.resources == Default::default() && !is_resizing;
        let asked = container.resources.limits.iter().filter(|(name, amount)| {
            !amount.is_zero() && is_from_plugin(name) && status.extended_resource_claim_status.is_none()
        });
        let request = Request {
            exclusive_cpus: whole_cpus(container)
                .filter(|_| is_entitled)
                .and_then(|count| count.try_into().ok())
                .unwrap_or(0),
            devices: asked.map(|(name, _)| name.as_str().into()).collect(),
        };
        (is_guaranteed || !request.devices.is_empty())
            .then(|| (Holder::new(pod.uid_on_node(), &container.name), request))
    };
    spec.containers.iter().chain(&spec.init_containers).filter_map(request)
}

pub fn requests<'a>(
    pods: impl Iterator<Item = &'a Pod>,
    is_from_plugin: impl Fn(&str) -> bool + Copy,
) -> BTreeMap<Holder, Request> {
    let live = pods.filter(|pod| !pod.has_ended() && pod.metadata.deletion_timestamp.is_none());
    live.flat_map(|pod| requests_of(pod, is_from_plugin)).collect()
}

fn rejection(pod: &Pod) -> Option<Rejection> {
    let status = Some(&pod.status).filter(|status| status.phase == "Failed")?;
    let cause = match &*status.reason {
        "TopologyAffinityError" => RejectionCause::Topology,
        "UnexpectedAdmissionError" => {
            let (_, rest) = PLUGIN_AWAY.iter().find_map(|words| status.message.split_once(words))?;
            RejectionCause::PluginAway(rest.split([',', ' ']).next()?.to_owned())
        }
        _ => return None,
    };
    let uid = pod.uid_on_node().clone();
    let name = WorkloadName::of_pod(&pod.metadata.namespace, &pod.metadata.name, &Holder::new(&uid, ""));
    Some(Rejection { uid, pod: name.into(), cause })
}

pub fn rejections<'a>(pods: impl Iterator<Item = &'a Pod>) -> Vec<Rejection> {
    let mut found: Vec<_> =
        pods.filter_map(|pod| Some((&pod.metadata.creation_timestamp, rejection(pod)?))).collect();
    found.sort_by_key(|(created, _)| *created);
    found.into_iter().map(|(_, rejection)| rejection).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn request(spec: Value, status: Value) -> Option<(usize, usize)> {
        let pod: Pod = serde_json::from_value(json!({"spec": spec, "status": status})).unwrap();
        let found = requests([&pod].into_iter(), |name| name == "x/gpu").into_values().next()?;
        Some((found.exclusive_cpus, found.devices.len()))
    }

    #[test]
    fn only_a_settled_whole_request_of_a_guaranteed_container_entitles() {
        let asking = |limits: Value| json!([{"name": "c", "resources": {"limits": limits}}]);
        let (two, guaranteed) = (asking(json!({"cpu": "2000m"})), json!({"qosClass": "Guaranteed"}));
        assert_eq!(request(json!({"containers": two}), guaranteed.clone()), Some((2, 0)));
        assert_eq!(request(json!({"containers": two}), json!({"qosClass": "Burstable"})), None);
        assert_eq!(
            request(json!({"containers": asking(json!({"cpu": "1.5"}))}), guaranteed.clone()),
            Some((0, 0))
        );
        assert_eq!(
            request(json!({"containers": two, "resources": {"limits": {"cpu": 2}}}), guaranteed),
            Some((0, 0))
        );
        let resizing = json!({"qosClass": "Guaranteed", "containerStatuses": asking(json!({"cpu": "500m"}))});
        assert_eq!(request(json!({"containers": two}), resizing), Some((0, 0)));
    }

    #[test]
    fn only_a_plugins_resource_is_a_device() {
        let spec = |limits: Value| json!({"containers": [{"name": "c", "resources": {"limits": limits}}]});
        assert_eq!(request(spec(json!({"x/gpu": "1"})), json!({})), Some((0, 1)));
        assert_eq!(request(spec(json!({"x/gpu": "1"})), json!({"phase": "Failed"})), None);
        assert_eq!(request(spec(json!({"x/gpu": "1"})), json!({"extendedResourceClaimStatus": {}})), None);
        assert_eq!(request(spec(json!({"x/gpu": "0", "x/licence": "1"})), json!({})), None);
    }
}
