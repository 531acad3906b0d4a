//! `memory_manager_state`.

use std::collections::BTreeMap;

use allocguard_core::model::CpuSet;
use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::checksum::{Checksum, go_map, go_nullable_list};
use super::{Fields, take};

#[derive(Debug, Serialize)]
pub struct MemoryState {
    pub version: u8,
    pub policy: String,
    pub entries: Vec<MemoryEntry>,
    /// The bytes that `reservedMemory` kept back when the file was made, by NUMA node and kind of memory.
    #[serde(skip)]
    pub reserved: BTreeMap<(u32, String), u64>,
    pub checksum: Checksum,
}

#[derive(Debug, Serialize)]
pub struct MemoryEntry {
    pub pod_uid: String,
    pub container: String,
    /// The container's `cpuset.mems`.
    pub mems: CpuSet,
    /// The amount of each kind of memory, which is `memory` or a size of huge page.
    pub bytes: BTreeMap<String, u64>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Node {
    number_of_assignments: i64,
    memory_map: BTreeMap<String, Table>,
    #[serde(alias = "nodes")]
    cells: Option<Vec<u64>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Table {
    total: u64,
    system_reserved: u64,
    allocatable: u64,
    reserved: u64,
    free: u64,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Block {
    numa_affinity: Option<Vec<u64>>,
    r#type: String,
    size: u64,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Pod {
    memory_blocks: Option<Vec<Block>>,
}

impl Node {
    fn render(&self) -> String {
        let tables =
            go_map(&self.memory_map, |Table { total, system_reserved, allocatable, reserved, free }| {
                format!(
                    "<*>{{TotalMemSize:(uint64){total} SystemReserved:(uint64){system_reserved} \
                 Allocatable:(uint64){allocatable} Reserved:(uint64){reserved} Free:(uint64){free}}}"
                )
            });
        format!(
            "<*>{{NumberOfAssignments:(int){} MemoryMap:(map[v1.ResourceName]*state.MemoryTable){tables} Cells:([]int){}}}",
            self.number_of_assignments,
            go_nullable_list(self.cells.as_ref())
        )
    }
}

fn render_blocks(blocks: &Option<Vec<Block>>) -> String {
    let render = |block: &Block| {
        let nodes = go_nullable_list(block.numa_affinity.as_ref());
        format!(
            "{{NUMAAffinity:([]int){nodes} Type:(v1.ResourceName){} Size:(uint64){}}}",
            block.r#type, block.size
        )
    };
    go_nullable_list(blocks.as_ref().map(|blocks| blocks.iter().map(render)))
}

impl MemoryState {
    pub(super) fn from_fields(mut fields: Fields, wrapped: Option<Checksum>) -> Result<Self> {
        let policy: String = take(&mut fields, "policyName")?;
        let machine: BTreeMap<u32, Node> = take(&mut fields, "machineState")?;
        let stored: BTreeMap<String, BTreeMap<String, Option<Vec<Block>>>> = take(&mut fields, "entries")?;
        let pods: BTreeMap<String, Pod> = take(&mut fields, "podEntries")?;
        let sum = take(&mut fields, "checksum")?;
        let verify = |pods: &str| {
            let rendering = format!(
                "(*state.MemoryManagerCheckpoint){{PolicyName:(string){policy} MachineState:(state.NUMANodeMap){} \
                 Entries:(state.ContainerMemoryAssignments){}{pods} Checksum:(checksum.Checksum)0}}",
                go_map(&machine, Node::render),
                go_map(&stored, |containers| go_map(containers, render_blocks))
            );
            Checksum::compare(sum, &rendering)
        };
        let rendered_pods = go_map(&pods, |pod| {
            format!("{{MemoryBlocks:([]state.Block){}}}", render_blocks(&pod.memory_blocks))
        });
        let (version, checksum) =
            match (wrapped, verify(&format!(" PodEntries:(state.PodMemoryAssignments){rendered_pods}"))) {
                (Some(checksum), _) => (3, checksum),
                (None, checksum) if checksum == Checksum::Valid || !pods.is_empty() => (2, checksum),
                (None, _) => (1, verify("")),
            };
        let mut entries = Vec::new();
        for (pod_uid, containers) in stored {
            for (container, blocks) in containers {
                let blocks = blocks.unwrap_or_default();
                let mems = CpuSet::from_members(
                    blocks.iter().flat_map(|block| block.numa_affinity.iter().flatten().copied()),
                )?;
                let mut bytes = BTreeMap::<_, u64>::new();
                for block in blocks {
                    let total = bytes.entry(block.r#type).or_default();
                    *total = total.saturating_add(block.size);
                }
                entries.push(MemoryEntry { pod_uid: pod_uid.clone(), container, mems, bytes });
            }
        }
        let tables = machine.into_iter().flat_map(|(number, node)| {
            node.memory_map.into_iter().map(move |(kind, table)| ((number, kind), table.system_reserved))
        });
        let reserved = tables.filter(|(_, bytes)| *bytes > 0).collect();
        Ok(Self { version, policy, entries, reserved, checksum })
    }
}

#[cfg(test)]
mod tests {
    use super::super::Checkpoint;
    use super::*;

    #[test]
    fn the_file_of_an_idle_memory_manager_verifies() {
        let file =
            Checkpoint::parse(r#"{"policyName":"None","machineState":{},"checksum":4236770233}"#).unwrap();
        assert_eq!(file.checksum(), Checksum::Valid);
    }

    #[test]
    fn a_containers_nodes_are_those_of_all_its_blocks() {
        let blocks = r#"[{"numaAffinity":[0],"type":"memory","size":5},{"numaAffinity":[1],"type":"hugepages-1Gi","size":7}]"#;
        let file = format!(
            r#"{{"policyName":"Static","machineState":{{}},"entries":{{"u":{{"app":{blocks}}}}},"checksum":1}}"#
        );
        let Checkpoint::Memory(state) = Checkpoint::parse(&file).unwrap() else {
            panic!("not read as memory")
        };
        assert_eq!((state.entries[0].mems.to_string().as_str(), state.checksum), ("0-1", Checksum::Invalid));
    }
}
