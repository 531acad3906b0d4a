//! The nodes that are asked about, each with what its agent has published and whether that can be believed.
//!
//! Nodes and pods are read as tables, which are a hundredth of the objects. A viewer may read neither.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Fleet;
use crate::clients::kubernetes::{Form, Refusal, is_name};
use crate::fleet::{HEARTBEAT, NodeState, PATH, POOL_LABEL};

/// For a slow server, and for clocks that differ.
const LEEWAY: Duration = Duration::from_secs(120);
const PAGE: usize = 500;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    Critical,
    Unknown,
    Warning,
    Clean,
}

#[derive(Clone, Default)]
pub struct Node {
    pub name: String,
    /// The last that was published. It is empty if nothing was.
    pub state: NodeState,
    /// Why that may no longer hold.
    pub silence: Option<String>,
}

pub struct Survey {
    pub nodes: Vec<Node>,
    /// The caller may not list nodes, so those that never had an agent are not among these.
    pub is_partial: bool,
}

#[derive(Deserialize)]
struct Page<T> {
    #[serde(default)]
    metadata: Metadata,
    #[serde(alias = "rows")]
    items: Option<Vec<T>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Metadata {
    name: String,
    r#continue: String,
}

#[derive(Deserialize)]
struct Object {
    metadata: Metadata,
    #[serde(default)]
    status: NodeState,
}

#[derive(Deserialize)]
struct Row {
    cells: Vec<Value>,
}

/// By name, the cells of each.
type Table = BTreeMap<String, Row>;

impl Row {
    // The columns of nodes and of pods have kept their places since tables came.
    const NODE_STATUS: usize = 1;
    const POD_READY: usize = 1;
    const POD_STATUS: usize = 2;
    const POD_NODE: usize = 6;

    fn cell(&self, place: usize) -> &str {
        self.cells.get(place).and_then(Value::as_str).unwrap_or_default()
    }
}

impl Node {
    pub fn verdict(&self) -> Verdict {
        let NodeState { open, unchecked, .. } = &self.state;
        match self.silence {
            None if open.critical > 0 => Verdict::Critical,
            None if unchecked.is_none() && open.warning > 0 => Verdict::Warning,
            None if unchecked.is_none() => Verdict::Clean,
            _ => Verdict::Unknown,
        }
    }

    pub fn why_unknown(&self) -> Option<&str> {
        self.silence.as_deref().or(self.state.unchecked.as_deref())
    }

    /// The namespace and the name of its agent's pod.
    pub fn pod(&self) -> Option<(&str, &str)> {
        self.state.pod.split_once('/').filter(|(namespace, name)| is_name(namespace) && is_name(name))
    }

