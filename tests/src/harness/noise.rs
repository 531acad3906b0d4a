//! Work that keeps a CPU busy, or interrupts it.

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::process::{Child, Command};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::Duration;

use nix::libc;
use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;

use super::{Cgroup, sh, wait_until};

/// A script that polls for ever, without one system call.
pub const SPIN: &str = "while :; do :; done";

/// By the scheduler's word.
pub fn run_time(pid: u32) -> Duration {
    let text = fs::read_to_string(format!("/proc/{pid}/schedstat")).unwrap();
    Duration::from_nanos(text.split(' ').next().unwrap().parse().unwrap())
}

/// A process of a given name that runs a script on given CPUs, until this is dropped.
pub struct Spinner(Child);

impl Spinner {
    pub fn start(cgroup: &Cgroup, name: &str, cpus: &str) -> Self {
        Self::running(cgroup, name, cpus, SPIN)
    }

    pub fn running(cgroup: &Cgroup, name: &str, cpus: &str, script: &str) -> Self {
        let named = format!("exec taskset -c {cpus} sh -c 'printf {name} > /proc/self/comm; {script}'");
        let spinner = Self(Command::new("sh").args(["-c", &cgroup.entering(&named)]).spawn().unwrap());
        let comm = format!("/proc/{}/comm", spinner.pid());
        wait_until("the process to start", || fs::read_to_string(&comm).unwrap().trim() == name);
        spinner
    }

    pub fn pid(&self) -> u32 {
        self.0.id()
    }
}

impl Drop for Spinner {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// The first serial port sends bytes to itself, each with an interrupt, until this is dropped.
pub struct Storm {
    is_over: Arc<AtomicBool>,
    sender: Option<JoinHandle<()>>,
}

impl Storm {
    pub const AFFINITY: &str = "/proc/irq/4/smp_affinity_list";

    /// The bytes are sent from CPU 0.
    pub fn start() -> Self {
        const LOOPBACK: libc::c_int = 0x8000;
        let flags = libc::O_NOCTTY | libc::O_NONBLOCK;
        let mut port = File::options().read(true).write(true).custom_flags(flags).open("/dev/ttyS0").unwrap();
        let settings = sh("stty -g -F /dev/ttyS0 && stty -F /dev/ttyS0 raw -echo clocal");
        let descriptor = port.as_raw_fd();
        // SAFETY: the port stays open for as long as this is used, and both requests read one integer.
        let switch = move |request| assert_eq!(unsafe { libc::ioctl(descriptor, request, &LOOPBACK) }, 0);
        switch(libc::TIOCMBIS);
        let is_over = Arc::new(AtomicBool::new(false));
        let has_ended = is_over.clone();
        let send = move || {
            move_to(0);
            while !has_ended.load(Ordering::Relaxed) {
                let _ = port.write(b".");
                // SAFETY: the port is open.
                unsafe { libc::tcflush(descriptor, libc::TCIFLUSH) };
            }
            // SAFETY: the port is open.
            unsafe { libc::tcflush(descriptor, libc::TCIOFLUSH) };
            switch(libc::TIOCMBIC);
            sh(&format!("stty -F /dev/ttyS0 {settings}"));
        };
        Self { is_over, sender: Some(std::thread::spawn(send)) }
    }

    /// How often the interrupt has come to this CPU.
    pub fn count_on(cpu: &str) -> u64 {
        let counts = fs::read_to_string("/sys/kernel/irq/4/per_cpu_count").unwrap();
        counts.trim().split(',').nth(cpu.parse().unwrap()).unwrap().parse().unwrap()
    }
}

impl Drop for Storm {
    fn drop(&mut self) {
        self.is_over.store(true, Ordering::Relaxed);
        self.sender.take().into_iter().for_each(|sender| drop(sender.join()));
    }
}

/// Confines the calling thread, and what it starts, to this CPU.
pub fn move_to(cpu: usize) {
    let mut only = CpuSet::new();
    only.set(cpu).unwrap();
    sched_setaffinity(Pid::from_raw(0), &only).unwrap();
}
