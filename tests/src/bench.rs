//! What the hooks add to system calls that are none of allocguard's business. In this guest a nanosecond is
//! an instruction.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::time::Instant;

use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};

use crate::harness::{Agent, Bench, Cgroup, NRI_SOCKET, Plugin, sh};

const CALLS: [&str; 4] = ["read", "write", "open", "send"];
/// The mode, whether there is an NRI socket, and the most that may be added to each call.
const CASES: [(&str, bool, [i64; 4]); 4] = [
    ("audit", false, [0, 0, 0, 0]),
    ("repair", false, [0, 0, 0, 0]),
    ("audit", true, [0, 0, 0, 200]),
    ("enforce", true, [240, 260, 0, 200]),
];

/// The same call varies by a few instructions from one measurement to the next. An empty hook costs some 190.
const RESOLUTION: i64 = 8;

/// The least of many tries, since interrupts and the allocator's slow paths only add.
fn instructions(mut call: impl FnMut(), mut undo: impl FnMut()) -> i64 {
    let once = |_| {
        let began = Instant::now();
        call();
        let count = began.elapsed().as_nanos() as i64;
        undo();
        count
    };
    (0..2000).map(once).min().unwrap()
}

fn measure(file: &File, (mut near, mut far): (&UnixStream, &UnixStream)) -> [i64; 4] {
    [
        instructions(|| file.read_exact_at(&mut [0], 0).unwrap(), || {}),
        instructions(|| file.write_all_at(&[0], 0).unwrap(), || {}),
        instructions(|| drop(File::open("/tmp/unrelated").unwrap()), || {}),
        instructions(|| near.write_all(&[0]).unwrap(), || far.read_exact(&mut [0]).unwrap()),
    ]
}

pub fn run() {
    Bench::empty();
    let service = Cgroup::create("/runtime");
    sh("mkdir -p /run/nri && echo > /tmp/unrelated");
    let file = File::options().read(true).write(true).open("/tmp/unrelated").unwrap();
    // The first inotify watch on a file system adds to all of its calls. On a node, systemd has some already.
    let watcher = Inotify::init(InitFlags::IN_CLOEXEC).unwrap();
    watcher.add_watch("/etc", AddWatchFlags::IN_DELETE_SELF).unwrap();
    let (near, far) = UnixStream::pair().unwrap();
    let row = |title: &str, cells: [String; 4]| {
        println!("{title:<24}{}", cells.map(|cell| format!("{cell:>8}")).concat())
    };
    row("instructions", CALLS.map(str::to_owned));
    let bare = measure(&file, (&near, &far));
    row("the bare call", bare.map(|count| count.to_string()));
    let mut is_within = true;
    for (mode, has_nri, limits) in CASES {
        let _runtime = has_nri.then(|| Plugin::start(&service, &format!("runtime {NRI_SOCKET}")));
        let agent = Agent::start(&format!("--mode {mode}"));
        agent.record(&[("coverage.nri-registrations.status", if has_nri { "proven" } else { "" })]);
        let counts = measure(&file, (&near, &far));
        let added: [i64; 4] = std::array::from_fn(|call| counts[call] - bare[call]);
        row(
            &format!("{mode}{}", if has_nri { ", with NRI" } else { "" }),
            added.map(|count| format!("{count:+}")),
        );
        is_within &= added.iter().zip(limits).all(|(added, limit)| *added <= limit.max(RESOLUTION));
        agent.stop();
    }
    assert!(is_within, "the limits are {CASES:?}");
}
