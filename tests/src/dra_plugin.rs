//! A DRA driver's end of the kubelet's protocol. It publishes its devices in a ResourceSlice, and prepares a claim by
//! reading its allocation from the API.

use std::collections::BTreeMap;

use prost::Message;
use serde_json::{Value, json};
use tokio::net::UnixListener;

use crate::grpc::{self, Answer, Call};
use crate::harness::Api;

pub trait Driver: 'static {
    const NAME: &str;
    const DEVICES: [&str; 2];

    /// Returns the CDI name of each of the claim's devices.
    fn prepare(claim_uid: &str, devices: &[&str]) -> Vec<String>;

    fn unprepare(_claim_uid: &str) {}
}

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

fn socket<D: Driver>() -> String {
    format!("/var/lib/kubelet/plugins/{}/dra.sock", D::NAME)
}

fn prepare<D: Driver>(Claim { namespace, name, uid }: &Claim) -> Prepared {
    let claim = Api.read(&format!("/apis/resource.k8s.io/v1/namespaces/{namespace}/resourceclaims/{name}"));
    let results = claim["status"]["allocation"]["devices"]["results"].as_array().unwrap();
    let names: Vec<_> = results.iter().map(|result| result["device"].as_str().unwrap()).collect();
    let device = |(result, cdi_name): (&Value, _)| {
        let [request, pool, name] =
            ["request", "pool", "device"].map(|key| result[key].as_str().unwrap().to_owned());
        Device { requests: vec![request], pool, cdi_names: vec![cdi_name], name }
    };
    Prepared { devices: results.iter().zip(D::prepare(uid, &names)).map(device).collect() }
}

fn unprepare<D: Driver>(claim: &Claim) -> Prepared {
    D::unprepare(&claim.uid);
    Prepared::default()
}

fn for_each(request: Claims, result: fn(&Claim) -> Prepared) -> Results {
    Results { claims: request.claims.iter().map(|claim| (claim.uid.clone(), result(claim))).collect() }
}

async fn answer<D: Driver>(call: Call) -> Answer {
    let info = |()| Info {
        kind: "DRAPlugin".into(),
        name: D::NAME.into(),
        endpoint: socket::<D>(),
        versions: vec!["v1.DRAPlugin".into()],
    };
    match &*grpc::method(&call) {
        "GetInfo" => grpc::unary(call, info).await,
        "NodePrepareResources" => grpc::unary(call, |request| for_each(request, prepare::<D>)).await,
        "NodeUnprepareResources" => grpc::unary(call, |request| for_each(request, unprepare::<D>)).await,
        _ => grpc::unary(call, |()| ()).await,
    }
}

/// The kubelet removes a driver's slices when it starts, and when the driver has been away for a while.
fn keep_publishing<D: Driver>() {
    let slice = json!({
        "apiVersion": "resource.k8s.io/v1", "kind": "ResourceSlice", "metadata": {"name": "lab"},
        "spec": {
            "driver": D::NAME, "nodeName": "lab", "pool": {"name": "lab", "generation": 1, "resourceSliceCount": 1},
            "devices": D::DEVICES.map(|name| json!({"name": name})),
        },
    });
    loop {
        // This fails while the slice is there.
        Api.try_create("/apis/resource.k8s.io/v1/resourceslices", &slice);
        std::thread::sleep(std::time::Duration::from_secs(5));
    }
}

#[tokio::main(flavor = "current_thread")]
pub async fn run<D: Driver>() {
    let listen = |path: &str| {
        std::fs::create_dir_all(path.rsplit_once('/').unwrap().0).unwrap();
        let _ = std::fs::remove_file(path);
        grpc::serve_to_kubelet(UnixListener::bind(path).unwrap(), answer::<D>)
    };
    std::thread::spawn(keep_publishing::<D>);
    let (socket, registration) =
        (socket::<D>(), format!("/var/lib/kubelet/plugins_registry/{}-reg.sock", D::NAME));
    tokio::join!(listen(&socket), listen(&registration));
}
