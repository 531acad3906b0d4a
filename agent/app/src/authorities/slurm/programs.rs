//! Running Slurm's own programs, which are the ones that speak its protocol and have its credentials.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use procfs::process::Process;
use tokio::process::Command;

use crate::clients::program::{self, Output};
use crate::host::files::names_in;
use crate::host::processes;
use crate::text;

const TIME_LIMIT: Duration = Duration::from_secs(15);
const CGROUP_FILE: &str = "cgroup.conf";
/// Where a slurmd without files of its own keeps the controller's.
const FETCHED_CONFIGURATION: &str = "/run/slurm/conf/slurm.conf";
const MOST_REPLY_MIB: u64 = 16;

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

fn option(arguments: &[String], flag: &str) -> Option<String> {
    let mut from_it = arguments.iter().skip_while(|word| !word.starts_with(flag));
    Some(from_it.next()?.strip_prefix(flag)?)
        .filter(|joined| !joined.is_empty())
        .or(from_it.next().map(|next| &**next))
        .map(Into::into)
}

/// What it has printed, on both streams if `with_log`.
fn printed(output: Output, program: &str, with_log: bool) -> Result<String> {
    ensure!(output.code == Some(0), "{program} has failed: {}", output.complaint());
    Ok(text::lossy(output.stdout) + if with_log { &output.stderr } else { "" })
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
        program::run(&mut command, TIME_LIMIT, MOST_REPLY_MIB)
            .await
            .with_context(|| program.display().to_string())
    }

    async fn run_scontrol(&self, arguments: &[&str]) -> Result<Output> {
        self.run(&self.folder.with_file_name("bin").join("scontrol"), arguments).await
    }

    pub async fn scontrol(&self, arguments: &[&str]) -> Result<String> {
        printed(self.run_scontrol(arguments).await?, "scontrol", false)
    }

    /// `None` if the controller has no such job.
    pub async fn job(&self, name: &str) -> Result<Option<String>> {
        let output = self.run_scontrol(&["--all", "--details", "show", "job", name]).await?;
        if output.code != Some(0) && output.stderr.contains("Invalid job id") {
            return Ok(None);
        }
        printed(output, "scontrol", false).map(Some)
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
            on_the_copy
                .run(&self.folder.join("slurmd"), &["-G", "-N", node])
                .await
                .context("a device file of gres.conf may be missing")
        };
        let mut output = list_with("disabled").await?;
        // Before 24.05 it cannot be disabled, and the plugin for cgroup v1 does nothing until a job starts.
        if output.code != Some(0) {
            output = list_with("cgroup/v1").await?;
        }
        printed(output, "slurmd -G", true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_options_value_is_joined_or_follows() {
        let of = |line: &str| option(&Vec::from_iter(line.split(' ').map(str::to_owned)), "-N");
        assert_eq!(
            ["slurmd -Nn1 -D", "slurmd -N n1", "slurmd -D"].map(of),
            [Some("n1".into()), Some("n1".into()), None]
        );
    }
}
