//! Where Nomad's versions put their tasks, in the hierarchy that has the cpuset controller.
//!
//! | | cgroup v2, below `nomad.slice` | cgroup v1, below `nomad` |
//! |---|---|---|
//! | Since 1.7 | `share.slice/A.T.scope`, `reserve.slice/A.T.scope` | `share`, `reserve/A.T` |
//! | Before | `A.T.scope` | `shared`, `reserved/A-T` |

use allocguard_core::model::{Holder, Role};

use crate::authorities::bundle::container_id;

const PARENTS: [&str; 2] = ["/nomad.slice", "/nomad"];
/// Each pool's cgroup, and the one beside it that has all reserved cores.
const PARTITIONS: [(&str, &str); 3] =
    [("share.slice", "reserve.slice"), ("share", "reserve"), ("shared", "reserved")];
const UUID_LEN: usize = 36;

#[derive(Debug, PartialEq)]
pub enum Place<'a> {
    /// A pool's cgroup, with the path of the cgroup that has the reserved cores.
    Pool(String),
    Task(Holder, Role),
    /// One of Docker's, with its id. Only its content says whether it is Nomad's.
    Container(&'a str, Role),
}

fn holder(name: &str) -> Option<Holder> {
    let (id, task) = name.split_at_checked(UUID_LEN)?;
    let is_uuid = id.split('-').map(str::len).eq([8, 4, 4, 4, 12]);
    is_uuid.then_some(Holder::new(id, task.strip_prefix(['.', '-'])?))
}

/// Whether this is a pool or a task in one of the usual layouts. A parent of another name still has a pool of the usual one.
pub fn may_be_nomads(path: &str) -> bool {
    let mut names = path.split('/').skip(1).take(2);
    names.any(|name| {
        PARTITIONS.iter().any(|(pool, _)| *pool == name) || PARENTS.iter().any(|parent| parent[1..] == *name)
    })
}

/// `own_parent` is the client's `cgroup_parent`.
pub fn place<'a>(path: &'a str, own_parent: Option<&str>) -> Option<Place<'a>> {
    // Other runtimes' drivers place their containers in ways of their own.
    let is_dockers = |name: &&str| name.starts_with("docker-") || !name.contains('-');
    let mut parents = own_parent.into_iter().chain(PARENTS);
    let Some((parent, below)) =
        parents.find_map(|parent| Some((parent, path.strip_prefix(parent)?.strip_prefix('/')?)))
    else {
        // A container inside a container is the outer one's business.
        let (above, leaf) = path.rsplit_once('/')?;
        let is_nested = above.split('/').any(|name| container_id(name).is_some());
        return container_id(leaf)
            .filter(|_| !is_nested && is_dockers(&leaf))
            .map(|id| Place::Container(id, Role::Ordinary));
    };
    let scope = |name: &str| holder(name.strip_suffix(".scope")?);
    match below.split('/').collect::<Vec<_>>()[..] {
        [name] if let Some((_, reserve)) = PARTITIONS.iter().find(|(pool, _)| *pool == name) => {
            Some(Place::Pool(format!("{parent}/{reserve}")))
        }
        [name] if let Some(holder) = scope(name) => Some(Place::Task(holder, Role::AlsoOnPool)),
        [name] if is_dockers(&name) => Some(Place::Container(container_id(name)?, Role::AlsoOnPool)),
        ["share.slice", name] => Some(Place::Task(scope(name)?, Role::InPool)),
        ["reserve.slice", name] => Some(Place::Task(scope(name)?, Role::Ordinary)),
        ["reserve" | "reserved", name] => Some(Place::Task(holder(name)?, Role::Ordinary)),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ID: &str = "0afb22f9-fc1e-a2bf-e07d-3ff543c74f6f";

    #[test]
    fn a_task_is_found_in_each_layout_whatever_its_name() {
        for (path, role) in [
            ("/nomad.slice/share.slice/A.db.v-2.scope", Role::InPool),
            ("/nomad.slice/reserve.slice/A.db.v-2.scope", Role::Ordinary),
            ("/nomad.slice/A.db.v-2.scope", Role::AlsoOnPool),
            ("/own/parent/A.db.v-2.scope", Role::AlsoOnPool),
            ("/nomad/reserve/A.db.v-2", Role::Ordinary),
            ("/nomad/reserved/A-db.v-2", Role::Ordinary),
        ] {
            let found = Some(Place::Task(Holder::new(ID, "db.v-2"), role));
            assert_eq!(place(&path.replace('A', ID), Some("/own/parent")), found, "{path}");
        }
        assert_eq!(place("/nomad/shared", None), Some(Place::Pool("/nomad/reserved".into())));
    }

    #[test]
    fn fuzz_nomads_cgroups() {
        let paths =
            ["/nomad.slice/share.slice/A.db.scope", "/nomad/reserved/A-db"].map(|path| path.replace('A', ID));
        crate::fuzz::text(&[&paths[0], &paths[1]], |path| place(path, Some("/own")).is_some());
    }

    #[test]
    fn containers_are_found_under_either_driver_and_nothing_nested_is() {
        let id = "0a".repeat(32);
        for (path, role) in [
            ("/system.slice/docker-C.scope", Some(Role::Ordinary)),
            ("/docker/C", Some(Role::Ordinary)),
            ("/nomad.slice/docker-C.scope", Some(Role::AlsoOnPool)),
            ("/nomad.slice/libpod-C.scope", None),
            ("/docker/C/docker/C", None),
            ("/docker/C/nomad.slice/share.slice", None),
            ("/nomad.slice/share.slice/A.t.scope/docker/C", None),
            ("/nomad.slice/reserve.slice", None),
            ("/other/shared", None),
        ] {
            let path = path.replace('A', ID).replace('C', &id);
            assert_eq!(place(&path, None), role.map(|role| Place::Container(&id, role)), "{path}");
        }
    }
}
