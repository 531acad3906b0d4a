//! A small real CSI node plugin, on `CSI_ENDPOINT`. Like the reference driver it first removes whatever file is
//! there, unless it is given `keep`. It exits at once if it cannot bind.

use allocguard_tests::grpc::{self, Answer, Call};
use prost::Message;
use tokio::net::UnixListener;

/// Both a plugin's name and its node's id are the first field of their messages.
#[derive(Message)]
struct Named {
    #[prost(string, tag = "1")]
    name: String,
}

async fn answer(call: Call) -> Answer {
    match &*grpc::method(&call) {
        "GetPluginInfo" | "NodeGetInfo" => grpc::unary(call, |()| Named { name: "lab.test".into() }).await,
        _ => grpc::unary(call, |()| ()).await,
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> std::io::Result<()> {
    let endpoint = std::env::var("CSI_ENDPOINT").expect("CSI_ENDPOINT");
    let path = endpoint.trim_start_matches("unix://");
    if std::env::args().all(|argument| argument != "keep") {
        let _ = std::fs::remove_file(path);
    }
    grpc::serve(UnixListener::bind(path)?, answer).await;
    Ok(())
}
