//! What a real receiver cannot be made to do on demand, from a scripted one on loopback.

use std::time::Instant;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;

use super::*;
use crate::audit::journal::{Limits, Series};

struct Bench {
    listener: TcpListener,
    losses: Losses,
    sinks: Sinks,
    _dir: tempfile::TempDir,
}

impl Bench {
    /// Each record has this much padding.
    async fn start(kind: &str, records: &[(u64, usize)]) -> Self {
        let (dir, losses) = (tempfile::tempdir().unwrap(), Losses::default());
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let limits = Limits { bytes: 1 << 30, age: Duration::from_secs(3600) };
        let (journal, _) = Journal::open(dir.path(), limits, losses.clone()).unwrap();
        let sink =
            toml::from_str(&format!("kind = '{kind}'\nurl = 'http://{}'", listener.local_addr().unwrap()))
                .unwrap();
        let mut sinks = Sinks::default();
        sinks.start(
            &[sink],
            &Context {
                node: "n",
                seq: 0,
                state_dir: dir.path(),
                journal: &journal,
                losses: &losses,
                runtime: &Handle::current(),
            },
        );
        for (seq, padding) in records {
            let line = format!("{{\"seq\":{seq},\"pad\":\"{}\"}}\n", " ".repeat(*padding));
            journal.append(Series::Events, Entry { seq: *seq, line: line.into_bytes().into() });
        }
        // The sink's task has not run yet, so its first batch has them all.
        while journal.tail(0).take(usize::MAX).len() < records.len() {
            std::thread::yield_now();
        }
        Self { listener, losses, sinks, _dir: dir }
    }

    /// Answers the next request, and returns how many records it had.
    async fn answer(&self, head: &str, body: &str) -> usize {
        let (mut client, mut request) = (self.listener.accept().await.unwrap().0, Vec::new());
        let is_whole = |request: &[u8]| {
            let end = request.windows(4).position(|bytes| bytes == b"\r\n\r\n")? + 4;
            let head = String::from_utf8_lossy(&request[..end]).into_owned();
            Some(
                request.len() - end
                    == head.split("content-length: ").nth(1)?.lines().next()?.parse::<usize>().ok()?,
            )
        };
        while is_whole(&request) != Some(true) {
            client.read_buf(&mut request).await.unwrap();
        }
        client
            .write_all(format!("HTTP/1.1 {head}\r\nContent-Length: {}\r\n\r\n{body}", body.len()).as_bytes())
            .await
            .unwrap();
        String::from_utf8_lossy(&request).matches("\"pad\"").count()
    }

    async fn lost(mut self, seq: u64) -> u64 {
        self.sinks.progress[0].1.wait_for(|progress| progress.cursor == seq).await.unwrap();
        self.losses.take(|_| true).iter().map(|(_, count)| count).sum()
    }
}

#[tokio::test]
async fn a_refused_batch_comes_again_no_sooner_than_asked() {
    let (bench, began) = (Bench::start("webhook", &[(1, 0), (2, 0)]).await, Instant::now());
    assert_eq!(bench.answer("429 X\r\nRetry-After: 2", "").await, 2);
    assert_eq!(bench.answer("400 X", "").await, 2);
    assert!(began.elapsed() >= Duration::from_secs(2));
    assert_eq!((bench.answer("204 X", "").await, bench.lost(2).await), (2, 0));
}

#[tokio::test]
async fn a_batch_is_halved_until_it_fits_and_what_never_does_is_counted() {
    let bench = Bench::start("webhook", &[(1, 0), (2, 2000), (3, 0)]).await;
    for (status, records) in [("413 X", 3), ("200 X", 1), ("413 X", 1), ("200 X", 1)] {
        assert_eq!(bench.answer(status, "").await, records);
    }
    assert_eq!(bench.lost(3).await, 1);
}

#[tokio::test]
async fn records_that_the_journal_lacks_or_the_receiver_rejects_are_counted() {
    let bench = Bench::start("otlp", &[(1, 0), (5, 0), (6, 0)]).await;
    assert_eq!((bench.answer("200 X", "\x0a\x02\x08\x02").await, bench.lost(6).await), (3, 3 + 2));
}
