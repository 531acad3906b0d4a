//! What is read of the agent's own Node.

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::Value;

use crate::clients::kubernetes::Connection;

#[derive(Deserialize)]
pub struct Node {
    pub metadata: Metadata,
    pub spec: Spec,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Metadata {
    pub uid: String,
    pub resource_version: String,
}

#[derive(Deserialize)]
pub struct Spec {
    #[serde(default)]
    pub taints: Vec<Value>,
}

#[derive(Deserialize)]
pub struct List<T> {
    pub items: Option<Vec<T>>,
}

/// By a list, which is the right that the disarm label needs too.
pub async fn find(connection: &Connection, name: &str) -> Result<Option<Node>> {
    let List { items } =
        connection.get(&format!("/api/v1/nodes?fieldSelector=metadata.name%3D{name}")).await?;
    Ok(items.into_iter().flatten().next())
}

pub async fn read(connection: &Connection, name: &str) -> Result<Node> {
    find(connection, name).await?.with_context(|| format!("there is no node {name}"))
}
