//! Records as syslog messages, each with its JSON as the text. Syslog has no answers, so a message counts as taken
//! once nothing more can be learnt of it.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use nix::libc::{EMSGSIZE, ENOBUFS, EPROTOTYPE};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UdpSocket, UnixDatagram};
use tokio::time::{sleep, timeout};

use super::Answer;
use super::labels::{IDENTIFIER, Level};
use crate::audit::Stored;
use crate::audit::journal::Entry;
use crate::clients::http::Place;
use crate::clients::tls;
use crate::host::container;
use crate::settings::{Facility, Sink, SyslogAddress};
use crate::text::inert;

/// UDP has no flow control, and a backlog sent at once would overflow the receiver's buffer.
const DATAGRAM_PAUSE: Duration = Duration::from_millis(1);
/// A server gets this long to say that its UDP port is closed, or to hang up.
const REFUSAL_TIME: Duration = Duration::from_millis(200);

struct Message {
    record: Stored,
    priority: u8,
    text: String,
}

/// Makes a field of the header, which holds only visible ASCII.
fn header_field(text: &str, most: usize) -> String {
    let visible = text.chars().take(most).map(|letter| if letter.is_ascii_graphic() { letter } else { '_' });
    if text.is_empty() { "-".to_owned() } else { visible.collect() }
}

impl Message {
    fn new(entry: &Entry, facility: Facility) -> Option<Self> {
        let record = Stored::parse(&entry.line)?;
        // Some servers split a long message. With JSON's escape for `<`, no piece can pass for a new one.
        let text = inert(String::from_utf8_lossy(&entry.line).trim_end()).replace('<', "\\u003c");
        Some(Self { priority: facility as u8 * 8 + Level::of(&record) as u8, record, text })
    }

    /// journald does not parse RFC 5424, so the local socket gets the old form, to which the daemon adds the time.
    fn local(&self) -> String {
        format!("<{}>{IDENTIFIER}[{}]: {}", self.priority, std::process::id(), self.text)
    }

    fn rfc5424(&self, node: &str) -> String {
        let Self { record, priority, text } = self;
        let (time, pid) = (humantime::format_rfc3339_micros(record.time()), std::process::id());
        let (host, kind) = (header_field(node, 255), header_field(record.text("type"), 32));
        format!("<{priority}>1 {time} {host} {IDENTIFIER} {pid} {kind} - {text}")
    }
}

/// Returns 1 for a message that no datagram can hold, and 0 for one that was sent.
fn count_too_large(sent: io::Result<usize>, signs: &[i32]) -> io::Result<u64> {
    match sent {
        Err(error) if error.raw_os_error().is_some_and(|code| signs.contains(&code)) => Ok(1),
        sent => sent.map(|_| 0),
    }
}

async fn to_local_socket(path: &Path, messages: impl Iterator<Item = String>) -> Result<u64> {
    let (socket, mut too_large) = (UnixDatagram::unbound()?, 0);
    match socket.connect(path) {
        Err(error) if error.raw_os_error() == Some(EPROTOTYPE) => {
            return to_stream(&Place::Unix(path.to_owned()), messages.map(|message| message + "\n")).await;
        }
        connected => connected?,
    }
    for message in messages {
        too_large += count_too_large(socket.send(message.as_bytes()).await, &[EMSGSIZE, ENOBUFS])?;
    }
    Ok(too_large)
}

async fn to_udp_address(address: SocketAddr, messages: impl Iterator<Item = String>) -> Result<u64> {
    let any: IpAddr =
        if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let (socket, mut too_large) = (UdpSocket::bind(SocketAddr::new(any, 0)).await?, 0);
    socket.connect(address).await?;
    for message in messages {
        too_large += count_too_large(socket.send(message.as_bytes()).await, &[EMSGSIZE])?;
        sleep(DATAGRAM_PAUSE).await;
    }
    sleep(REFUSAL_TIME).await;
    socket.take_error()?.map_or(Ok(too_large), |error| Err(error.into()))
}

async fn to_udp_host(host: &str, port: u16, messages: impl Iterator<Item = String> + Clone) -> Result<u64> {
    let mut failure = anyhow!("the name has no address");
    for address in container::resolve(host, port).await? {
        match to_udp_address(address, messages.clone()).await {
            Ok(too_large) => return Ok(too_large),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

/// A server closes its side once it has read to the end, and resets it if it goes with messages unread.
async fn to_stream(place: &Place, frames: impl Iterator<Item = String>) -> Result<u64> {
    let mut stream = place.connect().await?;
    stream.write_all(frames.collect::<String>().as_bytes()).await?;
    stream.flush().await?;
    // A balancer with no server behind it closes its side too, but does not wait for the end.
    let (heard, is_early) = match timeout(REFUSAL_TIME, stream.read_u8()).await {
        Ok(heard) => (heard, true),
        Err(_) => {
            stream.shutdown().await?;
            (stream.read_u8().await, false)
        }
    };
    match heard {
        Ok(_) => bail!("it answers, which no syslog server does"),
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
            ensure!(!is_early, "it hangs up");
            Ok(0)
        }
        Err(error) => Err(error.into()),
    }
}

pub async fn send(sink: &Sink, node: &str, batch: &[Entry]) -> Result<Answer> {
    let messages = batch.iter().filter_map(|entry| Message::new(entry, sink.facility()));
    let rejected = match sink.syslog_address()? {
        SyslogAddress::Local(path) => to_local_socket(&path, messages.map(|message| message.local()))
            .await
            .with_context(|| format!("cannot reach {}", path.display()))?,
        SyslogAddress::Udp { host, port } => {
            to_udp_host(&host, port, messages.map(|message| message.rfc5424(node)))
                .await
                .with_context(|| format!("cannot reach {host}:{port}"))?
        }
        SyslogAddress::Tcp { host, port, has_tls } => {
            let tls = has_tls.then(|| tls::for_host(&host, &sink.trust())).transpose()?;
            let frames =
                messages.map(|message| message.rfc5424(node)).map(|text| format!("{} {text}", text.len()));
            to_stream(&Place::Tcp { host: host.clone(), port, tls }, frames)
                .await
                .with_context(|| format!("cannot reach {host}:{port}"))?
        }
    };
    Ok(Answer::Taken { rejected })
}
