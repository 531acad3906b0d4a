//! One process, named as a kubelet, that answers for the kubelet, the runtime and the API server from files.

use std::fs;
use std::io::{self, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use prost::bytes::{Buf, BufMut};
use prost::encoding::{DecodeContext, WireType};
use tokio::net::UnixListener;

use crate::grpc::{self, Answer, Call};
use crate::harness::read_request;

pub const API_ADDRESS: &str = "127.0.0.1:8001";
pub const POD_RESOURCES: &str = "/var/lib/kubelet/pod-resources/kubelet.sock";
pub const LIST: &str = "/run/lab/list";
pub const ALLOCATABLE: &str = "/run/lab/allocatable";
pub const POD_LIST: &str = "/run/lab/pods";

/// A reply that is encoded already, so that the stand-in adds little to a latency.
struct Encoded(Vec<u8>);

impl prost::Message for Encoded {
    fn encode_raw(&self, buffer: &mut impl BufMut) {
        buffer.put_slice(&self.0);
    }

    fn merge_field(
        &mut self,
        tag: u32,
        kind: WireType,
        buffer: &mut impl Buf,
        context: DecodeContext,
    ) -> Result<(), prost::DecodeError> {
        prost::encoding::skip_field(kind, tag, buffer, context)
    }

    fn encoded_len(&self) -> usize {
        self.0.len()
    }

    fn clear(&mut self) {
        self.0.clear();
    }
}

async fn answer(call: Call) -> Answer {
    match &*grpc::method(&call) {
        "List" => grpc::unary(call, |()| Encoded(fs::read(LIST).unwrap())).await,
        "GetAllocatableResources" => grpc::unary(call, |()| Encoded(fs::read(ALLOCATABLE).unwrap())).await,
        _ => grpc::unary(call, |()| ()).await,
    }
}

fn serve_api(mut stream: &TcpStream) -> io::Result<()> {
    let mut requests = BufReader::new(stream);
    while let Some((request, _)) = read_request(&mut requests)? {
        if let Some((_, rest)) = request.split_once("timeoutSeconds=") {
            stream.write_all(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n")?;
            std::thread::sleep(Duration::from_secs(rest.split('&').next().unwrap().parse().unwrap()));
            stream.write_all(b"0\r\n\r\n")?;
            continue;
        }
        let (status, body) = match request {
            _ if request.starts_with("GET /api/v1/pods") => (200, fs::read(POD_LIST)?),
            _ if request.starts_with("GET") => (404, b"{}".to_vec()),
            _ => (200, b"{}".to_vec()),
        };
        stream
            .write_all(format!("HTTP/1.1 {status} -\r\ncontent-length: {}\r\n\r\n", body.len()).as_bytes())?;
        stream.write_all(&body)?;
    }
    Ok(())
}

pub fn run() {
    crate::bench::counting::keep_to_one_cpu();
    let api = TcpListener::bind(API_ADDRESS).unwrap();
    std::thread::spawn(move || {
        api.incoming().flatten().for_each(|stream| drop(std::thread::spawn(move || serve_api(&stream))))
    });
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        let serve = |path| grpc::serve(UnixListener::bind(path).unwrap(), answer);
        let plugins = "/var/lib/kubelet/device-plugins/kubelet.sock";
        tokio::join!(serve(plugins), serve("/run/containerd/containerd.sock"), serve(POD_RESOURCES));
    });
}
