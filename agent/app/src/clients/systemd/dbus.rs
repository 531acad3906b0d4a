//! As much of D-Bus as calls to systemd take: one peer, one call at a time, and the few types of a unit's properties.

use anyhow::{Context, Result, bail, ensure};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

use crate::text::lossy;

const MAX_MESSAGE_BYTES: usize = 4 << 20;
const LITTLE_ENDIAN: u8 = b'l';
const VERSION: u8 = 1;
const CALL: u8 = 1;
const RETURN: u8 = 2;
const ERROR: u8 = 3;
/// The codes of a header's fields.
const PATH: u8 = 1;
const INTERFACE: u8 = 2;
const MEMBER: u8 = 3;
const SIGNATURE: u8 = 8;

/// Each value begins at a multiple of its size, and a struct at a multiple of eight.
#[derive(Default)]
pub struct Writer(Vec<u8>);

impl Writer {
    fn align(&mut self, size: usize) -> &mut Self {
        self.0.resize(self.0.len().next_multiple_of(size), 0);
        self
    }

    fn raw(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend(bytes);
        self
    }

    pub fn number(&mut self, number: u32) -> &mut Self {
        self.align(4).raw(&number.to_le_bytes())
    }

    pub fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.number(bytes.len() as u32).raw(bytes)
    }

    pub fn text(&mut self, text: &str) -> &mut Self {
        self.bytes(text.as_bytes()).raw(&[0])
    }

    /// A variant is the signature of its type, and then the value.
    pub fn signature(&mut self, types: &str) -> &mut Self {
        self.raw(&[types.len() as u8]).raw(types.as_bytes()).raw(&[0])
    }

    /// An array of structs.
    pub fn structs<T>(
        &mut self,
        items: impl IntoIterator<Item = T>,
        write: impl Fn(&mut Self, T),
    ) -> &mut Self {
        let after_length = self.number(0).0.len();
        let start = self.align(8).0.len();
        items.into_iter().for_each(|item| write(self.align(8), item));
        let length = (self.0.len() - start) as u32;
        self.0[after_length - 4..after_length].copy_from_slice(&length.to_le_bytes());
        self
    }
}

/// The body of a reply.
pub struct Reader {
    bytes: Vec<u8>,
    at: usize,
}

impl Reader {
    fn take(&mut self, length: usize) -> Option<&[u8]> {
        self.at += length;
        self.bytes.get(self.at - length..self.at)
    }

    fn length(&mut self) -> Option<usize> {
        self.at = self.at.next_multiple_of(4);
        Some(u32::from_le_bytes(*self.take(4)?.first_chunk()?) as usize)
    }

    pub fn bytes(&mut self) -> Option<Vec<u8>> {
        self.length().and_then(|length| self.take(length)).map(Vec::from)
    }

    pub fn text(&mut self) -> Option<String> {
        let text = lossy(self.bytes()?);
        self.take(1).and(Some(text))
    }

    /// Enters a variant, if it has this type.
    pub fn variant(&mut self, types: &str) -> Option<&mut Self> {
        (self.take(types.len() + 2)? == Writer::default().signature(types).0).then_some(self)
    }

    pub fn structs<T>(&mut self, read: impl Fn(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        let (length, mut items) = (self.length()?, Vec::new());
        let end = self.at.next_multiple_of(8) + length;
        while self.at.next_multiple_of(8) < end {
            self.at = self.at.next_multiple_of(8);
            items.push(read(self)?);
        }
        Some(items)
    }
}

#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub object: &'a str,
    pub interface: &'a str,
    pub method: &'a str,
    pub signature: &'a str,
    pub body: &'a Writer,
}

pub struct Peer {
    stream: BufReader<UnixStream>,
    serial: u32,
}

impl Peer {
    /// Only root can.
    pub async fn connect(socket: &str) -> Result<Self> {
        let (mut stream, mut answer) = (BufReader::new(UnixStream::connect(socket).await?), String::new());
        // The user's number is spelled out in hexadecimal ASCII.
        stream.write_all(b"\0AUTH EXTERNAL 30\r\nBEGIN\r\n").await?;
        (&mut stream).take(256).read_line(&mut answer).await?;
        ensure!(answer.is_empty() || answer.starts_with("OK "), "{socket} answered {answer:?}");
        Ok(Self { stream, serial: 0 })
    }

    /// The peer comes back only with the reply, so that no later call can be given this one's.
    pub async fn call(mut self, call: &Call<'_>) -> Result<(Self, Reader)> {
        self.serial += 1;
        self.stream.write_all(&call.message(self.serial)).await?;
        loop {
            match receive(&mut self.stream).await? {
                (RETURN, reply) => return Ok((self, reply)),
                (ERROR, mut reply) => bail!("{}", reply.text().context("it has refused")?),
                // systemd sends its signals to all who are connected.
                _ => {}
            }
        }
    }
}

impl Call<'_> {
    fn message(&self, serial: u32) -> Vec<u8> {
        let Self { object, interface, method, signature, body } = *self;
        let mut message = Writer::default();
        message.raw(&[LITTLE_ENDIAN, CALL, 0, VERSION]).number(body.0.len() as u32).number(serial);
        let fields = [
            (PATH, "o", object),
            (INTERFACE, "s", interface),
            (MEMBER, "s", method),
            (SIGNATURE, "g", signature),
        ];
        message.structs(fields, |field, (code, kind, value)| {
            let write = if code == SIGNATURE { Writer::signature } else { Writer::text };
            write(field.raw(&[code]).signature(kind), value);
        });
        message.align(8).raw(&body.0);
        message.0
    }
}

/// Returns the next message's kind and body.
async fn receive(peer: &mut BufReader<UnixStream>) -> Result<(u8, Reader)> {
    let mut head = [[0; 4]; 4];
    peer.read_exact(head.as_flattened_mut()).await?;
    let [[order, kind, ..], body, _serial, fields] = head;
    let [body, fields] = [body, fields].map(|length| u32::from_le_bytes(length) as usize);
    ensure!(
        order == LITTLE_ENDIAN && body + fields <= MAX_MESSAGE_BYTES,
        "its answer is too long or damaged"
    );
    let at = fields.next_multiple_of(8);
    let mut bytes = vec![0; at + body];
    peer.read_exact(&mut bytes).await?;
    Ok((kind, Reader { bytes, at }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_replies() {
        let pairs = b"\x05a(ss)\0\0\x1f\0\0\0\0\0\0\0\x01\0\0\0a\0\0\0\x01\0\0\0r\0\0\0\x01\0\0\0b\0\0\0\x02\0\0\0rw\0";
        let mut written = Writer::default();
        written.signature("a(ss)").structs([("a", "r"), ("b", "rw")], |pair, (name, how)| {
            pair.text(name).text(how);
        });
        assert_eq!(written.0, pairs);
        crate::fuzz::bytes(&[pairs], |bytes| {
            let mut reply = Reader { bytes: bytes.into(), at: 0 };
            let read = reply
                .variant("a(ss)")
                .and_then(|list| list.structs(|pair| Some(pair.text()? + &pair.text()?)));
            read.is_some_and(|read| read == ["ar", "brw"])
        });
    }
}
