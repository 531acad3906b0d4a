//! What a real receiver cannot be made to do on demand, from a scripted one on loopback.

mod host_logs;

use std::collections::BTreeSet;
use std::time::Instant;

use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use super::*;
use crate::audit::journal::{Entry, Limits, Series};
use crate::clients::in_time;

/// Only a failing test waits this long.
const PATIENCE: Duration = Duration::from_secs(120);

struct Bench {
    listener: TcpListener,
    journal: Journal,
    losses: Losses,
    sinks: Sinks,
    _dir: tempfile::TempDir,
}

fn entry(record: &Value) -> Entry {
    Entry { seq: record["seq"].as_u64().unwrap(), line: format!("{record}\n").into_bytes().into() }
}

fn plain(count: u64) -> Vec<Value> {
    (1..=count).map(|seq| json!({"seq": seq})).collect()
}

fn sinks_gap(seq: u64) -> Value {
    json!({"seq": seq, "type": "gap", "stage": "sink", "sink": "any"})
}

async fn reply(mut client: TcpStream, head: &str, body: &str) {
    let reply = format!("HTTP/1.1 {head}\r\nContent-Length: {}\r\n\r\n{body}", body.len());
    client.write_all(reply.as_bytes()).await.unwrap();
}

impl Bench {
    /// Each record has this much padding.
    async fn start(kind: &str, records: &[(u64, usize)]) -> Self {
        let padded = records.iter().map(|(seq, padding)| json!({"seq": seq, "pad": " ".repeat(*padding)}));
        Self::with(kind, &Vec::from_iter(padded)).await
    }

    async fn with(kind: &str, records: &[Value]) -> Self {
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
        let bench = Self { listener, journal, losses, sinks, _dir: dir };
        records.iter().for_each(|record| bench.append(record));
        // The sink's task has not run yet, so its first batch has them all.
        while bench.journal.tail(0).take(usize::MAX).len() < records.len() {
            std::thread::yield_now();
        }
        bench
    }

    fn append(&self, record: &Value) {
        self.journal.append(Series::Events, entry(record));
    }

    /// Returns the next request's client, and the `seq` of each record in it.
    async fn request(&self) -> (TcpStream, Vec<u64>) {
        let accept = in_time(PATIENCE, async { Ok(self.listener.accept().await?) });
        let (mut client, mut request) = (accept.await.unwrap().0, Vec::new());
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
        let seq = |rest: &str| rest.split([',', '}']).next().unwrap().parse().unwrap();
        (client, String::from_utf8_lossy(&request).split("\"seq\":").skip(1).map(seq).collect())
    }

    /// Answers the next request, and returns how many records it had.
    async fn answer(&self, head: &str, body: &str) -> usize {
        let (client, records) = self.request().await;
        reply(client, head, body).await;
        records.len()
    }

