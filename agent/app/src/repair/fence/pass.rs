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

struct Pass {
    hierarchy: Hierarchy,
    online: CpuSet,
    /// The online CPUs that are not fenced.
    free: CpuSet,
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
            by_birth.intersects(cpus)
                || self.posts.contains_key(&Place::Unit((*cgroup).clone()))
                || can_reach(cgroup)
        };
        let units = site.units.iter().filter(is_needed).cloned().map(Place::Unit);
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
                .unwrap_or_else(|| self.free.clone()),
        }
    }

    async fn bring_in_line(&mut self, place: &Place, cpus: &CpuSet) -> Result<()> {
        let Some(current) = place.read(&self.hierarchy, &self.online).await? else {
            self.posts.remove(place);
            return Ok(());
        };
        // A partition follows its cgroup's CPUs, and is the fence's whatever they are.
        let is_partition = matches!(place, Place::Partition(_)) && !current.is_empty();
        let is_ours =
            |post: &Post| post.value == current || post.replaced.as_ref() == Some(&current) || is_partition;
        let had_drop_in = place.drop_in().is_some();
        let found = Post { original: current.clone(), value: current.clone(), replaced: None, had_drop_in };
        let post = self.posts.remove(place).filter(is_ours).unwrap_or(found);
        let value = self.value_for(place, &post.original, cpus);
        let is_settled = value == current && value == post.value;
        let is_news = value != post.value;
        let replaced = if is_news { post.value.clone() } else { current.clone() };
        self.posts.insert(place.clone(), Post { value: value.clone(), replaced: Some(current), ..post });
        if !is_settled {
            self.change(place, &value).await?;
            let (what, previous) = (place.to_string(), replaced.list());
            self.report.changes.extend(is_news.then(|| FenceChange { what, previous, value: value.list() }));
            // It shows a new ban only after its next round, and until then may still take the last one in.
            if let (Place::Irqbalance(_), Some(post)) = (place, self.posts.get_mut(place)) {
                post.replaced = Some(replaced);
                return Ok(());
            }
        }
        self.confirm(place);
        Ok(())
    }

    async fn change(&mut self, place: &Place, value: &CpuSet) -> Result<()> {
        self.save().context("it could not be put back")?;
        if matches!(place, Place::Unit(_)) && self.pins.is_none() {
            self.pins = Some(Pins::read(&self.hierarchy));
        }
        place.write(&self.hierarchy, value).await?;
        if !matches!(place, Place::Irqbalance(_)) {
            let found = place.read(&self.hierarchy, &self.online).await?;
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
            self.posts.insert(place.clone(), Post { replaced: None, ..post });
        } else if let Some(file) = place.drop_in().filter(|_| !post.had_drop_in) {
            let _ = std::fs::remove_file(&file).and_then(|()| std::fs::remove_dir(file.with_file_name("")));
        }
    }

    fn save(&self) -> Result<()> {
        posts::save(&Vec::from_iter(&self.posts))
    }
}
