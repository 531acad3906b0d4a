//! The control socket. A client sends one line of JSON, and gets one back; records follow it if it asked for them.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{Semaphore, mpsc, oneshot};

use crate::audit::journal::{self, Entry, Journal, Series};
use crate::audit::{Audit, Silence};
use crate::clients::in_time;

pub const SOCKET: &str = "control.sock";
const MAX_CLIENTS: usize = 32;
const MAX_REQUEST_BYTES: u64 = 64 << 10;
const REQUEST_TIME: Duration = Duration::from_secs(10);
const BATCH_BYTES: usize = 64 << 10;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Request {
    /// The reply is the newest `seq`. Without `follow`, they end with an empty line.
    Records(Wanted),
    Overview {
        with_users: bool,
    },
    /// Adds a silence. The id is given if the silence is for one finding.
    Silence(Silence, Option<String>),
    EndSilence(String),
    /// Has the exclusive CPUs measured closely for a few seconds. The reply says whether a window of that is complete.
    Watch,
    Reload,
    /// The reply says whether the agent stops for this process.
    HandOver {
        successor: u32,
    },
}

/// Which records a client is after. It may get more.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Wanted {
    pub after: u64,
    pub follow: bool,
    pub since: Option<SystemTime>,
    pub skips_events: bool,
}

impl Wanted {
    /// The `seq` to begin after, and the series to read.
    pub fn place(self, state_dir: &Path) -> (u64, &'static [Series]) {
        let before = self.since.map_or(0, |since| journal::seq_before(state_dir, since));
        (self.after.max(before), Series::with_events_if(!self.skips_events))
    }
}

#[derive(Serialize, Deserialize)]
pub struct Envelope {
    /// If it is given, only the agent that has this one is meant.
    pub state_dir: Option<PathBuf>,
    pub request: Request,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reply {
    Done(Value),
    Failed(String),
    AnotherAgent,
}

/// What only the main loop can answer.
pub type Calls = mpsc::Receiver<(Request, oneshot::Sender<Result<Value>>)>;

#[derive(Clone)]
struct Server {
    journal: Journal,
    state_dir: PathBuf,
    calls: mpsc::Sender<(Request, oneshot::Sender<Result<Value>>)>,
}

/// An agent that cannot have the socket guards all the same.
pub fn start(run_dir: &Path, state_dir: PathBuf, audit: &Audit) -> Calls {
    let ((calls, receiver), path) = (mpsc::channel(MAX_CLIENTS), run_dir.join(SOCKET));
    let listen = || {
        ensure!(std::os::unix::net::UnixStream::connect(&path).is_err(), "another agent has it");
        let _ = fs::remove_file(&path);
        let _runtime = audit.runtime.enter();
        let listener = UnixListener::bind(&path)?;
        fs::set_permissions(&path, fs::Permissions::from_mode(0o600))?;
        Ok(listener)
    };
    match listen() {
        Ok(listener) => drop(
            audit.runtime.spawn(Server { journal: audit.journal.clone(), state_dir, calls }.accept(listener)),
        ),
        Err(error) => tracing::warn!(
            "cannot listen on {}, so commands cannot reach this agent: {error:#}",
            path.display()
        ),
    }
    receiver
}

async fn reply(stream: &mut BufReader<UnixStream>, reply: Reply) -> Result<()> {
    Ok(stream.write_all((serde_json::to_string(&reply)? + "\n").as_bytes()).await?)
}

impl Server {
    async fn accept(self, listener: UnixListener) {
        let clients = Arc::new(Semaphore::new(MAX_CLIENTS));
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                // Out of descriptors, most likely. Trying again at once would spin.
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let (server, permit) = (self.clone(), clients.clone().try_acquire_owned());
            tokio::spawn(async move {
                let mut stream = BufReader::new(stream);
                let served = match permit {
                    Ok(_held) => server.serve(&mut stream).await,
                    Err(_) => Err(anyhow!("the agent has {MAX_CLIENTS} clients already")),
                };
                if let Err(error) = served {
                    let _ = reply(&mut stream, Reply::Failed(format!("{error:#}"))).await;
                }
            });
        }
    }

    async fn serve(self, stream: &mut BufReader<UnixStream>) -> Result<()> {
        let user = stream.get_ref().peer_cred()?.uid();
        ensure!([0, nix::unistd::geteuid().as_raw()].contains(&user), "only root may talk to the agent");
        let mut line = Vec::new();
        in_time(REQUEST_TIME, async {
            Ok(stream.take(MAX_REQUEST_BYTES).read_until(b'\n', &mut line).await?)
        })
        .await?;
        let Envelope { state_dir, request } =
            serde_json::from_slice(&line).context("the request is not understood")?;
        if state_dir.is_some_and(|theirs| {
            theirs != self.state_dir && theirs.canonicalize().ok() != self.state_dir.canonicalize().ok()
        }) {
            return reply(stream, Reply::AnotherAgent).await;
        }
        if let Request::Records(wanted) = request {
            return self.send_records(stream, wanted).await;
        }
        let (sender, answer) = oneshot::channel();
        self.calls.send((request, sender)).await.ok().context("the agent is stopping")?;
        reply(stream, Reply::Done(answer.await.context("the agent is stopping")??)).await
    }

    async fn send_records(&self, stream: &mut BufReader<UnixStream>, wanted: Wanted) -> Result<()> {
        let ((after, series), follow) = (wanted.place(&self.state_dir), wanted.follow);
        let (mut tail, newest) = (self.journal.tail_of(series, after), self.journal.newest());
        reply(stream, Reply::Done(newest.into())).await?;
        // On a disk that hangs, what is there will have to do.
        let _ = tokio::time::timeout(REQUEST_TIME / 2, tail.reach(newest)).await;
        loop {
            let batch = tail.take(BATCH_BYTES);
            stream.write_all(&Entry::join(&batch)).await?;
            match batch.last() {
                Some(last) if follow || last.seq < newest => tokio::task::yield_now().await,
                _ if !follow => return Ok(stream.write_all(b"\n").await?),
                // A client says nothing more, so this is its leaving.
                _ => tokio::select! {
                    () = tail.wait() => {}
                    _ = stream.read_u8() => return Ok(()),
                },
            }
        }
    }
}
