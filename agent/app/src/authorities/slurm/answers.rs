//! What `scontrol` and `slurmd -G` print. The text is the same in every version, which their JSON is not.
//!
//! A job's name, command and comment are its owner's text, and can hold whole lines. They cannot remove one, so a
//! line is believed only if no other line says the same thing.

use std::collections::BTreeMap;

use allocguard_core::model::CpuSet;
use anyhow::{Context, Result, anyhow, ensure};
use itertools::Itertools;

use super::hostlist;

const STATES_WITH_AN_ALLOCATION: [&str; 6] =
    ["RUNNING", "SUSPENDED", "STOPPED", "SIGNALING", "RESIZING", "CONFIGURING"];
const SHARED_GRES: [&str; 2] = ["shard", "mps"];

#[derive(Clone, Debug, PartialEq)]
pub struct Job {
    pub is_running: bool,
    pub partition: String,
    pub asks_to_share: bool,
    /// What it has on this node. `None` once it is on its way out.
    pub allocation: Option<Allocation>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Allocation {
    /// By Slurm's numbers.
    pub cpus: CpuSet,
    /// By name, the places of its devices in the node's list.
    pub gres: BTreeMap<String, CpuSet>,
}

/// A partition's `OverSubscribe`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sharing {
    Never,
    OnRequest,
    Always,
}

/// The node's devices of one GRES.
#[derive(Debug, Default, PartialEq)]
pub struct Devices {
    /// The nodes of each. A MIG instance has several.
    pub files: Vec<Vec<String>>,
    /// Jobs get parts of them.
    pub is_shared: bool,
}

/// The first `key=value`.
pub fn field<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    text.split_whitespace().find_map(|word| word.strip_prefix(key)?.strip_prefix('='))
}

/// Of `show config`.
pub fn setting<'a>(text: &'a str, key: &str) -> &'a str {
    let mut pairs = text.lines().filter_map(|line| line.split_once('='));
    pairs.find(|(own, _)| own.trim() == key).map_or("", |(_, value)| value.trim())
}

pub fn partitions(text: &str) -> BTreeMap<String, Sharing> {
    let partition = |line| {
        let sharing = match field(line, "OverSubscribe")?.split(':').next()? {
            "NO" | "EXCLUSIVE" => Sharing::Never,
            "YES" => Sharing::OnRequest,
            _ => Sharing::Always,
        };
        Some((field(line, "PartitionName")?.to_owned(), sharing))
    };
    text.lines().filter_map(partition).collect()
}

fn lines_of<'a>(text: &'a str, key: &str) -> impl Iterator<Item = &'a str> {
    text.lines()
        .map(str::trim_start)
        .filter(move |line| line.strip_prefix(key).is_some_and(|rest| rest.starts_with('=')))
}

/// The number of an array's or a heterogeneous job's leader stands for all its parts. This names the leader alone.
pub fn name_among_siblings(text: &str, id: u32) -> Option<String> {
    let own = lines_of(text, "JobId")
        .filter(|line| field(line, "JobId") == Some(&id.to_string()))
        .exactly_one()
        .ok()?;
    let own = own.split(" JobName=").next().filter(|_| lines_of(text, "JobId").count() > 1)?;
    let number = |key| field(own, key)?.parse::<u32>().ok();
    let joined = |whole, sign, part| Some(format!("{}{sign}{}", number(whole)?, number(part)?));
    joined("ArrayJobId", '_', "ArrayTaskId").or_else(|| joined("HetJobId", '+', "HetJobOffset"))
}

/// Of `gpu:a100:2(IDX:0-1),shard:1(0/4,1/4),bandwidth(CNT:4)`.
fn gres_places(list: &str) -> Result<BTreeMap<String, CpuSet>> {
    let mut places = BTreeMap::<_, CpuSet>::new();
    for item in hostlist::items(list) {
        let own = places.entry(item.split([':', '(']).next().unwrap_or(item).to_owned()).or_default();
        let indexes = item.split_once("(IDX:").map_or("", |(_, rest)| rest.trim_end_matches(')'));
        *own = &*own | &indexes.parse().context("its GRES cannot be read")?;
    }
    Ok(places)
}

pub fn job(text: &str, id: u32, node: &str) -> Result<Job> {
    let ambiguous =
        |key: &str| anyhow!("it has {key} twice or never; the job's name or command may hold a line break");
    let only = |key| {
        lines_of(text, key).exactly_one().ok().and_then(|line| field(line, key)).ok_or_else(|| ambiguous(key))
    };
    ensure!(field(text, "JobId") == Some(&id.to_string()), "it is about another job");
    let (state, mut own) = (only("JobState")?, None);
    for line in lines_of(text, "Nodes") {
        let nodes =
            hostlist::expand(field(line, "Nodes").unwrap_or_default()).context("its nodes cannot be read")?;
        ensure!(
            !nodes.iter().any(|name| name == node) || own.replace(line).is_none(),
            ambiguous("this node")
        );
    }
    let allocation = |line| {
        let cpus = field(line, "CPU_IDs")
            .and_then(|list| list.parse().ok())
            .context("its CPU_IDs cannot be read")?;
        anyhow::Ok(Allocation { cpus, gres: gres_places(field(line, "GRES").unwrap_or_default())? })
    };
    Ok(Job {
        is_running: state == "RUNNING",
        partition: only("Partition")?.to_owned(),
        asks_to_share: only("OverSubscribe")? == "YES",
        allocation: own.filter(|_| STATES_WITH_AN_ALLOCATION.contains(&state)).map(allocation).transpose()?,
    })
}

