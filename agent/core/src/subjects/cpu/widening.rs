//! What has to change outside an owner's cgroup before its repair can take effect, and whether that would harm anyone.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::model::{CgroupPath, CpuSet, Resource};

/// The cgroups as they are now, by their directories. A plan looks at only a few of them.
pub trait CgroupTree {
    fn root(&self) -> &Path;
    fn path_at(&self, directory: &Path) -> CgroupPath;
    fn children(&self, directory: &Path) -> Vec<PathBuf>;
    fn configured(&self, directory: &Path, resource: Resource) -> CpuSet;
    fn effective(&self, directory: &Path, resource: Resource) -> CpuSet;
    fn is_partition(&self, directory: &Path) -> bool;
    /// Whether anything runs in this very cgroup.
    fn has_threads(&self, directory: &Path) -> bool;
    /// Whether anything runs in it or below it.
    fn is_populated(&self, directory: &Path) -> bool;
}

/// The other workloads, by their directories.
#[derive(Default)]
pub struct Neighbours {
    pub exclusive: CpuSet,
    pub owners: Vec<(PathBuf, CpuSet)>,
    /// Pause containers, which are on every CPU and never run.
    pub idle: Vec<PathBuf>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Plan {
    /// The new values above the owner, from the top down. They only add, so that nobody loses anything.
    pub wider: BTreeMap<PathBuf, CpuSet>,
    /// The partitions that are to become members afterwards.
    pub dissolved: Vec<PathBuf>,
}

/// The repair of the workload in this `directory`, of which the `needed` part has to take effect.
pub struct Widening<'a, T> {
    pub tree: &'a T,
    pub directory: &'a Path,
    pub resource: Resource,
    pub needed: &'a CpuSet,
}

