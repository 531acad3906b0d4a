//! What a real API server cannot be made to do on demand, from a scripted one on loopback.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::mpsc;

use serde_json::json;

use super::*;
use crate::clients::in_time;

/// Answers each request for pods with the next body that it is sent.
fn scripted() -> (Api, mpsc::Sender<String>) {
    let (listener, (sender, bodies)) = (TcpListener::bind("127.0.0.1:0").unwrap(), mpsc::channel::<String>());
    let config = json!({
        "current-context": "c", "contexts": [{"name": "c", "context": {"cluster": "c"}}],
        "clusters": [{"name": "c", "cluster": {"server": format!("http://{}", listener.local_addr().unwrap())}}],
    });
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let head: String = BufReader::new(&client)
                .lines()
                .map_while(Result::ok)
                .take_while(|line| !line.is_empty())
                .collect();
            let (status, body) = if head.contains("spec.nodeName%3Dn1") {
                (200, bodies.recv()?)
            } else {
                (404, String::new())
            };
            let _ = write!(client, "HTTP/1.1 {status} X\r\nConnection: close\r\n\r\n{body}");
        }
        anyhow::Ok(())
    });
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, config.to_string()).unwrap();
    (Api::follow(Server::find(Some(file.path()), "N1").unwrap().unwrap(), |_| true), sender)
}

#[tokio::test]
async fn an_expired_watch_and_a_senseless_answer_leave_the_pods_in_place() {
    let (mut api, server) = scripted();
    let pod = |uid| json!({"metadata": {"uid": uid, "resourceVersion": "2"}});
    let list = |uid| json!({"metadata": {"resourceVersion": "1"}, "items": [pod(uid)]});
    let steps = [
        (list("a"), "a", None),
        (json!({"type": "ADDED", "object": pod("b")}), "ab", None),
        (json!({"type": "ERROR", "object": {"code": 410, "message": "too old"}}), "ab", Some("410: too old")),
        (json!({}), "ab", Some("the answer is not a list")),
        (list("c"), "c", Some("the answer is not a list")),
        (json!({"type": "BOOKMARK", "object": pod("")}), "c", None),
        ("x".repeat(server::MAX_BYTES).into(), "c", Some("a change is larger than the limit of 32 MiB")),
    ];
    for (answer, pods, problem) in steps {
        server.send(format!("{answer}\n")).unwrap();
        let is_reached = |known: &Snapshot| {
            known.pods.keys().cloned().collect::<String>() == pods && known.problem.as_deref() == problem
        };
        in_time(Duration::from_secs(120), async { Ok(api.snapshot.wait_for(is_reached).await.map(drop)?) })
            .await
            .unwrap();
    }
}
