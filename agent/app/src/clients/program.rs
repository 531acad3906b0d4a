//! Running another program for its output.

use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::process::{Child, Command};

use super::in_time;
use crate::text;

pub struct Output {
    /// `None` if a signal has ended it.
    pub code: Option<i32>,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

impl Output {
    /// The start of what it has said of its failure.
    pub fn complaint(&self) -> String {
        let said = if self.stderr.is_empty() {
            String::from_utf8_lossy(&self.stdout)
        } else {
            self.stderr.as_str().into()
        };
        said.lines().next().unwrap_or_default().chars().take(300).collect()
    }
}

/// The program is killed when this is dropped.
pub fn start(command: &mut Command, stdin: Stdio) -> Result<Child> {
    let started =
        command.stdin(stdin).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true).spawn();
    started.with_context(|| format!("cannot run {}", command.as_std().get_program().display()))
}

pub async fn read_to_limit(stream: Option<impl AsyncRead + Unpin>, most_mib: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    stream.context("it has no output")?.take((most_mib << 20) + 1).read_to_end(&mut bytes).await?;
    ensure!(bytes.len() as u64 <= most_mib << 20, "its reply is larger than the limit of {most_mib} MiB");
    Ok(bytes)
}

pub async fn run(command: &mut Command, time: Duration, most_mib: u64) -> Result<Output> {
    let mut child = start(command, Stdio::null())?;
    let run = async {
        let (stdout, stderr) = tokio::try_join!(
            read_to_limit(child.stdout.take(), most_mib),
            read_to_limit(child.stderr.take(), most_mib)
        )?;
        Ok(Output { code: child.wait().await?.code(), stdout, stderr: text::lossy(stderr) })
    };
    in_time(time, run).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_reply_past_the_limit_and_a_hang_are_errors() {
        let run = async |script, time| run(Command::new("sh").args(["-c", script]), time, 1).await;
        let error = async |script, time| run(script, time).await.err().unwrap().to_string();
        assert!(error("exec cat /dev/zero", Duration::MAX).await.contains("limit of 1 MiB"));
        assert!(error("exec sleep inf", Duration::ZERO).await.contains("no answer"));
        let failed = run("echo no controller >&2; exit 1", Duration::MAX).await.unwrap();
        assert_eq!((failed.code, &*failed.complaint()), (Some(1), "no controller"));
    }
}
