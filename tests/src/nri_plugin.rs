//! A plugin's end of NRI: ttrpc on two streams of one socket.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;

use prost::Message;

const PLUGIN_STREAM: u32 = 1;
const RUNTIME_STREAM: u32 = 2;
const REQUEST: u8 = 1;
const RESPONSE: u8 = 2;
pub const CREATE_CONTAINER_EVENT: u32 = 4;
pub const STOP_CONTAINER_EVENT: u32 = 10;

#[derive(Message)]
struct Request {
    #[prost(string, tag = "1")]
    service: String,
    #[prost(string, tag = "2")]
    method: String,
    #[prost(bytes, tag = "3")]
    payload: Vec<u8>,
}

/// A field that has a string or a message.
pub fn field(tag: u32, content: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    prost::encoding::bytes::encode(tag, &content.to_vec(), &mut bytes);
    bytes
}

/// The answer to `Configure`.
pub fn subscription(events: &[u32]) -> Vec<u8> {
    let mut bytes = Vec::new();
    prost::encoding::uint32::encode(2, &events.iter().map(|event| 1 << (event - 1)).sum(), &mut bytes);
    bytes
}

/// In two writes, as Go's client does it.
fn send(socket: &mut UnixStream, stream: u32, call: &[u8], kind: u8, body: &[u8]) -> io::Result<()> {
    let message = [&(body.len() as u32).to_be_bytes(), call, &[kind, 0], body].concat();
    socket.write_all(&[stream.to_be_bytes(), (message.len() as u32).to_be_bytes()].concat())?;
    socket.write_all(&message)
}

fn word(bytes: &[u8]) -> u32 {
    u32::from_be_bytes(*bytes.first_chunk().unwrap())
}

/// Registers as `name`, such as `00-pinner`. `answer` is given each call's method and payload.
pub fn serve(
    mut socket: UnixStream,
    name: &str,
    mut answer: impl FnMut(&str, &[u8]) -> Vec<u8>,
) -> io::Result<()> {
    let (index, name) = name.split_once('-').unwrap();
    let payload = [field(1, name.as_bytes()), field(2, index.as_bytes())].concat();
    let request =
        Request { service: "nri.pkg.api.v1alpha1.Runtime".into(), method: "RegisterPlugin".into(), payload };
    send(&mut socket, RUNTIME_STREAM, &1_u32.to_be_bytes(), REQUEST, &request.encode_to_vec())?;
    let (mut header, mut calls) = ([0; 8], Vec::new());
    loop {
        socket.read_exact(&mut header)?;
        let mut frame = vec![0; word(&header[4..]) as usize];
        socket.read_exact(&mut frame)?;
        calls.extend(frame.iter().filter(|_| word(&header) == PLUGIN_STREAM));
        while calls.len() >= 10 && calls.len() >= 10 + word(&calls) as usize {
            let call: Vec<u8> = calls.drain(..10 + word(&calls) as usize).collect();
            let Request { method, payload, .. } = Request::decode(&call[10..])?;
            let response = [field(1, &[]), field(2, &answer(&method, &payload))].concat();
            send(&mut socket, PLUGIN_STREAM, &call[4..8], RESPONSE, &response)?;
            println!("{method}");
        }
    }
}
