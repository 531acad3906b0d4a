//! `cpu_manager_state`, versions 1 to 4.

use std::collections::BTreeMap;

use allocguard_core::model::CpuSet;
use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::checksum::{Checksum, go_map};
use super::{Fields, take};

#[derive(Debug, Serialize)]
pub struct CpuState {
    pub version: u8,
    pub policy: String,
    pub shared_cpus: CpuSet,
    pub entries: Vec<CpuEntry>,
    /// CPUs of whole pods, by UID, inside which their containers' entries lie.
    pub pod_cpus: BTreeMap<String, CpuSet>,
    pub checksum: Checksum,
}

/// Version 1 knows only the container's id, and later versions only the pod and the name.
#[derive(Debug, Serialize)]
pub struct CpuEntry {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod_uid: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub container: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub container_id: Option<String>,
    pub cpus: CpuSet,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a CPU list, or CPU lists by container name")]
enum StoredEntry {
    ById(String),
    ByName(BTreeMap<String, String>),
}

#[derive(Deserialize)]
struct StoredPod {
    #[serde(rename = "cpuSet", alias = "CPUSet", alias = "cpuset")]
    cpus: CpuSet,
}

impl CpuState {
    /// Every CPU that the file has, shared or not.
    pub fn all_cpus(&self) -> CpuSet {
        let given = self.entries.iter().map(|entry| &entry.cpus).chain(self.pod_cpus.values());
        CpuSet::union_of(given.chain([&self.shared_cpus]))
    }

    pub(super) fn from_fields(mut fields: Fields, wrapped: Option<Checksum>) -> Result<Self> {
        let policy: String = take(&mut fields, "policyName")?;
        let pool: String = take(&mut fields, "defaultCpuSet")?;
        let stored: BTreeMap<String, StoredEntry> = take(&mut fields, "entries")?;
        let pods: BTreeMap<String, StoredPod> = take(&mut fields, "podEntries")?;
        let pod_cpus = pods.into_iter().map(|(uid, pod)| (uid, pod.cpus)).collect();
        let (version, checksum) = match wrapped {
            Some(checksum) => (4, checksum),
            None => identify(take(&mut fields, "checksum")?, &policy, &pool, &stored, &pod_cpus),
        };
        let mut entries = Vec::new();
        for (key, entry) in stored {
            let parse = |cpus: &str| cpus.parse().with_context(|| format!("in the entry of {key}"));
            match entry {
                StoredEntry::ById(cpus) => {
                    entries.push(CpuEntry {
                        pod_uid: None,
                        container: None,
                        cpus: parse(&cpus)?,
                        container_id: Some(key),
                    });
                }
                StoredEntry::ByName(containers) => {
                    for (name, cpus) in containers {
                        entries.push(CpuEntry {
                            pod_uid: Some(key.clone()),
                            container: Some(name),
                            container_id: None,
                            cpus: parse(&cpus)?,
                        });
                    }
                }
            }
        }
        Ok(Self {
            version,
            policy,
            shared_cpus: pool.parse().context("in `defaultCpuSet`")?,
            entries,
            pod_cpus,
            checksum,
        })
    }
}

/// Without entries, versions 1 to 3 look alike, and only the checksum tells them apart.
fn identify(
    stored: Option<u64>,
    policy: &str,
    pool: &str,
    entries: &BTreeMap<String, StoredEntry>,
    pods: &BTreeMap<String, CpuSet>,
) -> (u8, Checksum) {
    let candidates: &[u8] = match entries.values().next() {
        _ if !pods.is_empty() => &[3],
        Some(StoredEntry::ById(_)) => &[1],
        Some(StoredEntry::ByName(_)) => &[2, 3],
        None => &[2, 1, 3],
    };
    let entries = go_map(entries, |entry| match entry {
        StoredEntry::ById(cpus) => cpus.clone(),
        StoredEntry::ByName(containers) => go_map(containers, String::clone),
    });
    let pods = go_map(pods, |cpus| {
        format!(
            "{{CPUSet:(cpuset.CPUSet){{elems:(map[int]struct {{}}){}}}}}",
            go_map(cpus.iter().map(|cpu| (cpu, "{}")), str::to_owned)
        )
    });
    let verifies = |version: &&u8| {
        let entry_type = if **version == 1 { "map[string]string" } else { "map[string]map[string]string" };
        let pods = if **version == 3 {
            format!(" PodEntries:(state.PodCPUAssignments){pods}")
        } else {
            String::new()
        };
        let rendering = format!(
            "(*state.CPUManagerCheckpoint){{PolicyName:(string){policy} DefaultCPUSet:(string){pool} \
             Entries:({entry_type}){entries}{pods} Checksum:(checksum.Checksum)0}}"
        );
        Checksum::compare(stored, &rendering) == Checksum::Valid
    };
    match candidates.iter().find(verifies) {
        Some(version) => (*version, Checksum::Valid),
        None if stored.unwrap_or(0) == 0 && candidates[0] < 3 => (candidates[0], Checksum::Unchecked),
        None => (candidates[0], Checksum::Invalid),
    }
}

#[cfg(test)]
mod tests {
    use super::super::Checkpoint;
    use super::*;

    fn read(json: &str) -> CpuState {
        match Checkpoint::parse(json).unwrap() {
            Checkpoint::Cpu(state) => state,
            other => panic!("read as {other:?}"),
        }
    }

    #[test]
    fn each_version_verifies_by_its_own_rule() {
        let entries = r#""defaultCpuSet":"1-3","entries":{"pod":{"container1":"4-6","container2":"1-3"}}"#;
        for (version, fields) in [
            (1, r#""defaultCpuSet":"","checksum":3242152201"#.to_owned()),
            (2, r#""defaultCPUSet":"","checksum":1353318690"#.to_owned()),
            (2, format!(r#"{entries},"checksum":3610638499"#)),
            (3, format!(r#"{entries},"podEntries":{{"pod":{{"cpuSet":"4-6"}}}},"checksum":2649431787"#)),
            (
                4,
                r#""data":"{\"policyName\":\"none\",\"defaultCPUSet\":\"4-6\"}","dataChecksum":657950972"#
                    .to_owned(),
            ),
        ] {
            let state = read(&format!(r#"{{"policyName":"none",{fields}}}"#));
            assert_eq!((state.version, state.checksum), (version, Checksum::Valid), "{fields}");
        }
    }

    #[test]
    fn version_4_ignores_the_outer_fields() {
        let state = read(
            r#"{"defaultCpuSet":"0","data":"{\"defaultCpuSet\":\"4-6\"}","dataChecksum":1,"checksum":0}"#,
        );
        assert_eq!((state.shared_cpus.to_string().as_str(), state.checksum), ("4-6", Checksum::Invalid));
    }

    #[test]
    fn an_edit_shows_unless_the_checksum_is_zero() {
        assert_eq!(
            read(r#"{"policyName":"none","defaultCpuSet":"1","checksum":1353318690}"#).checksum,
            Checksum::Invalid
        );
        assert_eq!(
            read(r#"{"policyName":"none","defaultCpuSet":"1","checksum":0}"#).checksum,
            Checksum::Unchecked
        );
    }
}
