//! One pass over the host's settings: each is brought to what it held before any fence, less the fenced CPUs.
//!
//! A value that someone else has set since counts as the new original, so nobody's limit or ban is lost.

use std::collections::BTreeMap;

use allocguard_core::model::{CpuSet, FenceChange, FencePlan, FenceReport};
use anyhow::{Context, Result, ensure};

use super::pins::Pins;
use super::posts::{self, Place, Post};
use super::site::Site;
use crate::clients::irqbalance;
use crate::host::cgroups::{self, Hierarchy};
use crate::host::interrupts::{self, Catalogue};
use crate::host::{cpusets, processes, switch};
use crate::text;

struct Pass {
    hierarchy: Hierarchy,
    online: CpuSet,
    /// The online CPUs that are not fenced.
    free: CpuSet,
    /// Those of them to which work is sent that had nothing but fenced ones.
    refuge: CpuSet,
    posts: BTreeMap<Place, Post>,
    pins: Option<Pins>,
    report: FenceReport,
}

pub async fn run(mut site: Site) -> FenceReport {
    let _turn = posts::lock().await;
    // `disarm` may have taken the fence down while this waited.
    if switch::reason_disarmed().is_some() {
        site = Site::bare(site.hierarchy);
    }
    let online = cpusets::online_cpus().unwrap_or_default();
    let mut pass = Pass {
        hierarchy: site.hierarchy.clone(),
        free: &online - &site.plan.cpus,
        refuge: Some(&site.plan.shared - &cpusets::isolcpus())
            .filter(|cpus| !cpus.is_empty())
            .unwrap_or_else(|| site.plan.shared.clone()),
        online,
        posts: posts::load().into_iter().collect(),
        pins: None,
        report: FenceReport::default(),
    };
    let wanted = pass.choose(&site);
    // What is no longer wanted goes first, since a limit on a slice also binds the units inside.
    let unwanted = pass
        .posts
        .keys()
        .filter(|place| !wanted.contains_key(place))
        .map(|place| (place.clone(), CpuSet::default()));
    for (place, cpus) in unwanted.collect::<Vec<_>>().into_iter().chain(wanted) {
        if let Err(error) = pass.bring_in_line(&place, &cpus).await {
            let what = if cpus.is_empty() { "put back" } else { "set" };
            pass.report.gaps.push(format!("cannot {what} {place}: {error:#}"));
        }
    }
    pass.pins.take().into_iter().for_each(|pins| pins.restore(&pass.hierarchy));
    if pass.posts.is_empty() {
        Pins::forget();
    }
    if let Err(error) = pass.save() {
        pass.report.gaps.push(format!("{error:#}"));
    }
    pass.report
}

impl Pass {
    /// Each place, with the CPUs that it is to keep work off.
    fn choose(&mut self, site: &Site) -> BTreeMap<Place, CpuSet> {
        let FencePlan { cpus, functions, .. } = &site.plan;
        if cpus.is_empty() {
            return BTreeMap::new();
        }
        // The first process hands its CPUs on to all others. `isolcpus` and tuned work through that.
        let is_ours =
            self.posts.keys().any(|place| matches!(place, Place::Unit(cgroup) if cgroup == "/init.scope"));
        let by_birth = processes::affinity(1).filter(|_| !is_ours).unwrap_or_else(|| self.online.clone());
        let can_reach = |cgroup: &String| {
            let mut masks = cgroups::threads(&self.hierarchy.directory(cgroup))
                .into_iter()
                .filter_map(processes::affinity);
            masks.any(|mask| mask.intersects(cpus))
        };
        let is_needed = |cgroup: &&String| {
            self.posts.contains_key(&Place::Unit((*cgroup).clone()))
                || (!site.starting.contains(*cgroup) && (by_birth.intersects(cpus) || can_reach(cgroup)))
        };
        let mut units: Vec<_> = site.units.iter().filter(is_needed).collect();
        // The mask that `isolcpus` gives to the host is nobody's wish, so the kernel drops it at any change of a cpuset.
        if !units.is_empty() && !cpusets::isolcpus().is_empty() {
            self.report.gaps.push(format!(
                "the processes of {}, since a change of their cpusets would let the host onto the CPUs in isolcpus",
                text::joined(units.drain(..))
            ));
        }
        let units = units.into_iter().cloned().map(Place::Unit);
        let masks =
            [interrupts::DEFAULT_MASK, interrupts::WORKQUEUES].map(|file| Place::Mask(file.to_owned()));
        let places = units.chain(masks).chain(irqbalance::find().map(Place::Irqbalance));
        let mut wanted: BTreeMap<_, _> = places.map(|place| (place, cpus.clone())).collect();
        let partitions =
            site.partitions.iter().map(|(cgroup, cpus)| (Place::Partition(cgroup.clone()), cpus.clone()));
        wanted.extend(
            partitions.filter(|(place, cpus)| by_birth.intersects(cpus) || self.posts.contains_key(place)),
        );
        let mut catalogue = Catalogue::default();
        for number in interrupts::all() {
            let place = Place::Interrupt(number);
            let reaches = self.posts.contains_key(&place)
                || interrupts::affinity(number).is_some_and(|own| own.intersects(cpus));
            let interrupt =
                reaches.then(|| catalogue.describe(number)).flatten().filter(|one| one.is_movable);
            wanted.extend(interrupt.map(|one| (place, functions.foreign_part(&one, cpus))));
        }
        let unfenced = &site.unfenced & &by_birth;
        if !unfenced.is_empty() {
            self.report.gaps.push(format!(
                "host processes on CPUs {unfenced}, since that takes systemd on cgroup v2, or else Linux 6.7 and a ledger \
                 file's owner directly below the root cgroup"
            ));
        }
        wanted
    }

