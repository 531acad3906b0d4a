//! What a real API server cannot be made to do on demand, from a scripted one on loopback.

use std::io::{BufRead, BufReader, Write};
use std::net::{Shutdown, TcpListener};
use std::sync::mpsc;
use std::time::Instant;

use http::Method;
use serde_json::{Value, json};

use super::*;
use crate::clients::in_time;

/// `answer` is given a request's head, and returns the status, with any headers after it, and the body.
fn serve(mut answer: impl FnMut(&str) -> Result<(&'static str, String)> + Send + 'static) -> Server {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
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
            let (status, body) = answer(&head)?;
            let _ = write!(client, "HTTP/1.1 {status}\r\nConnection: close\r\n\r\n{body}");
            // Closing over a request's unread body would reset the connection, and lose the answer.
            let _ = client
                .shutdown(Shutdown::Write)
                .and_then(|()| std::io::copy(&mut client, &mut std::io::sink()));
        }
        anyhow::Ok(())
    });
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, config.to_string()).unwrap();
    Server::find(Some(file.path()), "N1").unwrap().unwrap()
}

/// Answers each request for pods with the next body that it is sent.
fn scripted() -> (Api, mpsc::Sender<String>) {
    let (sender, bodies) = mpsc::channel::<String>();
    let server = serve(move |head| match head.contains("spec.nodeName%3Dn1") {
        true => Ok(("200 OK", bodies.recv()?)),
        false => Ok(("404 Not Found", String::new())),
    });
    (Api::follow(server, |_| true), sender)
}

/// Longer than the first pause after any other failure.
const ASKED: Duration = Duration::from_secs(2);
const BUSY: &str = "429 Too Many Requests\r\nRetry-After: 2";

/// Gives the first request that contains `subject` this answer. Returns the time until the next such request.
async fn pause_after(
    subject: &'static str,
    first: (&'static str, Value),
    ask: impl AsyncFnOnce(Server),
) -> Duration {
    let (sender, mut times) = tokio::sync::mpsc::unbounded_channel();
    let mut first = Some(first);
    let server = serve(move |head| {
        let is_subject = head.contains(subject);
        if is_subject {
            sender.send(Instant::now())?;
        }
        let usual = ("200 OK", json!({"metadata": {"resourceVersion": "1"}, "kubeletconfig": {}}));
        let (status, body) = first.take_if(|_| is_subject).unwrap_or(usual);
        Ok((
            status,
            if head.contains("watch=1") && body.get("type").is_none() {
                String::new()
            } else {
                format!("{body}\n")
            },
        ))
    });
    let asking = async {
        ask(server).await;
        std::future::pending().await
    };
    let measuring = async {
        let first = times.recv().await.unwrap();
        Ok(times.recv().await.unwrap() - first)
    };
    tokio::select! {
        pause = in_time(Duration::from_secs(120), measuring) => pause.unwrap(),
        never = asking => never,
    }
}

async fn keep<T>(follower: T) {
    std::future::pending::<()>().await;
    drop(follower);
}

#[tokio::test]
async fn each_kind_of_request_waits_as_long_as_a_busy_server_asks() {
    let busy = || (BUSY, json!({}));
    let in_watch = json!({"type": "ERROR", "object": {"code": 429, "details": {"retryAfterSeconds": 2}}});
    let pods = async |server| keep(Api::follow(server, |_| true)).await;
    let events = async |server: Server| {
        for path in ["/api/v1/namespaces/a/events", "/api/v1/namespaces/b/events/x"] {
            let _ = server.connect().await.unwrap().write(Method::POST, path, &json!({})).await;
        }
    };
    let pauses: [_; 7] = tokio::join!(
        pause_after("/pods", busy(), pods),
        pause_after("Name%3Dn1&watch", busy(), pods),
        pause_after("Name%3Dn1&watch", ("200 OK", in_watch), pods),
        pause_after("/noderesourcetopologies", busy(), pods),
        pause_after("/nodes", busy(), async |server| keep(NodeLabels::follow(server)).await),
        pause_after("/configz", busy(), async |server| drop(server.kubelet_config().await)),
        pause_after("/events", busy(), events),
    )
    .into();
    assert!(pauses.iter().all(|pause| *pause >= ASKED), "{pauses:?}");
}

#[tokio::test]
async fn a_pause_holds_up_no_other_kind_of_request() {
    let event_then_pods = async |server: Server| {
        let connection = server.connect().await.unwrap();
        connection.write(Method::POST, "/api/v1/namespaces/a/events", &json!({})).await.unwrap_err();
        let _ = connection.get::<Value>("/api/v1/pods").await;
    };
    let long = ("429 Too Many Requests\r\nRetry-After: 100", json!({}));
    assert!(pause_after("/api", long, event_then_pods).await < Duration::from_secs(100));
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
