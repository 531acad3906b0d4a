//! The kubelet sends a socket's path as the HTTP authority, which a gRPC server in Rust would reject. It does so
//! to the plugins in its registry, and an old one to device plugins too.

use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::net::UnixStream;

pub fn with_valid_authority(client: UnixStream) -> DuplexStream {
    const HEADERS: u8 = 1;
    let (near, far) = tokio::io::duplex(1 << 16);
    let ((mut requests, mut replies), (mut from_server, mut to_server)) =
        (client.into_split(), tokio::io::split(near));
    tokio::spawn(async move { tokio::io::copy(&mut from_server, &mut replies).await });
    tokio::spawn(async move {
        let (mut preface, mut head) = ([0; 24], [0; 9]);
        requests.read_exact(&mut preface).await?;
        to_server.write_all(&preface).await?;
        while requests.read_exact(&mut head).await.is_ok() {
            let mut frame = vec![0; u32::from_be_bytes([0, head[0], head[1], head[2]]) as usize];
            requests.read_exact(&mut frame).await?;
            if head[3] == HEADERS {
                blank_authority(&mut frame);
            }
            to_server.write_all(&[&head, &frame[..]].concat()).await?;
        }
        to_server.shutdown().await
    });
    far
}

/// Go sends the method and the scheme by index, and then the path and the authority, each new only once.
fn blank_authority(mut fields: &mut [u8]) {
    loop {
        fields = match fields {
            [0x80..=0xff, rest @ ..] => rest,
            [0x44 | 0x45, length, rest @ ..] => &mut rest[usize::from(*length & 0x7f)..],
            [0x41, length, rest @ ..] => {
                *length &= 0x7f;
                return rest[..usize::from(*length)].fill(b'a');
            }
            _ => return,
        };
    }
}
