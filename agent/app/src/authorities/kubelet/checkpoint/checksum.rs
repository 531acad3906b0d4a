//! The kubelet's checksum: FNV-1a over a Go debug rendering of the record, not over the JSON.

use std::fmt::Display;

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Checksum {
    Valid,
    /// Zero, which the kubelet accepts in the older CPU formats.
    Unchecked,
    Invalid,
}

impl Checksum {
    pub fn compare(stored: Option<u64>, rendering: &str) -> Self {
        let hash = const_fnv1a_hash::fnv1a_hash_str_32(rendering);
        if stored == Some(hash.into()) { Self::Valid } else { Self::Invalid }
    }

    pub fn problem(self) -> Option<&'static str> {
        (self == Self::Invalid)
            .then_some("its checksum is wrong, so it is damaged, edited, or from an unknown kubelet")
    }
}

pub fn go_list(items: impl IntoIterator<Item = impl Display>) -> String {
    format!("[{}]", items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(" "))
}

/// Go tells a list that is null from one that is empty.
pub fn go_nullable_list(items: Option<impl IntoIterator<Item = impl Display>>) -> String {
    items.map_or_else(|| "<nil>".to_owned(), go_list)
}

/// The pairs must come sorted by key.
pub fn go_map<K: Display, V>(
    pairs: impl IntoIterator<Item = (K, V)>,
    render: impl Fn(V) -> String,
) -> String {
    format!("map{}", go_list(pairs.into_iter().map(|(key, value)| format!("{key}:{}", render(value)))))
}