    /// What a place that held `original` is to hold.
    fn value_for(&self, place: &Place, original: &CpuSet, cpus: &CpuSet) -> CpuSet {
        match place {
            _ if cpus.is_empty() => original.clone(),
            Place::Irqbalance(_) => original | cpus,
            Place::Partition(_) => if original.is_empty() { cpus } else { original }.clone(),
            Place::Unit(_) if original.is_empty() => self.free.clone(),
            _ if !original.intersects(cpus) => original.clone(),
            _ => Some(original - cpus)
                .filter(|rest| rest.intersects(&self.online))
                .unwrap_or_else(|| self.refuge.clone()),
        }
    }

    /// A unit that has all CPUs has no limit, unless that is what was `written` and the rest are offline.
    async fn read(&self, place: &Place, written: Option<&CpuSet>) -> Result<Option<CpuSet>> {
        let is_no_limit = |cpus: &CpuSet| {
            matches!(place, Place::Unit(_)) && self.online.is_subset(cpus) && written != Some(cpus)
        };
        Ok(place
            .read(&self.hierarchy)
            .await?
            .map(|cpus| if is_no_limit(&cpus) { CpuSet::default() } else { cpus }))
    }

    async fn bring_in_line(&mut self, place: &Place, cpus: &CpuSet) -> Result<()> {
        let Some(current) = self.read(place, self.posts.get(place).map(|post| &post.value)).await? else {
            self.posts.remove(place);
            return Ok(());
        };
        // A partition follows its cgroup's CPUs, and is the fence's whatever they are.
        let is_partition = matches!(place, Place::Partition(_)) && !current.is_empty();
        let is_ours = |post: &Post| post.value == current || post.replaced.contains(&current) || is_partition;
        let had_drop_in = place.drop_in().is_some();
        let found =
            Post { original: current.clone(), value: current.clone(), replaced: Vec::new(), had_drop_in };
        let mut post = self.posts.remove(place).filter(is_ours).unwrap_or(found);
        let value = self.value_for(place, &post.original, cpus);
        let previous = std::mem::replace(&mut post.value, value.clone());
        let is_settled = value == current && value == previous;
        post.replaced.extend(Some(previous.clone()).filter(|previous| !post.replaced.contains(previous)));
        self.posts.insert(place.clone(), post);
        if !is_settled {
            self.change(place, &value).await?;
            let change =
                || FenceChange { what: place.to_string(), previous: previous.list(), value: value.list() };
            self.report.changes.extend((value != previous).then(change));
        }
        if is_settled || !matches!(place, Place::Irqbalance(_)) {
            self.confirm(place);
        }
        if let (Place::Partition(cgroup), false) = (place, value.is_empty()) {
            ensure!(
                cpusets::is_partition(&self.hierarchy.directory(cgroup)),
                "the kernel has made it invalid"
            );
        }
        Ok(())
    }

    async fn change(&mut self, place: &Place, value: &CpuSet) -> Result<()> {
        self.save().context("it could not be put back")?;
        if matches!(place, Place::Unit(_)) && self.pins.is_none() {
            self.pins = Some(Pins::read(&self.hierarchy));
        }
        place.write(&self.hierarchy, value).await?;
        if !matches!(place, Place::Irqbalance(_)) {
            let found = self.read(place, Some(value)).await?;
            ensure!(
                found.as_ref().is_none_or(|found| found == value),
                "it holds {} afterwards",
                found.unwrap_or_default()
            );
        }
        Ok(())
    }

    /// The place holds the post's value. If that is the original, nothing is left to undo.
    fn confirm(&mut self, place: &Place) {
        let Some(post) = self.posts.remove(place) else { return };
        if post.value != post.original {
            self.posts.insert(place.clone(), Post { replaced: Vec::new(), ..post });
        } else if let Some(file) = place.drop_in().filter(|_| !post.had_drop_in) {
            let _ = std::fs::remove_file(&file).and_then(|()| std::fs::remove_dir(file.with_file_name("")));
        }
    }

    fn save(&self) -> Result<()> {
        posts::save(&Vec::from_iter(&self.posts))
    }
}
