//! Reaching the running agent, and reading records with or without one.

use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::control::{Envelope, Reply, Request, SOCKET, Wanted};
use crate::audit::journal::{self, Entry};
use crate::host::run_dir::RUN_DIR;
use crate::settings::{Mistakes, Settings};
use crate::text;

/// A reload attaches and tries each hook.
const ANSWER_TIME: Duration = Duration::from_secs(60);

/// `None` if no agent runs. One that is not root has its socket in its state folder.
fn call(settings: &Settings, request: Request) -> Result<Option<(Value, BufReader<UnixStream>)>> {
    let state_dir = settings.state_dir();
    let line = serde_json::to_string(&Envelope {
        state_dir: settings.names_state_dir().then(|| state_dir.clone()),
        request,
    })? + "\n";
    for socket in [&state_dir, Path::new(RUN_DIR)].map(|folder| folder.join(SOCKET)) {
        let mut stream = match UnixStream::connect(&socket) {
            Ok(stream) => BufReader::new(stream),
            Err(error) if error.kind() == ErrorKind::PermissionDenied && !settings.names_state_dir() => {
                bail!("cannot reach the agent at {}; run this as root", socket.display())
            }
            Err(_) => continue,
        };
        stream.get_ref().set_read_timeout(Some(ANSWER_TIME))?;
        // An agent that turns the client away says why, and may not wait for the request.
        let _ = stream.get_mut().write_all(line.as_bytes());
        let mut answer = String::new();
        match stream.read_line(&mut answer) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                bail!("the agent does not answer at {}", socket.display())
            }
            _ if !answer.ends_with('\n') => continue,
            _ => {}
        }
        match serde_json::from_str(&answer).context("the agent's answer is not understood")? {
            Reply::Done(value) => return Ok(Some((value, stream))),
            Reply::Failed(why) => {
                return Err(Mistakes(why.lines().map(text::inert).collect::<Vec<_>>().join("\n")).into());
            }
            Reply::AnotherAgent => {}
        }
    }
    Ok(None)
}

pub fn ask<T: DeserializeOwned>(settings: &Settings, request: Request) -> Result<Option<T>> {
    call(settings, request)?
        .map(|(value, _)| serde_json::from_value(value).context("the agent's answer is not understood"))
        .transpose()
}

/// Hands the journal's records to `take`, for as long as that returns true.
pub fn stored_records(
    settings: &Settings,
    wanted: Wanted,
    mut take: impl FnMut(Entry) -> bool,
) -> Result<()> {
    let (after, series) = wanted.place(&settings.state_dir());
    let mut reader = journal::read(&settings.state_dir(), series, after)?;
    while reader.next(u64::MAX)?.is_some_and(&mut take) {}
    Ok(())
}

/// Records on their way from the agent, which also has what the disk has not taken.
pub struct Live {
    pub newest: u64,
    stream: BufReader<UnixStream>,
}

pub fn live_records(settings: &Settings, wanted: Wanted) -> Result<Option<Live>> {
    let Some((newest, stream)) = call(settings, Request::Records(wanted))? else { return Ok(None) };
    stream.get_ref().set_read_timeout(Some(ANSWER_TIME).filter(|_| !wanted.follow))?;
    Ok(Some(Live { newest: newest.as_u64().unwrap_or(0), stream }))
}

/// Returns once a running agent has written all that it has, or cannot.
pub fn wait_for_journal(settings: &Settings) -> Result<()> {
    live_records(settings, Wanted { after: u64::MAX, ..Wanted::default() })?.map(|live| live.each(|_| false));
    Ok(())
}

impl Live {
    /// Hands them to `take`, for as long as that returns true. Returns false if the agent went first.
    pub fn each(self, mut take: impl FnMut(Entry) -> bool) -> bool {
        let mut stream = self.stream;
        let mut line = Vec::new();
        while stream.read_until(b'\n', &mut line).is_ok() {
            match Entry::parse(&line).map(&mut take) {
                Some(true) => line.clear(),
                Some(false) => return true,
                None => return line == b"\n",
            }
        }
        false
    }
}
