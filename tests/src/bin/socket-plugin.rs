//! A small real NRI plugin, and the other parties to plugins' sockets. It runs until it is killed.
//!
//! - `nri SOCKET HABIT NAME...` registers once for each name, and pins every new container to CPU 1.
//! - `runtime SOCKET` stands in for containerd's end.
//! - `listen SOCKET [replace|rename|OTHER]` listens: after removing or by replacing whatever file is there, or
//!   with a connection to another socket.

use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;
use std::{fs, io, thread};

use allocguard_tests::nri_plugin::{CREATE_CONTAINER_EVENT, field, serve, subscription};

const RETRY: Duration = Duration::from_millis(500);

/// What a plugin does when its connection closes.
#[derive(Clone, Copy, PartialEq)]
enum Habit {
    GiveUp,
    /// As Koordinator 1.5 does when the close comes at a bad moment: two retry loops in place of one.
    Multiply,
    /// Worse: each failed attempt adds a loop too.
    Explode,
}

fn answer(method: &str, _payload: &[u8]) -> Vec<u8> {
    match method {
        "Configure" => subscription(&[CREATE_CONTAINER_EVENT]),
        // adjust.linux.resources.cpu.cpus
        "CreateContainer" => [6, 2, 2, 6, 1].into_iter().fold(b"1".to_vec(), |inner, tag| field(tag, &inner)),
        _ => Vec::new(),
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
                            let _ = serve(socket, name, answer);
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
