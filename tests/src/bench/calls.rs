//! What a watcher adds to system calls that are none of its business.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};

use super::counting::{elapsed, in_new_thread, pass, undisturbed};
use super::report;
use super::watchers::Watcher;
use crate::harness::{Cgroup, NRI_SOCKET, Plugin, move_to, sh};

const CALLS: [&str; 5] = ["read", "write", "open", "switch", "send"];
const FILE: &str = "/tmp/unrelated";

pub struct Calls {
    file: File,
    sockets: (UnixStream, UnixStream),
    /// The first inotify watch on a file system adds to all of its calls. On a node, systemd has some already.
    _watcher: Inotify,
}

/// The least of many tries, since interrupts and the allocator's slow paths only add.
fn least(mut call: impl FnMut(), mut undo: impl FnMut()) -> i64 {
    let once = |_| {
        let count = elapsed(&mut call);
        undo();
        count.cast_signed()
    };
    (0..2000).map(once).min().unwrap()
}

/// To another thread and back.
fn two_switches() -> i64 {
    let is_done = AtomicBool::new(false);
    let count = || {
        thread::scope(|scope| {
            scope.spawn(|| {
                while !is_done.load(Ordering::Relaxed) {
                    thread::yield_now();
                }
            });
            let count = least(thread::yield_now, || {});
            is_done.store(true, Ordering::Relaxed);
            count
        })
    };
    undisturbed(count)
}

impl Calls {
    pub fn measure(column: &str) -> Self {
        sh(&format!("echo > {FILE}"));
        let watcher = Inotify::init(InitFlags::IN_CLOEXEC).unwrap();
        watcher.add_watch("/etc", AddWatchFlags::IN_DELETE_SELF).unwrap();
        let file = File::options().read(true).write(true).open(FILE).unwrap();
        let calls = Self { file, sockets: UnixStream::pair().unwrap(), _watcher: watcher };
        CALLS
            .iter()
            .zip(calls.count())
            .for_each(|(call, count)| report(&format!("call {call}"), column, count));
        calls
    }

    fn count(&self) -> [i64; 5] {
        let (file, (mut near, mut far)) = (&self.file, (&self.sockets.0, &self.sockets.1));
        let count = move || {
            [
                least(|| file.read_exact_at(&mut [0], 0).unwrap(), || {}),
                least(|| file.write_all_at(&[0], 0).unwrap(), || {}),
                least(|| drop(File::open(FILE).unwrap()), || {}),
                two_switches() / 2,
                least(|| near.write_all(&[0]).unwrap(), || far.read_exact(&mut [0]).unwrap()),
            ]
        };
        in_new_thread(count)
    }

    /// The bare calls are counted anew, since a controller that runc turns on adds to them.
    pub fn compare(&self, case: &str, start: impl FnOnce() -> Watcher) -> Watcher {
        let (bare, watcher) = (self.count(), start());
        for ((call, count), bare) in CALLS.iter().zip(self.count()).zip(bare) {
            report(&format!("{case} {call}"), watcher.column, count - bare);
        }
        watcher
    }

    /// CPU 2 is the first pod's.
    pub fn compare_traced(&self) {
        let count = || {
            [0, 2].map(|cpu| {
                in_new_thread(|| {
                    move_to(cpu);
                    two_switches() / 2
                })
            })
        };
        let (bare, agent) = (count(), Watcher::allocguard("allocguard", "audit --trace-intruders true"));
        agent.agent().record(&[("coverage.switch-tracing.status", "proven")]);
        pass(1000);
        for ((measure, count), bare) in ["trace switch", "trace exclusive"].into_iter().zip(count()).zip(bare)
        {
            report(measure, agent.column, count - bare);
        }
        agent.stop();
    }

    pub fn compare_modes(&self) {
        let service = Cgroup::create("/runtime");
        sh("mkdir -p /run/nri");
        for (case, mode, has_nri) in
            [("call", "repair", false), ("enforce", "enforce", false), ("nri", "audit", true)]
        {
            let _runtime = has_nri.then(|| Plugin::start(&service, &format!("runtime {NRI_SOCKET}")));
            let agent = self.compare(case, || Watcher::allocguard("allocguard", mode));
            agent
                .agent()
                .record(&[("coverage.nri-registrations.status", if has_nri { "proven" } else { "" })]);
            agent.stop();
        }
        sh("rm -r /run/nri");
    }
}
