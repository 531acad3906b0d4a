//! A small real NRI plugin, and the other parties to plugins' sockets. It runs until it is killed.
//!
//! - `nri SOCKET HABIT NAME...` registers once for each name, and pins every new container to CPU 1.
//! - `runtime SOCKET` stands in for containerd's end.
//! - `listen SOCKET [replace|rename|OTHER]` listens: after removing or by replacing whatever file is there, or
//!   with a connection to another socket.

use std::io::{self, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;
use std::{fs, thread};

use prost::Message;

const PLUGIN_STREAM: u32 = 1;
const RUNTIME_STREAM: u32 = 2;
const REQUEST: u8 = 1;
const RESPONSE: u8 = 2;
const CREATE_CONTAINER_EVENT: u32 = 4;
const RETRY: Duration = Duration::from_millis(500);

#[derive(Message)]
struct Request {
    #[prost(string, tag = "1")]
    service: String,
    #[prost(string, tag = "2")]
    method: String,
    #[prost(bytes, tag = "3")]
    payload: Vec<u8>,
}

/// What a plugin does when its connection closes.
#[derive(Clone, Copy, PartialEq)]
enum Habit {
    GiveUp,
    /// As Koordinator 1.5 does when the close comes at a bad moment: two retry loops in place of one.
    Multiply,
    /// Worse: each failed attempt adds a loop too.
    Explode,
}

/// A field of at most 127 bytes.
fn field(tag: u8, content: &[u8]) -> Vec<u8> {
    [&[tag << 3 | 2, content.len() as u8], content].concat()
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

fn answer(method: &str) -> Vec<u8> {
    let payload = match method {
        "Configure" => vec![2 << 3, 1 << (CREATE_CONTAINER_EVENT - 1)],
        // adjust.linux.resources.cpu.cpus
        "CreateContainer" => [6, 2, 2, 6, 1].into_iter().fold(b"1".to_vec(), |inner, tag| field(tag, &inner)),
        _ => Vec::new(),
    };
    [field(1, &[]), field(2, &payload)].concat()
}

fn serve(mut socket: UnixStream, name: &str) -> io::Result<()> {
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
            let method = Request::decode(&call[10..])?.method;
            send(&mut socket, PLUGIN_STREAM, &call[4..8], RESPONSE, &answer(&method))?;
            println!("{method}");
        }
    }
}

fn keep_connected(path: &'static str, habit: Habit, name: &'static str, mut loops: u32) {
    thread::spawn(move || {
        while loops > 0 {
            let attempts = loops;
            for _ in 0..attempts {
                match UnixStream::connect(path) {
                    Ok(socket) => {
                        loops -= 1;
                        thread::spawn(move || {
                            let _ = serve(socket, name);
                            println!("closed");
                            keep_connected(path, habit, name, if habit == Habit::GiveUp { 0 } else { 2 });
                        });
                    }
                    Err(error) => {
                        println!("{error}");
                        loops = if habit == Habit::Explode { (loops + 1).min(64) } else { loops };
                    }
                }
            }
            thread::sleep(RETRY);
        }
    });
}

fn main() -> io::Result<()> {
    let arguments: Vec<&'static str> = std::env::args().skip(1).map(|argument| &*argument.leak()).collect();
    let mut _kept = None;
    match arguments[..] {
        ["nri", path, habit, ref names @ ..] => {
            let habits =
                [("give-up", Habit::GiveUp), ("multiply", Habit::Multiply), ("explode", Habit::Explode)];
            let habit = habits.into_iter().find(|(name, _)| *name == habit).unwrap().1;
            names.iter().for_each(|name| keep_connected(path, habit, name, 1));
        }
        [role @ ("runtime" | "listen"), path, ref how @ ..] => {
            if role == "runtime" || how == ["replace"] {
                let _ = fs::remove_file(path);
            }
            _kept = how.iter().find(|other| other.starts_with('/')).map(UnixStream::connect).transpose()?;
            let first = if how == ["rename"] { format!("{path}.new") } else { path.to_owned() };
            let listener = UnixListener::bind(&first)?;
            if first != path {
                fs::rename(&first, path).inspect_err(|_| drop(fs::remove_file(&first)))?;
            }
            thread::spawn(move || {
                for mut client in listener.incoming().flatten() {
                    thread::spawn(move || io::copy(&mut client, &mut io::sink()));
                }
            });
        }
        _ => panic!("unknown arguments {arguments:?}"),
    }
    println!("ready");
    loop {
        thread::park();
    }
}