/// Of `slurmd -G`, by name. A GRES that is only a count has no files, and is left out.
pub fn gres(text: &str) -> Result<BTreeMap<String, Devices>> {
    let mut all = BTreeMap::<_, Devices>::new();
    for line in text.lines().filter_map(|line| Some(line.split_once("Gres ")?.1)) {
        let (Some(name), Some(files)) = (field(line, "Name"), field(line, "File")) else { continue };
        let files =
            hostlist::expand(files).with_context(|| format!("the files of GRES {name} cannot be read"))?;
        let count = field(line, "Count").and_then(|count| count.parse::<usize>().ok());
        if files.iter().all(|file| file.starts_with('/')) {
            let own = all.entry(name.to_owned()).or_default();
            own.is_shared |=
                SHARED_GRES.contains(&name) || count.is_none_or(|count| count != 1 && count != files.len());
            match count {
                Some(1) => own.files.push(files),
                _ => own.files.extend(files.into_iter().map(|file| vec![file])),
            }
        }
    }
    Ok(all)
}

#[cfg(test)]
mod tests {
    use super::*;

    const JOB: &str = "JobId=7 ArrayJobId=7 ArrayTaskId=3 JobName=NAME\n   JobState=RUNNING Reason=None\n   \
        Partition=batch AllocNode:Sid=a:1\n     Nodes=n[1-2] CPU_IDs=0-7 Mem=0 GRES=\n     \
        Nodes=n[3,10] CPU_IDs=2-3 Mem=0 GRES=gpu:a:2(IDX:0,2),gpu:b:1(IDX:5),shard:1(0/4,1/4)\n   \
        OverSubscribe=OK Contiguous=0\n   Command=/run.sh Partition=other\n\n";
    const GRES: &str = "slurmd: Gres Name=gpu Type=a Count=2 Index=0 File=/dev/nvidia[0-1] Links=(null)\n\
        slurmd: Gres Name=gpu Type=1g Count=1 Index=2 File=/dev/nvidia2,/dev/nvidia-caps/nvidia-cap21\n\
        slurmd: Gres Name=shard Type=(null) Count=4 Index=0 File=/dev/nvidia0\n\
        slurmd: Gres Name=bandwidth Type=(null) Count=9 ID=1 Links=(null) Flags=CountOnly\n";

    #[test]
    fn a_job_has_what_this_nodes_line_says() {
        let set = |list: &str| list.parse().unwrap();
        let gres = [("gpu".to_owned(), set("0,2,5")), ("shard".to_owned(), set(""))].into();
        let allocation = Some(Allocation { cpus: set("2-3"), gres });
        let expected = Job { is_running: true, partition: "batch".into(), asks_to_share: false, allocation };
        assert_eq!(job(JOB, 7, "n10").unwrap(), expected);
        assert_eq!(job(JOB, 7, "n4").unwrap().allocation, None);
        assert_eq!(job(&JOB.replace("RUNNING", "COMPLETING"), 7, "n3").unwrap().allocation, None);
    }

    #[test]
    fn a_jobs_name_cannot_claim_anything() {
        for line in
            ["  Nodes=n3 CPU_IDs=0-63 GRES=", "Partition=other", "JobState=RUNNING", "OverSubscribe=YES"]
        {
            assert!(job(&JOB.replace("NAME", &format!("a\n{line}\n\nJobId=8")), 7, "n3").is_err(), "{line}");
        }
        assert_eq!(
            job(&JOB.replace("NAME", "a Nodes=n3 CPU_IDs=9"), 7, "n3").unwrap(),
            job(JOB, 7, "n3").unwrap()
        );
    }

    #[test]
    fn a_leader_is_named_apart_from_its_siblings() {
        let with_sibling =
            JOB.replace("JobId=7 ArrayJobId=7 ArrayTaskId=3", "JobId=8 ArrayJobId=7 ArrayTaskId=1") + JOB;
        assert_eq!([&with_sibling, JOB].map(|text| name_among_siblings(text, 7)), [Some("7_3".into()), None]);
        let parts = with_sibling.replace("ArrayJobId", "HetJobId").replace("ArrayTaskId", "HetJobOffset");
        assert_eq!(name_among_siblings(&parts, 7).unwrap(), "7+3");
    }

    #[test]
    fn each_device_has_its_place_and_its_files() {
        let all = gres(GRES).unwrap();
        assert_eq!(
            all["gpu"].files,
            [
                vec!["/dev/nvidia0"],
                vec!["/dev/nvidia1"],
                vec!["/dev/nvidia2", "/dev/nvidia-caps/nvidia-cap21"]
            ]
        );
        assert_eq!(
            Vec::from_iter(all.iter().map(|(name, own)| (&**name, own.is_shared))),
            [("gpu", false), ("shard", true)]
        );
    }

    #[test]
    fn fuzz_slurms_answers() {
        crate::fuzz::text(&[JOB], |text| name_among_siblings(text, 7).is_some() | job(text, 7, "n3").is_ok());
    }

    #[test]
    fn fuzz_slurms_devices() {
        crate::fuzz::text(&[GRES], |text| gres(text).is_ok());
    }
}
