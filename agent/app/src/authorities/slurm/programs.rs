//! Running Slurm's own programs, which are the ones that speak its protocol and have its credentials.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use procfs::process::Process;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::process::Command;

use crate::clients::in_time;
use crate::host::files::names_in;
use crate::host::processes;
use crate::text;

const TIME_LIMIT: Duration = Duration::from_secs(15);
const CGROUP_FILE: &str = "cgroup.conf";
/// Where a slurmd without files of its own keeps the controller's.
const FETCHED_CONFIGURATION: &str = "/run/slurm/conf/slurm.conf";
const MAX_REPLY_BYTES: u64 = 16 << 20;

#[derive(Clone)]
pub struct Programs {
    /// Where slurmd is. Slurm is often installed outside the usual paths.
    folder: PathBuf,
    configuration: Option<OsString>,
    /// Given if slurmd was told its node's name.
    pub node: Option<String>,
    /// slurmd's pid and start time, unless only a step's daemon was found.
    daemon: Option<(i32, u64)>,
}

struct Output {
    has_succeeded: bool,
    stdout: String,
    stderr: String,
}

fn option(arguments: &[String], flag: &str) -> Option<String> {
    let mut from_it = arguments.iter().skip_while(|word| !word.starts_with(flag));
    Some(from_it.next()?.strip_prefix(flag)?)
        .filter(|joined| !joined.is_empty())
        .or(from_it.next().map(|next| &**next))
        .map(Into::into)
}

async fn read_to_limit(stream: Option<impl AsyncRead + Unpin>) -> Result<String> {
    let mut bytes = Vec::new();
    stream.context("it has no output")?.take(MAX_REPLY_BYTES + 1).read_to_end(&mut bytes).await?;
    ensure!(
        bytes.len() as u64 <= MAX_REPLY_BYTES,
        "its reply is larger than the limit of {} MiB",
        MAX_REPLY_BYTES >> 20
    );
    Ok(text::lossy(bytes))
}

impl Output {
    fn checked(self, program: &str) -> Result<Self> {
        let last_words =
            || self.stderr.lines().chain(self.stdout.lines()).next().unwrap_or_default().chars().take(200);
        ensure!(self.has_succeeded, "{program} has failed: {}", String::from_iter(last_words()));
        Ok(self)
    }
}

impl Programs {
    pub fn find() -> Option<Self> {
        let found = processes::of_the_hosts_root(|name| super::DAEMONS.contains(&name))
            .filter_map(|one| Self::of(&one));
        found.min_by_key(|programs| programs.daemon.map_or((1, 0), |(_, started)| (0, started)))
    }

    /// A user can give any name to a process that runs one of root's programs, so the file's name has to agree.
    fn of(process: &Process) -> Option<Self> {
        let (executable, stat, arguments) =
            (process.exe().ok()?, process.stat().ok()?, process.cmdline().ok()?);
        executable.file_name()?.to_str()?.starts_with("slurm").then_some(())?;
        let is_daemon = stat.comm == "slurmd";
        // `slurmd -C` and `slurmd -G` only print something.
        arguments.iter().all(|word| !["-C", "-G", "-V"].contains(&&**word)).then_some(())?;
        let from_variable = || process.environ().ok()?.remove(OsStr::new("SLURM_CONF"));
        let own = |flag| option(&arguments, flag).filter(|_| is_daemon);
        Some(Self {
            folder: executable.parent()?.to_owned(),
            configuration: own("-f").map(OsString::from).or_else(from_variable),
            node: own("-N"),
            daemon: is_daemon.then_some((stat.pid, stat.starttime)),
        })
    }

    pub fn is_of_a_live_daemon(&self) -> bool {
        let started =
            |pid| Process::new(pid).and_then(|process| process.stat()).map(|stat| stat.starttime).ok();
        self.daemon.is_some_and(|(pid, at)| started(pid) == Some(at))
    }

