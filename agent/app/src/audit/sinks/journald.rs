//! Records as entries of systemd's journal, by its native protocol.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;

use anyhow::{Context, Result};
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::libc::{EMSGSIZE, ENOBUFS};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use tokio::io::Interest;
use tokio::net::UnixDatagram;

use super::Answer;
use super::labels::{self, IDENTIFIER, Level};
use crate::audit::Stored;
use crate::audit::journal::Entry;
use crate::settings::{Facility, Sink};
use crate::text::inert;

fn encode(entry: &Entry, facility: Facility) -> Option<String> {
    let (record, mut fields) = (Stored::parse(&entry.line)?, String::new());
    // An inert value has no line end, so it cannot begin another field.
    let mut add = |name: &str, value: &str| fields.extend([name, "=", &inert(value), "\n"]);
    add("MESSAGE", &format!("{}: {}", record.title(), record.text("message")));
    add("PRIORITY", &(Level::of(&record) as u8).to_string());
    add("SYSLOG_FACILITY", &(facility as u8).to_string());
    add("SYSLOG_IDENTIFIER", IDENTIFIER);
    add("ALLOCGUARD_SEQ", &entry.seq.to_string());
    for (path, value) in labels::fields(&record) {
        add(&format!("ALLOCGUARD_{}", path.replace('.', "_").to_ascii_uppercase()), value);
    }
    add("ALLOCGUARD_RECORD", String::from_utf8_lossy(&entry.line).trim_end());
    Some(fields)
}

/// journald takes what no datagram can hold as a sealed file, whose descriptor comes in an empty one.
async fn send_as_file(socket: &UnixDatagram, fields: &[u8]) -> io::Result<usize> {
    let mut file = File::from(memfd_create(IDENTIFIER, MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING)?);
    file.write_all(fields)?;
    let seals =
        SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_WRITE | SealFlag::F_SEAL_SEAL;
    fcntl(&file, FcntlArg::F_ADD_SEALS(seals))?;
    let pass = || {
        let rights = ControlMessage::ScmRights(&[file.as_raw_fd()]);
        Ok(sendmsg::<()>(socket.as_raw_fd(), &[], &[rights], MsgFlags::MSG_NOSIGNAL, None)?)
    };
    socket.async_io(Interest::WRITABLE, pass).await
}

pub async fn send(sink: &Sink, batch: &[Entry]) -> Result<Answer> {
    let path = sink.journald_socket()?;
    let sending = async {
        let socket = UnixDatagram::unbound()?;
        socket.connect(&path)?;
        for fields in batch.iter().filter_map(|entry| encode(entry, sink.facility())) {
            match socket.send(fields.as_bytes()).await {
                Err(error) if matches!(error.raw_os_error(), Some(EMSGSIZE | ENOBUFS)) => {
                    send_as_file(&socket, fields.as_bytes()).await?
                }
                sent => sent?,
            };
        }
        io::Result::Ok(Answer::Taken { rejected: 0 })
    };
    sending.await.with_context(|| format!("cannot reach {}", path.display()))
}
