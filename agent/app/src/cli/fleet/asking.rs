//! Running a command of allocguard's in the agents' pods.

use std::io::{self, IsTerminal, Write};

use anyhow::{Context, Result, ensure};
use futures_util::{StreamExt, stream};
use tokio::process::Command;

use super::nodes::Node;
use super::{Flags, Fleet, Groups};
use crate::clients::program;

const MOST_REPLY_MIB: u64 = 64;
pub const END_WITH_STDIN: &str = "--end-with-stdin";

/// A line on stderr that counts, if somebody watches. It goes when this is dropped.
pub struct Progress(pub &'static str);

impl Progress {
    fn draw(text: &str) {
        if io::stderr().is_terminal() {
            let _ = write!(io::stderr(), "\r\x1b[K{text}");
        }
    }

    pub fn show(&self, done: usize, all: usize) {
        Self::draw(&format!("{done} of {all} nodes {}", self.0));
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        Self::draw("");
    }
}

/// The answers by node, and why the others gave none.
pub struct Answers<T> {
    pub by_node: Vec<(String, T)>,
    pub unknown: Groups,
}

impl Flags {
    pub(super) fn command_on(&self, node: &Node, arguments: &[String]) -> Result<Command> {
        let (namespace, pod) = node
            .pod()
            .with_context(|| node.silence.clone().unwrap_or("Its agent runs in no pod.".to_owned()))?;
        let mut kubectl = Command::new(std::env::var_os("KUBECTL_PATH").unwrap_or("kubectl".into()));
        kubectl.args(self.kubeconfig.iter().flat_map(|file| ["--kubeconfig".as_ref(), file.as_os_str()]));
        let flags = [
            ("context", &self.context),
            ("cluster", &self.cluster),
            ("user", &self.user),
            ("as", &self.impersonated),
        ];
        kubectl.args(
            flags.into_iter().filter_map(|(flag, value)| Some(format!("--{flag}={}", value.as_ref()?))),
        );
        kubectl
            .args(["exec", "--namespace", namespace, pod, "--container=allocguard"])
            .arg(format!("--stdin={}", arguments.iter().any(|word| word == END_WITH_STDIN)))
            .args(["--", "allocguard"])
            .args(arguments);
        Ok(kubectl)
    }
}

impl Fleet {
    /// Returns what the command has printed. kubectl's own failures exit 1 too, and print nothing.
    pub(super) async fn ask(&self, node: &Node, arguments: &[String]) -> Result<Vec<u8>> {
        let output =
            program::run(&mut self.flags.command_on(node, arguments)?, self.flags.timeout, MOST_REPLY_MIB)
                .await?;
        let has_found_something =
            !output.stdout.is_empty() && output.stderr.trim_end().ends_with("exit code 1");
        ensure!(output.code == Some(0) || has_found_something, output.complaint());
        Ok(output.stdout)
    }

    pub(super) async fn ask_all<T>(
        &self,
        nodes: &[Node],
        arguments: &[String],
        parse: impl Fn(&[u8]) -> serde_json::Result<T>,
    ) -> Answers<T> {
        let (progress, mut answers) =
            (Progress("have been asked"), Answers { by_node: Vec::new(), unknown: Groups::default() });
        let asking = stream::iter(nodes).map(async |node| (node, self.ask(node, arguments).await));
        let mut replies = asking.buffer_unordered(self.flags.parallel.into()).enumerate();
        progress.show(0, nodes.len());
        while let Some((done, (node, reply))) = replies.next().await {
            match reply.and_then(|bytes| parse(&bytes).context("its answer cannot be read")) {
                Ok(answer) => answers.by_node.push((node.name.clone(), answer)),
                Err(error) => answers.unknown.add(&node.name, &format!("{error:#}")),
            }
            progress.show(done + 1, nodes.len());
        }
        answers.by_node.sort_by(|(one, _), (other, _)| one.cmp(other));
        answers
    }
}

pub fn words<const N: usize>(words: [&str; N]) -> Vec<String> {
    words.map(str::to_owned).into()
}