impl<T: CgroupTree> Widening<'_, T> {
    /// An error says who would be harmed, and follows "since".
    pub fn plan(&self, neighbours: impl FnOnce() -> Neighbours) -> Result<Plan, String> {
        let Self { tree, directory, resource, needed } = *self;
        let mut plan = Plan::default();
        if directory.parent().is_none_or(|above| needed.is_subset(&tree.effective(above, resource))) {
            return Ok(plan);
        }
        let neighbours = neighbours();
        let ancestors = directory.ancestors().skip(1).take_while(|above| *above != tree.root());
        plan.wider = ancestors.filter_map(|above| self.wider(above, &neighbours)).collect();
        if resource == Resource::Mems {
            return Ok(plan);
        }
        self.find_thieves(tree.root(), &mut plan.dissolved);
        if let Some(thief) = plan.dissolved.iter().find(|thief| tree.is_populated(thief)) {
            let thief = tree.path_at(thief);
            return Err(format!("the partition {thief} has processes, which would be left on those CPUs"));
        }
        let Some(top) = plan.wider.keys().next() else { return Ok(plan) };
        // A partition that has some of the needed CPUs is about to be dissolved.
        let from_above = &tree.effective(top.parent().unwrap_or(top), resource) | needed;
        let Some((newcomer, cpus)) = self.newcomer(top, &from_above, (&plan, &neighbours)) else {
            return Ok(plan);
        };
        let [top, newcomer] = [top, &newcomer].map(|one| tree.path_at(one));
        Err(format!("widening {top} would let {newcomer} onto the exclusive CPUs {cpus}"))
    }

    fn wider(&self, above: &Path, neighbours: &Neighbours) -> Option<(PathBuf, CpuSet)> {
        let limit = Some(self.tree.configured(above, self.resource))
            .filter(|limit| !limit.is_empty() && !self.needed.is_subset(limit))?;
        // Another owner that the limit has cut off would otherwise fall back on this one's CPUs.
        let is_below = |owner: &Path| self.resource == Resource::Cpus && owner.starts_with(above);
        let others = neighbours.owners.iter().filter(|(owner, _)| is_below(owner)).map(|(_, cpus)| cpus);
        Some((above.to_owned(), CpuSet::union_of(others.chain([&limit, self.needed]))))
    }

    /// The partitions that have taken some of the needed CPUs away.
    fn find_thieves(&self, below: &Path, found: &mut Vec<PathBuf>) {
        for child in self.tree.children(below).into_iter().filter(|child| child != self.directory) {
            self.find_thieves(&child, found);
            if !self.directory.starts_with(&child)
                && self.tree.is_partition(&child)
                && self.tree.effective(&child, Resource::Cpus).intersects(self.needed)
            {
                found.push(child);
            }
        }
    }

    /// The first cgroup from here down whose processes would gain exclusive CPUs that are not theirs.
    fn newcomer(
        &self,
        directory: &Path,
        from_above: &CpuSet,
        context @ (plan, neighbours): (&Plan, &Neighbours),
    ) -> Option<(PathBuf, CpuSet)> {
        let is_idle = neighbours.idle.iter().any(|idle| idle == directory)
            || directory.file_name().is_some_and(|name| name.to_string_lossy().contains("conmon"));
        let (tree, planned) = (self.tree, plan.wider.get(directory));
        if directory == self.directory || is_idle || (planned.is_none() && tree.is_partition(directory)) {
            return None;
        }
        let common =
            &planned.cloned().unwrap_or_else(|| tree.configured(directory, Resource::Cpus)) & from_above;
        let effective = if common.is_empty() { from_above } else { &common };
        let own = neighbours.owners.iter().filter(|(owner, _)| directory.starts_with(owner));
        let had = tree.effective(directory, Resource::Cpus);
        let gained =
            &(effective & &neighbours.exclusive) - &CpuSet::union_of(own.map(|(_, cpus)| cpus).chain([&had]));
        if !gained.is_empty() && tree.has_threads(directory) {
            return Some((directory.to_owned(), gained));
        }
        tree.children(directory).iter().find_map(|child| self.newcomer(child, effective, context))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each cgroup's path, its `cpuset.cpus`, and letters for having threads and for being a partition.
    struct Tree(Vec<(&'static str, &'static str, &'static str)>);

    impl Tree {
        fn has(&self, directory: &Path, letter: char) -> bool {
            self.0.iter().any(|(path, _, traits)| Path::new(path) == directory && traits.contains(letter))
        }

        fn plan(&self) -> Result<Plan, String> {
            let (directory, needed) = (Path::new("/pods/owner"), &"2-3".parse().unwrap());
            let neighbours = || Neighbours { exclusive: "2-3".parse().unwrap(), ..Neighbours::default() };
            Widening { tree: self, directory, resource: Resource::Cpus, needed }.plan(neighbours)
        }
    }

    impl CgroupTree for Tree {
        fn root(&self) -> &Path {
            Path::new("/")
        }

        fn path_at(&self, directory: &Path) -> CgroupPath {
            directory.to_str().unwrap().into()
        }

        fn children(&self, directory: &Path) -> Vec<PathBuf> {
            let all = self.0.iter().map(|(path, ..)| PathBuf::from(path));
            all.filter(|path| path.parent() == Some(directory)).collect()
        }

        fn configured(&self, directory: &Path, _: Resource) -> CpuSet {
            let found = self.0.iter().find(|(path, ..)| Path::new(path) == directory);
            found.map_or("", |(_, cpus, _)| cpus).parse().unwrap()
        }

        fn effective(&self, directory: &Path, resource: Resource) -> CpuSet {
            let own = self.configured(directory, resource);
            let Some(parent) = directory.parent() else {
                let taken = self.0.iter().filter(|(.., traits)| traits.contains('p'));
                return taken
                    .fold("0-3".parse().unwrap(), |left, (_, cpus, _)| &left - &cpus.parse().unwrap());
            };
            let above = self.effective(parent, resource);
            match &own & &above {
                _ if self.is_partition(directory) => own,
                common if common.is_empty() => above,
                common => common,
            }
        }

        fn is_partition(&self, directory: &Path) -> bool {
            self.has(directory, 'p')
        }

        fn has_threads(&self, directory: &Path) -> bool {
            self.has(directory, 't')
        }

        fn is_populated(&self, directory: &Path) -> bool {
            self.has(directory, 't')
        }
    }

    #[test]
    fn a_parent_is_widened_unless_that_lets_a_neighbour_in() {
        let beside =
            |cpus| Tree(vec![("/pods", "0-1", ""), ("/pods/owner", "2-3", "t"), ("/pods/s", cpus, "t")]);
        let wider = [("/pods".into(), "0-3".parse().unwrap())].into();
        assert_eq!(beside("0-1").plan(), Ok(Plan { wider, dissolved: Vec::new() }));
        assert_eq!(
            beside("").plan().unwrap_err(),
            "widening /pods would let /pods/s onto the exclusive CPUs 2-3"
        );
    }

    #[test]
    fn only_an_empty_partition_is_dissolved() {
        let beside =
            |traits| Tree(vec![("/pods", "", ""), ("/pods/owner", "2-3", "t"), ("/thief", "3", traits)]);
        assert_eq!(beside("p").plan(), Ok(Plan { dissolved: vec!["/thief".into()], ..Plan::default() }));
        assert!(beside("pt").plan().unwrap_err().starts_with("the partition /thief has processes"));
        assert_eq!(beside("t").plan(), Ok(Plan::default()));
    }
}
