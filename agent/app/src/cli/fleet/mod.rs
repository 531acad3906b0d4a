//! `kubectl allocguard`, which this binary is under the name `kubectl-allocguard`. What each agent publishes is read
//! from the API server. Anything else is asked of the agents' pods through `kubectl exec`.

mod asking;
mod doctor;
mod events;
mod findings;
mod groups;
mod nodes;
mod one_node;
mod status;
mod summary;
mod switch;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Args, Parser, Subcommand};
use kube::Config;
use kube::config::{KubeConfigOptions, Kubeconfig};

pub use self::groups::Groups;
use super::{FAILED, FOUND, Format, Output};
use crate::clients::kubernetes::Connection;

const PROGRAM: &str = "kubectl-allocguard";

/// Shows and steers allocguard on all nodes of a cluster
#[derive(Parser)]
#[command(name = PROGRAM, bin_name = "kubectl allocguard", version)]
struct CommandLine {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    flags: Flags,
}

#[derive(Subcommand)]
enum Command {
    /// One line for each node, the worst first. Exits 0 if all are clean, 1 with findings, and else 2 if any is unknown
    Status,
    /// The open findings, with like causes grouped. It exits as `status` does
    Findings,
    /// Print the nodes' journals
    Events(events::Options),
    /// Say what enforce would have done. Exits 0 if it is safe to turn on for all of the nodes
    Summary(summary::Options),
    /// Try what each node's kernel allows
    Doctor,
    /// Explain a pod on whichever node it is, or anything else on the one --node
    Explain(one_node::Explain),
    /// Suspend refusals and repairs, and wait until each agent has confirmed that
    Disarm(switch::Options),
    /// Resume refusals and repairs, and wait likewise
    Arm(switch::Options),
    /// Fetch one node's archive for a bug report
    Report(one_node::Report),
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Options of all commands")]
struct Flags {
    /// Only the nodes that match this label selector
    #[arg(long, short = 'l', global = true, value_name = "LABELS")]
    selector: Option<String>,
    /// Only these nodes
    #[arg(long, global = true, value_name = "NAME", value_delimiter = ',')]
    node: Vec<String>,
    /// The namespace of the pods that findings, events and explain are about
    #[arg(long, short, global = true)]
    namespace: Option<String>,
    /// How to print the result
    #[arg(long, short, global = true, value_name = "FORMAT", default_value = "text")]
    output: Format,
    /// How many nodes are asked at once
    #[arg(long, global = true, value_name = "COUNT", default_value_t = 16, value_parser = clap::value_parser!(u16).range(1..))]
    parallel: u16,
    /// How long to wait for one node, or for the API server
    #[arg(long, global = true, alias = "request-timeout", value_name = "DURATION", default_value = "2m", value_parser = humantime::parse_duration)]
    timeout: Duration,
    /// As for kubectl
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// As for kubectl
    #[arg(long, global = true, value_name = "NAME")]
    context: Option<String>,
    /// As for kubectl
    #[arg(long, global = true, value_name = "NAME")]
    cluster: Option<String>,
    /// As for kubectl
    #[arg(long, global = true, value_name = "NAME")]
    user: Option<String>,
    /// As for kubectl
    #[arg(long = "as", global = true, value_name = "USER")]
    impersonated: Option<String>,
}

struct Fleet {
    flags: Flags,
    connection: Connection,
    /// The flag's, or else the context's.
    namespace: String,
}

impl Fleet {
    async fn connect(flags: Flags) -> Result<Self> {
        let Flags { context, cluster, user, .. } = flags.clone();
        let file = flags.kubeconfig.as_ref().map_or_else(Kubeconfig::read, Kubeconfig::read_from);
        let mut config = match file {
            Err(_)
                if flags.kubeconfig.is_none()
                    && let Ok(own) = Config::incluster() =>
            {
                own
            }
            file => {
                let file = file.context("cannot use the kubeconfig")?;
                Config::from_custom_kubeconfig(file, &KubeConfigOptions { context, cluster, user }).await?
            }
        };
        config.auth_info.impersonate = flags.impersonated.clone().or(config.auth_info.impersonate);
        let namespace = flags.namespace.clone().unwrap_or_else(|| config.default_namespace.clone());
        Ok(Self { flags, connection: Connection::to(config)?, namespace })
    }

    fn output(&self) -> Output {
        Output { output: self.flags.output }
    }
}

/// As `check` exits: a fault counts before a node that could not be checked.
fn exit_code(has_faults: bool, has_unknown: bool) -> u8 {
    match (has_faults, has_unknown) {
        (true, _) => FOUND,
        (false, true) => FAILED,
        (false, false) => 0,
    }
}

pub fn is_called() -> bool {
    std::env::args_os().next().is_some_and(|program| Path::new(&program).ends_with(PROGRAM))
}

pub async fn run() -> Result<u8> {
    let CommandLine { command, flags } = CommandLine::parse();
    let fleet = Fleet::connect(flags).await?;
    match command {
        Command::Status => status::run(&fleet).await,
        Command::Findings => findings::run(&fleet).await,
        Command::Events(options) => events::run(&fleet, &options).await,
        Command::Summary(options) => summary::run(&fleet, &options).await,
        Command::Doctor => doctor::run(&fleet).await,
        Command::Explain(options) => one_node::explain(fleet, options).await,
        Command::Disarm(options) => switch::run(&fleet, &options, true).await,
        Command::Arm(options) => switch::run(&fleet, &options, false).await,
        Command::Report(options) => one_node::report(fleet, options).await,
    }
}
