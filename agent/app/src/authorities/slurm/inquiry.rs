//! One round of questions to the controller, made in a task of its own.

use std::collections::BTreeMap;
use std::sync::Arc;

use allocguard_core::model::CpuSet;
use anyhow::{Context, Result};

use super::answers::{self, Devices, Job, Sharing};
use super::numbering;
use super::programs::Programs;

/// What holds for as long as one slurmd runs.
pub struct Site {
    pub node: String,
    /// By Slurm's number for each CPU, the kernel's.
    order: Vec<u32>,
    /// By Slurm's numbers.
    pub specialised: CpuSet,
    pub confines_cores: bool,
    /// slurmd keeps off the specialised cores, and not on them.
    pub is_daemon_off_spec: bool,
    pub gres: BTreeMap<String, Devices>,
    /// Why the devices are not known.
    pub gres_problem: Option<String>,
}

pub struct Answer {
    pub site: Arc<Site>,
    pub partitions: BTreeMap<String, Sharing>,
    pub jobs: BTreeMap<u32, Result<Option<Job>, String>>,
}

impl Site {
    async fn learn(programs: &Programs) -> Result<Self> {
        let node = match &programs.node {
            Some(node) => node.clone(),
            None => {
                let names = programs.scontrol(&["show", "aliases"]).await?;
                names
                    .split_whitespace()
                    .next()
                    .context("slurm.conf has no node for this host; give slurmd -N")?
                    .to_owned()
            }
        };
        let (own, config) = (
            programs.scontrol(&["show", "node", &node]).await?,
            programs.scontrol(&["show", "config"]).await?,
        );
        let has = |key, word: &str| answers::setting(&config, key).to_lowercase().contains(word);
        let has_gres = answers::field(&own, "Gres").is_some_and(|list| list != "(null)");
        let gres = match has_gres {
            true => programs.gres_listing(&node, answers::setting(&config, "SLURM_CONF")).await,
            false => Ok(String::new()),
        };
        let gres = gres.and_then(|listing| answers::gres(&listing));
        Ok(Self {
            order: numbering::kernels_cpus_in_slurms_order(),
            specialised: answers::field(&own, "CPUSpecList").unwrap_or_default().parse()?,
            confines_cores: has("TaskPlugin", "cgroup") && has("ConstrainCores", "yes"),
            is_daemon_off_spec: has("TaskPluginParam", "slurmdoffspec"),
            gres_problem: gres.as_ref().err().map(|error| format!("{error:#}")),
            gres: gres.unwrap_or_default(),
            node,
        })
    }

    pub fn kernels_cpus(&self, slurms: &CpuSet) -> CpuSet {
        let cpus = slurms.iter().filter_map(|number| Some(u64::from(*self.order.get(number as usize)?)));
        CpuSet::from_members(cpus).unwrap_or_default()
    }
}

/// The outer error is the controller's, and the inner one this job's.
async fn ask_about(programs: &Programs, node: &str, id: u32) -> Result<Result<Option<Job>>> {
    let Some(mut reply) = programs.job(&id.to_string()).await? else { return Ok(Ok(None)) };
    if let Some(name) = answers::name_among_siblings(&reply, id) {
        reply = programs.job(&name).await?.unwrap_or(reply);
    }
    Ok(answers::job(&reply, id, node).map(Some))
}

pub async fn ask(programs: Option<Programs>, site: Option<Arc<Site>>, wanted: Vec<u32>) -> Result<Answer> {
    let programs = programs.context("neither slurmd nor slurmstepd runs on the host")?;
    let site = match site.filter(|site| site.gres_problem.is_none() || !wanted.is_empty()) {
        Some(site) => site,
        None => Site::learn(&programs).await?.into(),
    };
    let partitions =
        answers::partitions(&programs.scontrol(&["--all", "--oneliner", "show", "partition"]).await?);
    let mut jobs = BTreeMap::new();
    for id in wanted {
        jobs.insert(id, ask_about(&programs, &site.node, id).await?.map_err(|error| format!("{error:#}")));
    }
    Ok(Answer { site, partitions, jobs })
}
