//! A running guest. Its first serial port is the console; on the second, `lab-commands` takes orders.

use std::fs::{self, File};
use std::io::{self, IsTerminal, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdin, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::Signal;
use nix::sys::termios::{SetArg, cfmakeraw, tcgetattr, tcsetattr};
use tempfile::TempDir;

use super::qemu::{Monitor, option_value};

const READY: &str = "@@ready";
const EXIT: &str = "@@exit ";
/// A command that prints this is run again after a reboot.
const REBOOT: &str = "@@reboot";

pub struct Guest {
    qemu: Child,
    input: ChildStdin,
    output: Receiver<Vec<u8>>,
    unread: Vec<u8>,
    files: TempDir,
    /// The guest at the other end of its link, which lives as long as this one.
    pub(super) second: Option<Box<Self>>,
}

impl Guest {
    pub(super) fn launch(mut qemu: Command) -> Result<Self> {
        let files = tempfile::tempdir()?;
        let file = |name| option_value(&files.path().join(name));
        qemu.args(["-chardev", &format!("file,id=console,path={}", file("console"))])
            .args(["-chardev", "stdio,id=commands,signal=off"])
            .args(["-serial", "chardev:console", "-serial", "chardev:commands"])
            .args(["-qmp", &format!("unix:{},server=on,wait=off", file("qmp"))])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(File::create(files.path().join("qemu"))?);
        // SAFETY: the closure makes one system call and touches no shared state.
        unsafe { qemu.pre_exec(|| Ok(nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?)) };
        let mut qemu = qemu.spawn().context("cannot start QEMU")?;
        let input = qemu.stdin.take().context("QEMU has no input")?;
        let mut stdout = qemu.stdout.take().context("QEMU has no output")?;
        let (sender, output) = mpsc::channel();
        thread::spawn(move || {
            let mut chunk = [0; 4096];
            while let Ok(length @ 1..) = stdout.read(&mut chunk) {
                if sender.send(chunk[..length].to_vec()).is_err() {
                    break;
                }
            }
        });
        Ok(Self { qemu, input, output, unread: Vec::new(), files, second: None })
    }

    /// Knocks until the guest answers: input is lost until it has opened the port.
    pub(super) fn wait_until_ready(&mut self, limit: Duration) -> Result<()> {
        let deadline = Instant::now() + limit;
        while Instant::now() < deadline {
            self.input.write_all(b"\n").with_context(|| self.logs())?;
            let next_knock = Instant::now() + Duration::from_millis(500);
            while let Some(line) = self.next_line(next_knock)? {
                if line.ends_with(READY) {
                    return Ok(());
                }
            }
        }
        bail!("the guest did not answer within {limit:?}\n{}", self.logs())
    }

    /// Runs a shell command, hands over each line of its output, and returns whether it succeeded.
    pub fn run(&mut self, command: &str, limit: Duration, mut on_line: impl FnMut(&str)) -> Result<bool> {
        writeln!(self.input, "{command}")?;
        let deadline = Instant::now() + limit;
        let mut wants_reboot = false;
        while let Some(line) = self.next_line(deadline)? {
            match line.split_once(EXIT) {
                Some(_) if std::mem::take(&mut wants_reboot) => {
                    self.reboot(limit)?;
                    writeln!(self.input, "{command}")?;
                }
                None if line == REBOOT => wants_reboot = true,
                Some((_, status)) => return Ok(status == "0"),
                None if line == READY => {}
                None => on_line(&line),
            }
        }
        bail!("`{command}` did not end within {limit:?}\n{}", self.logs())
    }

    /// Any other reset is a crash, and ends the guest.
    fn reboot(&mut self, limit: Duration) -> Result<()> {
        let mut monitor = Monitor::connect(&self.files.path().join("qmp"))?;
        monitor.ask(r#"{"execute":"set-action","arguments":{"reboot":"reset"}}"#)?;
        writeln!(self.input, "sync; echo b > /proc/sysrq-trigger")?;
        monitor.wait_for("RESET")?;
        self.wait_until_ready(limit)?;
        monitor.ask(r#"{"execute":"set-action","arguments":{"reboot":"shutdown"}}"#).map(drop)
    }

    pub(super) fn run_ok(&mut self, command: &str, limit: Duration) -> Result<()> {
        let mut output = String::new();
        let result = self.run(command, limit, |line| output.extend([line, "\n"]));
        ensure!(result.with_context(|| output.clone())?, "`{command}` failed:\n{output}\n{}", self.logs());
        Ok(())
    }

    fn next_line(&mut self, deadline: Instant) -> Result<Option<String>> {
        loop {
            if let Some(end) = self.unread.iter().position(|byte| *byte == b'\n') {
                let line: Vec<u8> = self.unread.drain(..=end).collect();
                return Ok(Some(String::from_utf8_lossy(&line).trim_end().to_owned()));
            }
            match self.output.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                Ok(chunk) => self.unread.extend(chunk),
                Err(RecvTimeoutError::Timeout) => return Ok(None),
                Err(RecvTimeoutError::Disconnected) => bail!("the guest stopped\n{}", self.logs()),
            }
        }
    }

    /// Connects this terminal to a shell in the guest, until that shell ends.
    pub fn shell(&mut self) -> Result<()> {
        let terminal = io::stdin().is_terminal().then(|| tcgetattr(io::stdin())).transpose()?;
        if let Some(mut raw) = terminal.clone() {
            cfmakeraw(&mut raw);
            tcsetattr(io::stdin(), SetArg::TCSANOW, &raw)?;
        }
        let result = self.relay_shell();
        if let Some(original) = terminal {
            tcsetattr(io::stdin(), SetArg::TCSANOW, &original)?;
        }
        result
    }

    fn relay_shell(&mut self) -> Result<()> {
        writeln!(self.input, "shell")?;
        let mut keys = File::from(std::os::fd::AsFd::as_fd(&self.input).try_clone_to_owned()?);
        thread::spawn(move || {
            let mut chunk = [0; 256];
            while let Ok(length @ 1..) = io::stdin().read(&mut chunk) {
                keys.write_all(&chunk[..length])?;
            }
            keys.write_all(b"exit\n")
        });
        // The guest powers off when its shell ends, which closes this channel.
        for chunk in &self.output {
            io::stdout().write_all(&chunk)?;
            io::stdout().flush()?;
        }
        Ok(())
    }

    /// Writes the guest's memory to `file`, relative to QEMU's working folder, and ends the guest.
    pub(super) fn save(mut self, file: &str) -> Result<()> {
        let mut monitor = Monitor::connect(&self.files.path().join("qmp"))?;
        let mut ask = |request: &str| monitor.ask(request);
        // The emulator can miss writes to memory that it has already sent.
        ask(r#"{"execute":"stop"}"#)?;
        ask(r#"{"execute":"migrate-set-parameters","arguments":{"max-bandwidth":10000000000}}"#)?;
        ask(&format!(r#"{{"execute":"migrate","arguments":{{"uri":"exec:cat >{file}"}}}}"#))?;
        while !ask(r#"{"execute":"query-migrate"}"#)?.contains(r#""status": "completed""#) {
            thread::sleep(Duration::from_millis(100));
        }
        ask(r#"{"execute":"quit"}"#)?;
        self.qemu.wait()?;
        Ok(())
    }

    /// Lets a saved guest run on, once its memory is loaded.
    pub(super) fn resume(&mut self, limit: Duration) -> Result<()> {
        let deadline = Instant::now() + limit;
        while Instant::now() < deadline && self.qemu.try_wait()?.is_none() {
            if let Ok(mut monitor) = Monitor::connect(&self.files.path().join("qmp"))
                && !monitor.ask(r#"{"execute":"query-status"}"#)?.contains("inmigrate")
            {
                return monitor.ask(r#"{"execute":"cont"}"#).map(drop);
            }
            thread::sleep(Duration::from_millis(100));
        }
        bail!("the saved guest was not loaded\n{}", self.logs())
    }

    pub fn hit_emulator_bug(&self) -> bool {
        let console = fs::read(self.files.path().join("console")).unwrap_or_default();
        shows_emulator_bug(&String::from_utf8_lossy(&console))
            || self.second.as_deref().is_some_and(Self::hit_emulator_bug)
    }

    /// The end of the console's and of QEMU's own output.
    pub fn logs(&self) -> String {
        let tail = |name| {
            let bytes = fs::read(self.files.path().join(name)).unwrap_or_default();
            let text = String::from_utf8_lossy(&bytes[bytes.len().saturating_sub(6000)..]).into_owned();
            format!("--- {name} ---\n{text}")
        };
        tail("console") + &tail("qemu") + &self.second.as_deref().map(Self::logs).unwrap_or_default()
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        // It may have ended already.
        let _ = self.qemu.kill();
        let _ = self.qemu.wait();
    }
}

/// Two oopses are QEMU's doing. With several threads it can run a stale copy of code that the kernel is patching, and
/// hit a breakpoint that is no longer there. And it can leave bits in the flags register that no CPU can set.
fn shows_emulator_bug(console: &str) -> bool {
    const FLAG_BITS: u32 = 22;
    let flags = |rest: &str| u64::from_str_radix(rest.split_whitespace().next()?, 16).ok();
    console.contains(" int3: 0000 [#1]")
        || console.split("EFLAGS: ").skip(1).filter_map(flags).any(|flags| flags >> FLAG_BITS != 0)
}

#[cfg(test)]
mod tests {
    use super::shows_emulator_bug;

    #[test]
    fn only_an_impossible_oops_is_blamed_on_the_emulator() {
        let oops =
            |flags| format!("Oops: double fault: 0000 [#1]\nRSP: 0018:ffffd013c03abba0 EFLAGS: {flags}\n");
        assert!(shows_emulator_bug(&oops("03ae2642")));
        assert!(!shows_emulator_bug(&oops("00010246")));
    }
}