    /// Answers 400 to each request with a bad record, until the sink has come so far. Returns what was taken.
    async fn serve(&self, is_bad: impl Fn(u64) -> bool, until: impl Fn(&Progress) -> bool) -> Vec<u64> {
        let (mut progress, mut taken) = (self.sinks.progress[0].1.clone(), Vec::new());
        let serving = async {
            loop {
                let (client, records) = self.request().await;
                let is_taken = !records.iter().copied().any(&is_bad);
                taken.extend(records.iter().filter(|_| is_taken));
                reply(client, if is_taken { "200 X" } else { "400 X" }, "").await;
            }
        };
        tokio::select! {
            () = serving => {}
            reached = in_time(PATIENCE, async { Ok(progress.wait_for(until).await.map(drop)?) }) => reached.unwrap(),
        }
        taken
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
    assert_eq!(bench.answer("503 X", "").await, 2);
    assert!(began.elapsed() >= Duration::from_secs(2));
    assert_eq!((bench.answer("204 X", "").await, bench.lost(2).await), (2, 0));
}

#[tokio::test]
async fn a_batch_is_halved_until_it_fits_and_what_never_does_is_counted() {
    let bench = Bench::start("webhook", &[(1, 0), (2, 2000), (3, 0)]).await;
    for (status, records) in [("413 X", 3), ("200 X", 1), ("413 X", 2), ("413 X", 1), ("200 X", 1)] {
        assert_eq!(bench.answer(status, "").await, records);
    }
    assert_eq!(bench.lost(3).await, 1);
}

#[tokio::test]
async fn records_that_the_journal_lacks_or_the_receiver_rejects_are_counted() {
    let bench = Bench::start("otlp", &[(1, 0), (5, 0), (6, 0)]).await;
    assert_eq!((bench.answer("200 X", "\x0a\x02\x08\x02").await, bench.lost(6).await), (3, 3 + 2));
}

#[tokio::test]
async fn a_wrong_token_or_path_loses_nothing() {
    for status in ["401 X", "403 X", "404 X"] {
        let bench = Bench::with("webhook", &plain(2)).await;
        assert_eq!([bench.answer(status, "").await, bench.answer("200 X", "").await], [2, 2]);
        assert_eq!(bench.lost(2).await, 0);
    }
}

#[tokio::test]
async fn only_the_bad_records_are_given_up_and_the_others_come_once_in_order() {
    for kind in ["webhook", "otlp"] {
        let (bench, bad) = (Bench::with(kind, &plain(40)).await, [1, 17, 39]);
        let taken = bench.serve(|seq| bad.contains(&seq), |progress| progress.cursor == 40).await;
        assert_eq!(taken, Vec::from_iter((1..=40).filter(|seq| !bad.contains(seq))));
        assert_eq!(bench.lost(40).await, 3);
    }
}

#[tokio::test]
async fn a_long_run_of_bad_records_blocks_nothing() {
    let bench = Bench::with("webhook", &plain(40)).await;
    let mut taken = bench.serve(|seq| seq <= 30, |progress| progress.cursor == 40).await;
    taken.sort_unstable();
    assert_eq!((taken, bench.lost(40).await), (Vec::from_iter(31..=40), 30));
}

#[tokio::test]
async fn a_receiver_that_calls_everything_bad_loses_nothing() {
    let bench = Bench::with("webhook", &plain(20)).await;
    // It breaks just after one record was rightly given up, so the witness against that one must not count again.
    bench.serve(|seq| seq == 1, |progress| progress.cursor == 1).await;
    bench.serve(|_| true, |progress| progress.failure.is_some()).await;
    let Progress { cursor, failure } = bench.sinks.progress[0].1.borrow().clone();
    assert!(cursor == 2 && failure.unwrap().contains("400 Bad Request to record 3"));
    let taken = bench.serve(|_| false, |progress| progress.cursor == 20).await;
    assert_eq!((taken, bench.lost(20).await), (Vec::from_iter(3..=20), 1));
}

#[tokio::test]
async fn a_receiver_that_recovers_just_before_a_witness_loses_nothing() {
    let bench = Bench::with("webhook", &plain(2)).await;
    assert_eq!([bench.answer("400 X", "").await, bench.answer("400 X", "").await], [2, 1]);
    let taken = bench.serve(|_| false, |progress| progress.cursor == 2).await;
    assert_eq!((BTreeSet::from_iter(taken), bench.lost(2).await), ([1, 2].into(), 0));
}

#[tokio::test]
async fn a_bad_record_at_the_end_waits_for_the_next() {
    let bench = Bench::with("webhook", &plain(1)).await;
    bench.serve(|seq| seq == 1, |progress| progress.failure.is_some()).await;
    bench.append(&json!({"seq": 2}));
    assert_eq!(bench.serve(|seq| seq == 1, |progress| progress.cursor == 2).await, [2]);
    assert_eq!(bench.lost(2).await, 1);
}

#[tokio::test]
async fn a_rejected_gap_makes_no_other() {
    let bench = Bench::with("webhook", &[sinks_gap(1), json!({"seq": 2})]).await;
    assert_eq!(bench.serve(|seq| seq == 1, |progress| progress.cursor == 2).await, [2]);
    assert_eq!(bench.lost(2).await, 0);
    let bench = Bench::with("otlp", &[sinks_gap(1)]).await;
    assert_eq!((bench.answer("200 X", "\x0a\x02\x08\x01").await, bench.lost(1).await), (1, 0));
}
