//! `lab2`, a second guest with a kubelet of its own. Its one link leads to the first guest, `lab`.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};

use serde_json::json;

use super::{Cluster, Ran, dist, sh, try_sh, wait_for, wait_until};

const COMMANDS: &str = "192.0.2.2:7000";
/// The address of the service `kubernetes`.
const SERVICE: &str = "10.0.0.1";
/// With any network defined, a node is ready. No pod uses it.
const DEFINE_NETWORK: &str = r#"mkdir -p /etc/cni/net.d
    echo '{"cniVersion": "1.0.0", "name": "lab", "plugins": [{"type": "loopback"}]}' >/etc/cni/net.d/lab.conflist"#;

pub struct SecondNode;

impl SecondNode {
    pub const NAME: &str = "lab2";

    /// The second guest's whole job. It begins as a copy of the first.
    pub fn serve() {
        sh(&format!(
            "systemctl stop kubelet && busybox hostname {} && ip='busybox ip' &&
             $ip link set eth0 address 52:54:00:00:00:02 && $ip link set eth0 up &&
             $ip address add 192.0.2.2/24 dev eth0 && $ip route add {SERVICE} dev eth0",
            Self::NAME
        ));
        for mut stream in TcpListener::bind(COMMANDS).unwrap().incoming().flatten() {
            let mut script = String::new();
            stream.read_to_string(&mut script).unwrap();
            let Ran { code, stdout, stderr } = try_sh(&script);
            stream.write_all(json!([code, stdout, stderr]).to_string().as_bytes()).unwrap();
        }
    }

    /// Returns once both nodes are ready, and this one has allocguard's image too.
    pub fn join(cluster: &Cluster) -> Self {
        // The socket unit does what kube-proxy would.
        sh(&format!(
            "ip='busybox ip' && $ip link set eth0 up && $ip route add 192.0.2.2 dev eth0 &&
             $ip address add {SERVICE}/32 dev lo && echo 192.0.2.2 {} >>/etc/hosts &&
             systemd-run --unit lab-service --socket-property ListenStream={SERVICE}:443 \
                 /usr/lib/systemd/systemd-socket-proxyd 127.0.0.1:6443
             {DEFINE_NETWORK}",
            Self::NAME
        ));
        for name in ["ca.crt", "admin.conf", "kubelet.yaml", "flags"] {
            let text = sh(&format!("cat /etc/kubernetes/{name}"))
                .replace("127.0.0.1:6443", SERVICE)
                .replace("127.0.0.1", "192.0.2.2")
                .replace("192.0.2.1", "192.0.2.2");
            Self.sh(&format!("cat >/etc/kubernetes/{name} <<'END'\n{text}\nEND"));
        }
        Self.sh(&format!(
            "{} && ctr --namespace k8s.io images import {} && {DEFINE_NETWORK} && systemctl start kubelet",
            dist::UNPACK,
            dist::image()
        ));
        wait_until("both nodes to be ready", || {
            cluster.api.read("/api/v1/nodes").to_string().matches(r#""KubeletReady""#).count() == 2
        });
        Self
    }

    pub fn try_sh(&self, script: &str) -> Ran {
        let mut stream = wait_for("the second node", || TcpStream::connect(COMMANDS).ok());
        stream.write_all(script.as_bytes()).and_then(|()| stream.shutdown(Shutdown::Write)).unwrap();
        let (code, stdout, stderr) = serde_json::from_reader(stream).unwrap();
        Ran { code, stdout, stderr }
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let ran = self.try_sh(script);
        assert_eq!(ran.code, 0, "`{script}` failed on the second node: {ran:?}");
        ran.stdout
    }
}
