//! `kubectl allocguard explain` and `report`, which each ask one node.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use serde_json::{Value, json};

use super::asking::words;
use super::{Fleet, Format};
use crate::cli::{print, report};
use crate::clients::kubernetes::{Form, is_name};
use crate::text;

#[derive(clap::Args)]
pub struct Explain {
    /// pod, or with --node any other kind of `allocguard explain`
    kind: String,
    /// For a pod, NAMESPACE/NAME or NAME
    name: String,
}

#[derive(clap::Args)]
pub struct Report {
    #[arg(id = "NODE")]
    of: String,
    /// Where to write it [default: allocguard-report-NODE-TIME.tar.gz]
    file: Option<PathBuf>,
}

async fn ask_the_one(fleet: &Fleet, arguments: &[String]) -> Result<Vec<u8>> {
    let nodes = fleet.survey().await?.nodes;
    let node = nodes.iter().exactly_one().ok().context("say which node, with --node")?;
    fleet.ask(node, arguments).await.with_context(|| format!("on node {}", node.name))
}

pub async fn explain(mut fleet: Fleet, Explain { kind, mut name }: Explain) -> Result<u8> {
    if kind == "pod" {
        let (namespace, pod) = name.split_once('/').unwrap_or((&fleet.namespace, &name));
        ensure!(is_name(namespace) && is_name(pod), "{name:?} is not of the form NAMESPACE/NAME");
        let path = format!("/api/v1/namespaces/{namespace}/pods/{pod}");
        name = format!("{namespace}/{pod}");
        if fleet.flags.node.is_empty() {
            let found = fleet.connection.get_as::<Value>(Form::Whole, &path, fleet.flags.timeout).await;
            let found = found
                .with_context(|| format!("cannot find pod {name}; for one that has gone, give --node"))?;
            let node = found["spec"]["nodeName"]
                .as_str()
                .with_context(|| format!("pod {name} is on no node yet"))?;
            fleet.flags.node.push(node.to_owned());
        }
    }
    let is_json = fleet.flags.output == Format::Json;
    let arguments =
        words(["explain", if is_json { "--output=json" } else { "--output=text" }, "--", &kind, &name]);
    let answer = text::lossy(ask_the_one(&fleet, &arguments).await?);
    let place = fleet.flags.node.iter().filter(|_| !is_json).map(|node| format!("On node {node}"));
    let lines = place.chain(answer.lines().map(str::to_owned));
    print(&String::from_iter(lines.map(|line| text::inert(&line) + "\n"))).map(|_| 0)
}

pub async fn report(mut fleet: Fleet, Report { of, file }: Report) -> Result<u8> {
    let path = file.unwrap_or_else(|| report::usual_name(&of));
    fleet.flags.node = vec![of];
    let archive = ask_the_one(&fleet, &words(["report", "-"])).await?;
    // A connection that breaks can look like the end of the output.
    std::io::copy(&mut flate2::read::GzDecoder::new(&*archive), &mut std::io::sink())
        .context("the archive is cut off")?;
    let write = || anyhow::Ok(report::create(&path)?.write_all(&archive)?);
    write().with_context(|| format!("cannot write {}", path.display()))?;
    let file = path.display().to_string();
    fleet.output().print(&json!({"file": file}), || format!("Wrote {}.\n", text::inert(&file))).map(|()| 0)
}
