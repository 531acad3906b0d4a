//! A map that the agent alone fills, with a copy of its keys. What does not fit is left out.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use aya::Ebpf;
use aya::maps::{HashMap, MapData};
use bytemuck::Pod;

use super::policy::{Plain, take};

pub struct Mirrored<K: Pod, V: Pod> {
    map: HashMap<MapData, Plain<K>, Plain<V>>,
    keys: BTreeSet<K>,
}

impl<K: Pod + Ord, V: Pod> Mirrored<K, V> {
    pub fn new(ebpf: &mut Ebpf, name: &str) -> Result<Self> {
        Ok(Self { map: take(ebpf, name)?, keys: BTreeSet::new() })
    }

    /// A key that is there already is left as it is.
    pub fn add(&mut self, key: K, value: V) {
        if !self.keys.contains(&key) && self.map.insert(Plain(key), Plain(value), 0).is_ok() {
            self.keys.insert(key);
        }
    }

    /// Unless it `renews`, a key that has been written once is left as it is, or as the kernel has made it.
    pub fn set(&mut self, wanted: BTreeMap<K, V>, renews: bool) {
        for key in self.keys.extract_if(.., |key| !wanted.contains_key(key)) {
            let _ = self.map.remove(&Plain(key));
        }
        for (key, value) in wanted {
            if self.keys.insert(key) || renews {
                let _ = self.map.insert(Plain(key), Plain(value), 0);
            }
        }
    }
}