    async fn run(&self, program: &Path, arguments: &[&str]) -> Result<Output> {
        let mut command = Command::new(program);
        command.args(arguments).env_clear().envs(self.configuration.iter().map(|file| ("SLURM_CONF", file)));
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
        let run = async {
            let mut child = command.spawn()?;
            let (stdout, stderr) =
                tokio::try_join!(read_to_limit(child.stdout.take()), read_to_limit(child.stderr.take()))?;
            Ok(Output { has_succeeded: child.wait().await?.success(), stdout, stderr })
        };
        in_time(TIME_LIMIT, run).await.with_context(|| program.display().to_string())
    }

    async fn run_scontrol(&self, arguments: &[&str]) -> Result<Output> {
        self.run(&self.folder.with_file_name("bin").join("scontrol"), arguments).await
    }

    pub async fn scontrol(&self, arguments: &[&str]) -> Result<String> {
        Ok(self.run_scontrol(arguments).await?.checked("scontrol")?.stdout)
    }

    /// `None` if the controller has no such job.
    pub async fn job(&self, name: &str) -> Result<Option<String>> {
        let output = self.run_scontrol(&["--all", "--details", "show", "job", name]).await?;
        if !output.has_succeeded && output.stderr.contains("Invalid job id") {
            return Ok(None);
        }
        Ok(Some(output.checked("scontrol")?.stdout))
    }

    /// The node's `slurm.conf`. Nothing says where a slurmd without arguments has it, so the controller's path is tried.
    fn configuration_file(&self, controllers: &str) -> Result<PathBuf> {
        let beside = self.folder.with_file_name("etc").join("slurm.conf");
        let usual =
            [FETCHED_CONFIGURATION.into(), controllers.into(), beside, "/etc/slurm/slurm.conf".into()];
        let mut candidates = self.configuration.iter().map(PathBuf::from).chain(usual);
        candidates.find(|path| path.is_file()).context("slurm.conf was not found")
    }

    /// Only slurmd knows the order of the devices, which `AutoDetect` can change. It sets cgroups up before it prints
    /// them, so it is shown a configuration in which it has none to manage.
    pub async fn gres_listing(&self, node: &str, controllers_file: &str) -> Result<String> {
        let (file, copy) = (self.configuration_file(controllers_file)?, tempfile::tempdir()?);
        let folder = file.parent().unwrap_or(&file);
        for name in names_in(folder).into_iter().filter(|name| name != CGROUP_FILE) {
            symlink(folder.join(&name), copy.path().join(&name))?;
        }
        let configuration = Some(copy.path().join(file.file_name().unwrap_or_default()).into());
        let list_with = async |plugin| {
            fs::write(copy.path().join(CGROUP_FILE), format!("CgroupPlugin={plugin}\n"))?;
            let on_the_copy = Self { configuration: Option::clone(&configuration), ..self.clone() };
            on_the_copy.run(&self.folder.join("slurmd"), &["-G", "-N", node]).await
        };
        let mut output = list_with("disabled").await?;
        // Before 24.05 it cannot be disabled, and the plugin for cgroup v1 does nothing until a job starts.
        if !output.has_succeeded {
            output = list_with("cgroup/v1").await?;
        }
        output.checked("slurmd -G").map(|output| output.stdout + &output.stderr)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_reply_past_the_limit_and_a_failure_are_errors() {
        let programs = Programs { folder: PathBuf::new(), configuration: None, node: None, daemon: None };
        let error = async |script| {
            let output = programs.run("/bin/sh".as_ref(), &["-c", script]).await;
            format!("{:#}", output.and_then(|output| output.checked("it")).err().unwrap())
        };
        assert!(error("exec /bin/cat /dev/zero").await.contains("limit of 16 MiB"));
        assert_eq!(error("echo no controller >&2; exit 1").await, "it has failed: no controller");
    }

    #[test]
    fn an_options_value_is_joined_or_follows() {
        let of = |line: &str| option(&Vec::from_iter(line.split(' ').map(str::to_owned)), "-N");
        assert_eq!(
            ["slurmd -Nn1 -D", "slurmd -N n1", "slurmd -D"].map(of),
            [Some("n1".into()), Some("n1".into()), None]
        );
    }
}
