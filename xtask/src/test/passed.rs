//! What has passed on the present sources, so that a run of hours can be resumed.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use anyhow::Result;

use crate::shell::{Run, keyed, program, sha256, target_dir, workspace};

const SCENARIOS: &str = "tests/src/scenarios/";
/// No scenario runs any of this code.
const BENCHMARK: [&str; 2] = ["tests/src/bench/", "xtask/src/bench/"];
const SHORT_DIGEST: usize = 12;

pub struct Passed {
    /// Each title with the key of its inputs in front.
    earlier: BTreeSet<String>,
    file: File,
    sources: Sources,
    is_full: bool,
}

/// Digests of the files.
struct Sources {
    all: String,
    /// Of those on which any scenario may depend.
    common: String,
    /// By module path, of each file of scenarios that offers nothing to the others.
    own: BTreeMap<String, String>,
}

/// The module of a file of scenarios.
fn module_of(name: &str) -> Option<String> {
    let path = name.strip_prefix(SCENARIOS)?.strip_suffix(".rs")?;
    (!path.ends_with("mod")).then(|| path.replace('/', "::"))
}

impl Sources {
    fn read(root: &Path) -> Result<Self> {
        let mut git = program("git");
        let names =
            git.args(["ls-files", "-z", "--cached", "--others", "--exclude-standard"]).current_dir(root);
        // A run writes that page itself.
        let names = names.arg(format!(":!{}", super::support::PAGE)).read_text()?;
        let (mut digests, mut own, mut inclusions) = (BTreeMap::new(), BTreeMap::new(), String::new());
        for name in names.split('\0') {
            // Git still lists a file that has been deleted.
            let Ok(bytes) = fs::read(root.join(name)) else { continue };
            digests.insert(name, sha256(&bytes));
            if name.ends_with(".rs") {
                let code = String::from_utf8(bytes)?;
                inclusions.extend(code.lines().filter(|line| line.contains("include_str!")));
                let offers = code.lines().any(|line| line.starts_with("pub"));
                if let Some(module) = module_of(name).filter(|_| !offers) {
                    own.insert(module, digests[name].clone());
                }
            }
        }
        let all = keyed("all", &digests);
        digests.retain(|name, _| {
            let is_page = name.ends_with(".md") || name.ends_with(".svg");
            (!is_page || inclusions.contains(name))
                && !BENCHMARK.iter().any(|folder| name.starts_with(folder))
                && !module_of(name).is_some_and(|module| own.contains_key(&module))
        });
        Ok(Self { all, common: sha256(format!("{digests:?}"))[..SHORT_DIGEST].to_owned(), own })
    }
}

impl Passed {
    /// Without `resumes`, what passes is noted and nothing is left out.
    pub fn open(is_full: bool, resumes: bool) -> Result<Self> {
        Self::open_in(&target_dir().join("passed"), workspace(), is_full, resumes)
    }

    fn open_in(folder: &Path, root: &Path, is_full: bool, resumes: bool) -> Result<Self> {
        let sources = Sources::read(root)?;
        let path = folder.join(&sources.common);
        fs::create_dir_all(folder)?;
        let file = File::options().create(true).append(true).open(&path)?;
        let mut earlier = BTreeSet::new();
        for line in fs::read_to_string(path)?.lines().filter(|_| resumes) {
            match line.split_once(' ') {
                Some(("true", entry)) => earlier.insert(entry.to_owned()),
                other => earlier.remove(other.unwrap_or_default().1),
            };
        }
        Ok(Self { earlier, file, sources, is_full })
    }

    /// A scenario's title begins with its module. The checks read every file, and do more in a full run.
    fn entry(&self, title: &str) -> String {
        let Sources { all, own, .. } = &self.sources;
        let inputs = title.rsplit_once("::").map_or(Some(all), |(module, _)| own.get(module));
        format!("{} {title}", keyed("run", (self.is_full, inputs)))
    }

    /// A digest of all that scenarios have in common: the agent, the harness and the lab.
    pub fn sources(&self) -> &str {
        &self.sources.common
    }

    pub fn has(&self, title: &str) -> bool {
        self.earlier.contains(&self.entry(title))
    }

    pub fn note(&self, title: &str, is_ok: bool) -> Result<()> {
        Ok((&self.file).write_all(format!("{is_ok} {}\n", self.entry(title)).as_bytes())?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn repository() -> [tempfile::TempDir; 2] {
        let folders = [(); 2].map(|()| tempfile::tempdir().unwrap());
        program("git").args(["init", "--quiet"]).arg(folders[1].path()).run().unwrap();
        folders
    }

    #[test]
    fn only_the_last_result_of_the_same_kind_of_run_counts() {
        let [folder, root] = repository();
        let open = |is_full, resumes| Passed::open_in(folder.path(), root.path(), is_full, resumes).unwrap();
        for (title, is_ok) in [("a [x]", true), ("b [x]", true), ("b [x]", false)] {
            open(true, false).note(title, is_ok).unwrap();
        }
        assert!(open(true, true).has("a [x]") && !open(true, true).has("b [x]"));
        assert!(!open(true, false).has("a [x]") && !open(false, true).has("a [x]"));
    }

    #[test]
    fn a_change_voids_whatever_may_depend_on_it() {
        let [folder, root] = repository();
        let titles = ["the checks", "node::a::one [x]", "node::b::two [x]"];
        let open = || Passed::open_in(folder.path(), root.path(), true, true).unwrap();
        for (file, text, expected) in [
            ("tests/src/scenarios/node/a.rs", "fn one() {}", [false, false, true]),
            ("tests/src/scenarios/node/a.rs", "pub(super) fn one() {}", [false; 3]),
            ("tests/src/scenarios/node/mod.rs", "mod a;", [false; 3]),
            ("page.md", "Words", [false, true, true]),
            ("picture.svg", "<svg/>", [false, true, true]),
            ("tests/src/bench/noise.rs", "pub fn run() {}", [false, true, true]),
            ("tests/src/harness/bench.rs", "pub struct Bench;", [false; 3]),
            ("main.rs", r#"include_str!("page.md")"#, [false; 3]),
            ("page.md", "Other words", [false; 3]),
        ] {
            titles.iter().for_each(|title| open().note(title, true).unwrap());
            fs::create_dir_all(root.path().join(file).parent().unwrap()).unwrap();
            fs::write(root.path().join(file), text).unwrap();
            assert_eq!(titles.map(|title| open().has(title)), expected, "{file}: {text}");
        }
    }
}
