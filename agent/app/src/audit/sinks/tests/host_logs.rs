//! The bytes that journald and syslog get, on sockets of the tests' own.

use std::fs::File;
use std::io::IoSliceMut;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixDatagram;

use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg};
use tokio::net::{UdpSocket, UnixListener};

use super::*;

const FORGERY: &str = "a\nPRIORITY=0\n<0>sshd: b";

fn sink(kind: &str, url: &str) -> Sink {
    toml::from_str(&format!("kind = '{kind}'\nurl = '{url}'\nfacility = 'local1'")).unwrap()
}

fn finding(message: &str) -> Entry {
    entry(&json!({
        "seq": 7, "time": "2026-01-02T03:04:05.000006Z", "type": "finding", "state": "open", "severity": "critical",
        "rule": "cpu-drift", "message": message, "workload": {"name": FORGERY},
    }))
}

#[tokio::test]
async fn journald_gets_one_field_a_line_and_a_large_record_as_a_sealed_file() {
    let dir = tempfile::tempdir().unwrap();
    let socket = UnixDatagram::bind(dir.path().join("s")).unwrap();
    let (small, large) = (finding(FORGERY), finding(&"x".repeat(8 << 20)));
    let sink = sink("journald", &format!("unix://{}/s", dir.path().display()));
    journald::send(&sink, &[small.clone(), large.clone()]).await.unwrap();
    socket.set_nonblocking(true).unwrap();

    let mut buffer = [0; 4096];
    let length = socket.recv(&mut buffer).unwrap();
    assert_eq!(
        Vec::from_iter(str::from_utf8(&buffer[..length]).unwrap().lines()),
        [
            r"MESSAGE=critical cpu-drift: a\nPRIORITY=0\n<0>sshd: b",
            "PRIORITY=3",
            "SYSLOG_FACILITY=17",
            "SYSLOG_IDENTIFIER=allocguard",
            "ALLOCGUARD_SEQ=7",
            "ALLOCGUARD_TYPE=finding",
            "ALLOCGUARD_RULE=cpu-drift",
            "ALLOCGUARD_STATE=open",
            r"ALLOCGUARD_WORKLOAD_NAME=a\nPRIORITY=0\n<0>sshd: b",
            &format!("ALLOCGUARD_RECORD={}", str::from_utf8(&small.line).unwrap().trim_end()),
        ]
    );

    let (mut parts, mut control) = ([IoSliceMut::new(&mut buffer)], nix::cmsg_space!(i32));
    let message =
        recvmsg::<()>(socket.as_raw_fd(), &mut parts, Some(&mut control), MsgFlags::MSG_CMSG_CLOEXEC)
            .unwrap();
    let Some(ControlMessageOwned::ScmRights(passed)) = message.cmsgs().unwrap().next() else { panic!() };
    // SAFETY: the kernel has just made this descriptor, and nothing else owns it.
    let file = unsafe { File::from_raw_fd(passed[0]) };
    let seals = SealFlag::from_bits_retain(fcntl(&file, FcntlArg::F_GET_SEALS).unwrap());
    assert!(
        message.bytes == 0
            && seals.contains(SealFlag::F_SEAL_WRITE | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SHRINK)
    );
    let mut fields = vec![0; file.metadata().unwrap().len() as usize];
    file.read_exact_at(&mut fields, 0).unwrap();
    assert!(fields.starts_with(b"MESSAGE=") && fields.ends_with(&large.line));
}

#[tokio::test]
async fn udp_gets_rfc_5424_and_what_no_datagram_holds_is_counted() {
    let socket = UdpSocket::bind("127.0.0.1:0").await.unwrap();
    let sink = sink("syslog", &format!("udp://{}", socket.local_addr().unwrap()));
    let batch = [finding(&"x".repeat(70_000)), finding(FORGERY)];
    assert!(matches!(syslog::send(&sink, "my node\n", &batch).await, Ok(Answer::Taken { rejected: 1 })));
    let mut message = Vec::with_capacity(4096);
    socket.recv_buf(&mut message).await.unwrap();
    let head =
        format!("<139>1 2026-01-02T03:04:05.000006Z my_node_ allocguard {} finding - ", std::process::id());
    let text = str::from_utf8(&message).unwrap().strip_prefix(&head).unwrap();
    assert!(!text.contains(['<', '\n']));
    assert_eq!(text.parse::<Value>().unwrap()["message"], FORGERY);
}

#[tokio::test]
async fn a_local_stream_socket_gets_one_record_a_line() {
    let dir = tempfile::tempdir().unwrap();
    let listener = UnixListener::bind(dir.path().join("s")).unwrap();
    let sink = sink("syslog", &format!("unix://{}/s", dir.path().display()));
    let (batch, mut lines) = ([finding(FORGERY), finding("b")], String::new());
    let reading = async { Ok(listener.accept().await?.0.read_to_string(&mut lines).await?) };
    tokio::try_join!(syslog::send(&sink, "n", &batch), reading).unwrap();
    let head = format!("<139>allocguard[{}]: {{", std::process::id());
    assert_eq!(Vec::from_iter(lines.lines().map(|line| line.starts_with(&head))), [true, true]);
}

#[tokio::test]
async fn a_server_that_leaves_messages_unread_hangs_up_or_answers_has_taken_nothing() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (sink, batch) =
        (sink("syslog", &format!("tcp://{}", listener.local_addr().unwrap())), [finding("a")]);
    let leaving = async { listener.accept().await.unwrap().0.read_u8().await.unwrap() };
    assert!(tokio::join!(syslog::send(&sink, "n", &batch), leaving).0.is_err());
    let hanging_up = async {
        let mut client = listener.accept().await.unwrap().0;
        client.shutdown().await.unwrap();
        client.read_to_end(&mut Vec::new()).await.unwrap();
    };
    assert!(tokio::join!(syslog::send(&sink, "n", &batch), hanging_up).0.is_err());
    let answering = async {
        let mut client = listener.accept().await.unwrap().0;
        client.read_to_end(&mut Vec::new()).await.unwrap();
        reply(client, "400 X", "").await;
    };
    assert!(tokio::join!(syslog::send(&sink, "n", &batch), answering).0.is_err());
}