    /// `own` is its row among the nodes, and `pods` are those of its agent's namespace.
    fn why_silent(&self, own: Option<&Row>, pods: Option<&Table>) -> Option<String> {
        let (state, now) = (&self.state, SystemTime::now());
        let is_fresh = humantime::parse_rfc3339(&state.heartbeat)
            .is_ok_and(|at| (now - HEARTBEAT - LEEWAY..now + HEARTBEAT).contains(&at));
        let pod = pods
            .zip(self.pod())
            .map(|(pods, (_, name))| pods.get(name).filter(|pod| pod.cell(Row::POD_NODE) == self.name));
        let why = match (own.map(|own| own.cell(Row::NODE_STATUS)), pod) {
            _ if state.heartbeat.is_empty() => "No agent has reported.".to_owned(),
            _ if state.has_stopped => "Its agent has stopped.".to_owned(),
            (Some(status), _) if !status.starts_with("Ready") => format!("The node is {status}."),
            (_, Some(None)) => "Its agent's pod has gone.".to_owned(),
            (_, Some(Some(pod))) if pod.cell(Row::POD_READY).starts_with('0') => {
                format!("Its agent's pod is not ready: {}.", pod.cell(Row::POD_STATUS))
            }
            _ if !is_fresh => format!("Its agent last reported at {}.", state.heartbeat),
            _ => return None,
        };
        Some(why)
    }
}

/// A selector's terms about the node pool, which is a label of the published objects, and those for the nodes.
fn split(selector: &str) -> (String, String) {
    let mut is_in_list = false;
    let terms = selector.split(|letter| {
        is_in_list = letter == '(' || (is_in_list && letter != ')');
        letter == ',' && !is_in_list
    });
    let key = |term: &str| term.split([' ', '=', '!']).find(|word| !word.is_empty()).map(str::to_owned);
    let (by_pool, others): (Vec<_>, Vec<_>) =
        terms.partition(|term| key(term).as_deref() == Some(POOL_LABEL));
    (by_pool.join(","), others.join(","))
}

impl Fleet {
    async fn list<T: DeserializeOwned>(&self, form: Form, path: &str, selector: &str) -> Result<Vec<T>> {
        let encoded = |text| utf8_percent_encode(text, NON_ALPHANUMERIC).to_string();
        let (query, mut all, mut from) = (
            format!("limit={PAGE}&includeObject=None&labelSelector={}", encoded(selector)),
            Vec::new(),
            String::new(),
        );
        loop {
            let path = format!("{path}?{query}&continue={from}");
            let Page { metadata, items } = self.connection.get_as(form, &path, self.flags.timeout).await?;
            all.extend(items.into_iter().flatten());
            from = utf8_percent_encode(&metadata.r#continue, NON_ALPHANUMERIC).to_string();
            if from.is_empty() {
                return Ok(all);
            }
        }
    }

    /// `None` if the caller may not list them.
    async fn table(&self, path: &str, selector: &str) -> Result<Option<Table>> {
        match self.list::<Row>(Form::Table, path, selector).await {
            Err(error) if Refusal::code_of(&error) == Some(403) => Ok(None),
            rows => Ok(Some(rows?.into_iter().map(|row| (row.cell(0).to_owned(), row)).collect())),
        }
    }

    async fn published(&self, selector: &str) -> Result<BTreeMap<String, NodeState>> {
        let objects = match self.list::<Object>(Form::Whole, PATH, selector).await {
            Err(error) if Refusal::code_of(&error) == Some(404) => {
                anyhow::bail!("this cluster has no GuardedNode kind; install or upgrade allocguard's chart")
            }
            objects => objects.context("cannot list the nodes' states")?,
        };
        Ok(objects.into_iter().map(|Object { metadata, status }| (metadata.name, status)).collect())
    }

    pub(super) async fn survey(&self) -> Result<Survey> {
        let (by_pool, by_labels) = split(self.flags.selector.as_deref().unwrap_or_default());
        let list_nodes =
            async { self.table("/api/v1/nodes", &by_labels).await.context("cannot list the nodes") };
        let (rows, mut states) = tokio::try_join!(list_nodes, self.published(&by_pool))?;
        ensure!(
            rows.is_some() || by_labels.is_empty(),
            "without the right to list nodes, only the label {POOL_LABEL} can be selected by"
        );
        let mut names = rows.as_ref().map_or_else(
            || BTreeSet::from_iter(states.keys().cloned()),
            |rows| {
                rows.keys().filter(|name| by_pool.is_empty() || states.contains_key(*name)).cloned().collect()
            },
        );
        if !self.flags.node.is_empty() {
            let lacking = self.flags.node.iter().find(|name| !names.contains(*name));
            ensure!(lacking.is_none(), "found no node named {}", lacking.map_or("", String::as_str));
            names.retain(|name| self.flags.node.contains(name));
        }
        ensure!(!names.is_empty(), "found no node");

        let node =
            |name: String| Node { state: states.remove(&name).unwrap_or_default(), name, silence: None };
        let (mut nodes, mut pods) = (Vec::from_iter(names.into_iter().map(node)), BTreeMap::new());
        for namespace in BTreeSet::from_iter(nodes.iter().filter_map(|node| Some(node.pod()?.0.to_owned()))) {
            let path = format!("/api/v1/namespaces/{namespace}/pods");
            let table = self
                .table(&path, "app.kubernetes.io/name=allocguard")
                .await
                .context("cannot list the agents' pods")?;
            pods.extend(table.map(|table| (namespace, table)));
        }
        for node in &mut nodes {
            let own = rows.as_ref().and_then(|rows| rows.get(&node.name));
            node.silence = node.why_silent(own, node.pod().and_then(|(namespace, _)| pods.get(namespace)));
        }
        nodes.sort_by_key(|node| (node.verdict(), std::cmp::Reverse(node.state.open.total())));
        Ok(Survey { nodes, is_partial: rows.is_none() })
    }
}

impl Survey {
    pub fn exit_code(&self) -> u8 {
        let has_faults =
            |node: &Node| node.silence.is_none() && node.state.open.critical + node.state.open.warning > 0;
        super::exit_code(
            self.nodes.iter().any(has_faults),
            self.nodes.iter().any(|node| node.verdict() == Verdict::Unknown),
        )
    }

    pub fn caveat(&self) -> &'static str {
        if self.is_partial {
            "Nodes that never had an agent are not shown, since you may not list nodes.\n"
        } else {
            ""
        }
    }
}
