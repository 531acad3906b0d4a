//! Cgroups and the processes in them, on cgroup v1 and v2 alike.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use allocguard_core::model::CpuSet;
use nix::sched::sched_getaffinity;
use nix::unistd::Pid;

use super::{Ran, try_sh, wait_until};

pub fn is_v1() -> bool {
    Path::new("/sys/fs/cgroup/cpuset").exists()
}

pub fn is_refused<T>(result: io::Result<T>) -> bool {
    result.is_err_and(|error| error.raw_os_error() == Some(nix::libc::EPERM))
}

pub fn affinity(pid: u32) -> String {
    let mask = sched_getaffinity(Pid::from_raw(pid.cast_signed())).unwrap();
    CpuSet::from_members((0..64).filter(|cpu| mask.is_set(*cpu as usize).unwrap())).unwrap().to_string()
}

pub struct Cgroup {
    pub path: String,
    processes: Vec<Child>,
    remove_on_drop: bool,
}

impl Cgroup {
    pub fn existing(path: &str) -> Self {
        Self { path: path.to_owned(), processes: Vec::new(), remove_on_drop: false }
    }

    /// Makes it and any missing parent, each with a cpuset, as a runtime would.
    pub fn create(path: &str) -> Self {
        let mut cgroup = Self::existing(path);
        let parent = Self::existing(path.rsplit_once('/').unwrap().0);
        if !parent.directory().exists() {
            Self::create(&parent.path).remove_on_drop = false;
        }
        if !is_v1() && !parent.read("cgroup.subtree_control").contains("cpuset") {
            parent.write("cgroup.subtree_control", "+cpuset").unwrap();
        }
        fs::create_dir(cgroup.directory()).unwrap();
        for file in ["cpuset.cpus", "cpuset.mems"].into_iter().filter(|_| is_v1()) {
            cgroup.write(file, &parent.read(file)).unwrap();
        }
        cgroup.remove_on_drop = true;
        cgroup
    }

    /// A cgroup on these CPUs with a live process.
    pub fn running(path: &str, cpus: &str) -> Self {
        let mut cgroup = Self::create(path);
        if !cpus.is_empty() {
            cgroup.set_cpus(cpus).unwrap();
        }
        cgroup.spawn("exec sleep inf");
        cgroup
    }

    pub fn directory(&self) -> PathBuf {
        format!("{}{}", if is_v1() { "/sys/fs/cgroup/cpuset" } else { "/sys/fs/cgroup" }, self.path).into()
    }

    pub fn file(&self, name: &str) -> String {
        self.directory().join(name).display().to_string()
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.file(name)).unwrap().trim().to_owned()
    }

    pub fn open(&self, name: &str) -> File {
        let path = self.file(name);
        File::options().write(true).open(&path).unwrap_or_else(|error| {
            panic!("cannot open {path:?}: {error}; a second look finds {:?}", fs::metadata(&path))
        })
    }

    pub fn write(&self, name: &str, value: &str) -> io::Result<()> {
        // A hook cannot fault a page in, and that of a string literal may never have been touched.
        let resident = std::hint::black_box(value.to_owned());
        self.open(name).write_all(resident.as_bytes())
    }

    pub fn cpus(&self) -> String {
        self.read("cpuset.cpus")
    }

    pub fn effective_cpus(&self) -> String {
        self.read(if is_v1() { "cpuset.effective_cpus" } else { "cpuset.cpus.effective" })
    }

    pub fn set_cpus(&self, value: &str) -> io::Result<()> {
        self.write("cpuset.cpus", value)
    }

    /// From a thread with this program's name, which is all that the kernel knows of a runtime.
    pub fn set_cpus_as(&self, program: &str, value: &str) -> io::Result<()> {
        let thread = std::thread::Builder::new().name(program.to_owned());
        std::thread::scope(|scope| {
            thread.spawn_scoped(scope, || self.set_cpus(value)).unwrap().join().unwrap()
        })
    }

    /// Where its first process can run, by the scheduler's word.
    pub fn affinity(&self) -> String {
        affinity(self.read("cgroup.procs").lines().next().unwrap().parse().unwrap())
    }

    #[track_caller]
    pub fn wait_for_cpus(&self, cpus: &str) {
        wait_until(&format!("{} to be on CPUs {cpus}", self.path), || self.effective_cpus() == cpus);
    }

    pub(super) fn entering(&self, script: &str) -> String {
        let directories =
            [self.directory(), self.devices_directory()].into_iter().filter(|directory| directory.exists());
        directories
            .map(|directory| format!("echo $$ > {}/cgroup.procs && ", directory.display()))
            .collect::<String>()
            + script
    }

    pub fn run(&self, script: &str) -> Ran {
        try_sh(&self.entering(script))
    }

    pub fn open_device(&self, path: &str) -> Ran {
        self.run(&format!("exec /bin/dd if={path} count=0"))
    }

    /// Starts a script that ends in `exec sleep inf`, waits until it gets there, and returns its pid.
    pub fn spawn(&mut self, script: &str) -> u32 {
        self.adopt(
            Command::new("sh").args(["-c", &self.entering(&script.replace("exec sleep", "exec /bin/sleep"))]),
        )
    }

    /// Replaces its process by one with a `/dev` of its own, which has these paths, majors and minors.
    pub fn restart_with_nodes(&mut self, nodes: &[(&str, u32, u32)]) -> u32 {
        let make = |(path, major, minor): &(&str, u32, u32)| {
            format!("mkdir -p $(dirname {path}); mknod {path} c {major} {minor}; ")
        };
        let nodes: String = [("/dev/null", 1, 3)].iter().chain(nodes).map(make).collect();
        self.end_process();
        self.spawn(&format!("exec unshare -m sh -c 'mount -t tmpfs none /dev; {nodes}exec sleep inf'"))
    }

    /// The same for a command that enters the cgroup by itself.
    pub fn adopt(&mut self, command: &mut Command) -> u32 {
        self.processes.push(command.stdin(Stdio::null()).spawn().unwrap());
        let pid = self.processes.last().unwrap().id();
        wait_until("the process to start", || {
            fs::read_to_string(format!("/proc/{pid}/comm")).unwrap() == "sleep\n"
        });
        pid
    }

    pub fn has_process(&self, pid: u32) -> bool {
        self.read("cgroup.procs").lines().any(|line| line == pid.to_string())
    }

    /// Ends the process that was started last.
    pub fn end_process(&mut self) {
        let mut process = self.processes.pop().unwrap();
        process.kill().unwrap();
        process.wait().unwrap();
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        while !self.processes.is_empty() {
            self.end_process();
        }
        if self.remove_on_drop {
            let _ = fs::remove_dir(self.directory());
        }
    }
}
