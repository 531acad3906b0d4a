//! A small real DRA driver, `dra.lab.test`. It publishes the nodes in `/dev/lab` in a ResourceSlice, and prepares a
//! claim by reading its allocation from the API. Each device has a CDI name in one spec, as with the example driver.

use std::collections::BTreeMap;

use allocguard_tests::grpc::{self, Answer, Call};
use allocguard_tests::harness::{Api, write_cdi_devices};
use prost::Message;
use serde_json::{Value, json};
use tokio::net::UnixListener;

const NAME: &str = "dra.lab.test";
const SOCKET: &str = "/var/lib/kubelet/plugins/dra.lab.test/dra.sock";
const REGISTRATION: &str = "/var/lib/kubelet/plugins_registry/dra.lab.test-reg.sock";

#[derive(Message)]
struct Info {
    #[prost(string, tag = "1")]
    kind: String,
    #[prost(string, tag = "2")]
    name: String,
    #[prost(string, tag = "3")]
    endpoint: String,
    #[prost(string, repeated, tag = "4")]
    versions: Vec<String>,
}

#[derive(Message)]
struct Claims {
    #[prost(message, repeated, tag = "1")]
    claims: Vec<Claim>,
}

#[derive(Message)]
struct Claim {
    #[prost(string, tag = "1")]
    namespace: String,
    #[prost(string, tag = "2")]
    uid: String,
    #[prost(string, tag = "3")]
    name: String,
}

/// By the claims' UIDs. With no devices, this is also the answer to unpreparing.
#[derive(Message)]
struct Results {
    #[prost(btree_map = "string, message", tag = "1")]
    claims: BTreeMap<String, Prepared>,
}

#[derive(Clone, PartialEq, Message)]
struct Prepared {
    #[prost(message, repeated, tag = "1")]
    devices: Vec<Device>,
}

#[derive(Clone, PartialEq, Message)]
struct Device {
    #[prost(string, repeated, tag = "1")]
    requests: Vec<String>,
    #[prost(string, tag = "2")]
    pool: String,
    #[prost(string, tag = "3")]
    name: String,
    #[prost(string, repeated, tag = "4")]
    cdi_names: Vec<String>,
}

fn prepare(Claim { namespace, name, .. }: &Claim) -> Prepared {
    let claim = Api.read(&format!("/apis/resource.k8s.io/v1/namespaces/{namespace}/resourceclaims/{name}"));
    let device = |result: &Value| {
        let [request, pool, name] =
            ["request", "pool", "device"].map(|key| result[key].as_str().unwrap().to_owned());
        Device { requests: vec![request], pool, cdi_names: vec![format!("k8s.{NAME}/card={name}")], name }
    };
    Prepared {
        devices: claim["status"]["allocation"]["devices"]["results"]
            .as_array()
            .unwrap()
            .iter()
            .map(device)
            .collect(),
    }
}

fn for_each(request: Claims, result: fn(&Claim) -> Prepared) -> Results {
    Results { claims: request.claims.iter().map(|claim| (claim.uid.clone(), result(claim))).collect() }
}

async fn answer(call: Call) -> Answer {
    let info = |()| Info {
        kind: "DRAPlugin".into(),
        name: NAME.into(),
        endpoint: SOCKET.into(),
        versions: vec!["v1.DRAPlugin".into()],
    };
    match &*grpc::method(&call) {
        "GetInfo" => grpc::unary(call, info).await,
        "NodePrepareResources" => grpc::unary(call, |request| for_each(request, prepare)).await,
        "NodeUnprepareResources" => {
            grpc::unary(call, |request| for_each(request, |_| Prepared::default())).await
        }
        _ => grpc::unary(call, |()| ()).await,
    }
}

/// The kubelet removes a driver's slices when it starts, and when the driver has been away for a while.
fn keep_publishing() {
    let slice = json!({
        "apiVersion": "resource.k8s.io/v1", "kind": "ResourceSlice", "metadata": {"name": "lab"},
        "spec": {
            "driver": NAME, "nodeName": "lab", "pool": {"name": "lab", "generation": 1, "resourceSliceCount": 1},
            "devices": [{"name": "accel0"}, {"name": "accel1"}],
        },
    });
    loop {
        // This fails while the slice is there.
        Api.try_create("/apis/resource.k8s.io/v1/resourceslices", &slice);
        std::thread::sleep(std::time::Duration::from_secs(5));
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let nodes: [(_, &[_]); 2] = [("accel0", &["/dev/lab/accel0"]), ("accel1", &["/dev/lab/accel1"])];
    write_cdi_devices(&format!("k8s.{NAME}/card"), &nodes);
    let listen = |path: &str| {
        std::fs::create_dir_all(path.rsplit_once('/').unwrap().0).unwrap();
        let _ = std::fs::remove_file(path);
        grpc::serve_to_kubelet(UnixListener::bind(path).unwrap(), answer)
    };
    std::thread::spawn(keep_publishing);
    tokio::join!(listen(SOCKET), listen(REGISTRATION));
}
