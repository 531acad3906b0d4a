//! The device checkpoints and CDI specs of a [`FakeKubelet`].

use std::collections::BTreeMap;
use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use prost::Message;
use serde_json::{Value, json};

use super::{FakeKubelet, replace_file};
use crate::plugin_api::{CdiDevice, ContainerReply, Node};

/// One device of a pod's `main` container, with the plugin's answer.
pub struct Grant {
    pod: String,
    resource: String,
    id: String,
    reply: ContainerReply,
}

impl Grant {
    pub fn new(pod: &str, id: &str) -> Self {
        Self {
            pod: pod.into(),
            resource: "lab.test/accel".into(),
            id: id.into(),
            reply: ContainerReply::default(),
        }
    }

    /// One of the nodes in `/dev/lab`.
    pub fn accel(pod: &str, id: &str) -> Self {
        Self::new(pod, id).node(&format!("/dev/lab/{id}"))
    }

    pub fn of(self, resource: &str) -> Self {
        Self { resource: resource.into(), ..self }
    }

    pub fn node(mut self, path: &str) -> Self {
        self.reply.nodes.push(Node {
            container_path: path.into(),
            host_path: path.into(),
            permissions: "rw".into(),
        });
        self
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.reply.env.insert(name.into(), value.into());
        self
    }

    pub fn cdi(mut self, name: &str) -> Self {
        self.reply.cdi_devices.push(CdiDevice { name: name.into() });
        self
    }

    /// The entry, and Go's rendering of it for the checksum.
    fn stored(&self) -> (Value, String) {
        let (Self { resource, id, .. }, uid, bytes) =
            (self, FakeKubelet::uid(&self.pod), self.reply.encode_to_vec());
        let decimal: Vec<_> = bytes.iter().map(u8::to_string).collect();
        let rendering = format!(
            "{{PodUID:(string){uid} ContainerName:(string)main ResourceName:(string){resource} \
             DeviceIDs:(checkpoint.DevicesPerNUMA)map[-1:[{id}]] AllocResp:([]uint8)[{}]}}",
            decimal.join(" ")
        );
        let reply = BASE64_STANDARD.encode(bytes);
        (
            json!({"PodUID": uid, "ContainerName": "main", "ResourceName": resource, "DeviceIDs": {"-1": [id]}, "AllocResp": reply}),
            rendering,
        )
    }
}

impl FakeKubelet {
    /// Saves the grants as healthy. The `spare` ids are registered too, under the first one's resource.
    pub fn grant(&self, grants: &[Grant], spare: &[&str]) {
        let granted = grants.iter().map(|grant| (&*grant.resource, &*grant.id));
        self.save_devices(
            grants,
            &granted.chain(spare.iter().map(|id| (&*grants[0].resource, *id))).collect::<Vec<_>>(),
        );
    }

    /// `healthy` are resources and ids.
    pub fn save_devices(&self, grants: &[Grant], healthy: &[(&str, &str)]) {
        let mut registered = BTreeMap::<_, Vec<_>>::new();
        healthy.iter().for_each(|(resource, id)| registered.entry(*resource).or_default().push(*id));
        let (entries, renderings): (Vec<_>, Vec<_>) = grants.iter().map(Grant::stored).unzip();
        let lists: Vec<_> =
            registered.iter().map(|(resource, ids)| format!("{resource}:[{}]", ids.join(" "))).collect();
        let rendering = format!(
            "(checkpoint.checkpointData){{PodDeviceEntries:([]checkpoint.PodDevicesEntry)[{}] \
             RegisteredDevices:(map[string][]string)map[{}]}}",
            renderings.join(" "),
            lists.join(" ")
        );
        let checksum = rendering
            .bytes()
            .fold(2_166_136_261_u32, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(16_777_619));
        for grant in grants {
            fs::create_dir_all(format!("/var/log/pods/lab_{}_{}", grant.pod, Self::uid(&grant.pod))).unwrap();
        }
        let file = json!({"Data": {"PodDeviceEntries": entries, "RegisteredDevices": registered}, "Checksum": checksum});
        replace_file("/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint", &file.to_string());
    }

    /// One DRA claim, of these pods, for the device of this CDI name.
    pub fn claim(&self, pods: &[&str], cdi_name: &str) {
        let uids: BTreeMap<_, _> = pods.iter().map(|pod| (Self::uid(pod), json!({}))).collect();
        let device = json!({"PoolName": "lab", "DeviceName": "card", "CDIDeviceIDs": [cdi_name]});
        let claim = json!({"ClaimName": "claim", "PodUIDs": uids, "DriverState": {"lab.test": {"Devices": [device]}}});
        let data = json!({"kind": "DRACheckpoint", "ClaimInfoStateList": [claim]}).to_string();
        let file = json!({"Checksum": crc32fast::hash(data.as_bytes()), "Data": data});
        replace_file("/var/lib/kubelet/dra_manager_state", &file.to_string());
    }
}

/// Writes a spec of this `kind`, whose devices have these nodes, as the driver would after a restart too.
pub fn write_cdi_devices(kind: &str, devices: &[(&str, &[&str])]) {
    let device = |(name, nodes): &(&str, &[&str])| json!({"name": name, "containerEdits": {"deviceNodes": Vec::from_iter(nodes.iter().map(|path| json!({"path": path})))}});
    let spec =
        json!({"cdiVersion": "0.5.0", "kind": kind, "devices": Vec::from_iter(devices.iter().map(device))});
    fs::create_dir_all("/etc/cdi").unwrap();
    replace_file(&format!("/etc/cdi/{}.json", kind.replace('/', "-")), &spec.to_string());
}

/// Writes `/etc/cdi/lab.yaml`, in which each of the `names` is a `lab.test/card` with this one node.
pub fn write_cdi_spec(names: &[&str], node: &str) {
    let devices: String = names
        .iter()
        .map(|name| format!("- {{name: {name}, containerEdits: {{deviceNodes: [{node}]}}}}\n"))
        .collect();
    fs::create_dir_all("/etc/cdi").unwrap();
    replace_file(
        "/etc/cdi/lab.yaml",
        &format!("cdiVersion: 0.5.0\nkind: lab.test/card\ndevices:\n{devices}"),
    );
}
