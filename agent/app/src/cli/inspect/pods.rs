//! One pod or a list of them, as `kubectl get` prints it.

use anyhow::Result;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::Content;
use crate::authorities::koordinator::Allocation;
use crate::clients::kubernetes::Pod;
use crate::text;

/// Enough of a Kubernetes object to tell what it is.
#[derive(Deserialize)]
pub struct Object {
    pub kind: String,
    items: Option<Vec<Item>>,
}

#[derive(Deserialize)]
struct Item {
    kind: Option<String>,
}

#[derive(Deserialize)]
struct List {
    items: Option<Vec<Pod>>,
}

fn decode<T: DeserializeOwned>(content: &str) -> Result<T> {
    match content.trim_start().starts_with('{') {
        true => text::parse_json(content).or_else(|error| text::parse_yaml(content).map_err(|_| error)),
        false => text::parse_yaml(content),
    }
}

impl Item {
    /// The API server leaves the kind out of the items of a `PodList`.
    fn is_pod(&self) -> bool {
        self.kind.as_deref().is_none_or(|kind| kind == "Pod")
    }
}

impl Object {
    pub fn of(content: &str) -> Option<Self> {
        content.contains("apiVersion").then(|| decode(content).ok())?
    }

    pub fn has_pods(&self) -> bool {
        let items = self.items.as_deref().unwrap_or_default();
        match &*self.kind {
            "Pod" | "PodList" => true,
            "List" => items.is_empty() || items.iter().any(Item::is_pod),
            _ => false,
        }
    }

    /// `content` is the text that this was read from.
    pub fn pods(&self, content: &str) -> Result<Content> {
        let pods = if self.kind == "Pod" {
            vec![Allocation::of(&decode(content)?)]
        } else {
            let listed = decode::<List>(content)?.items.unwrap_or_default();
            let both = listed.iter().zip(self.items.iter().flatten());
            both.filter(|(_, item)| item.is_pod()).map(|(pod, _)| Allocation::of(pod)).collect()
        };
        Ok(Content::KoordinatorPods { pods })
    }
}
