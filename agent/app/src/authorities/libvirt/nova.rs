//! The CPUs that OpenStack Nova gives to one instance alone.

use allocguard_core::model::CpuSet;
use anyhow::{Result, bail};

use crate::authorities::secondary::{Saved, cpu_list};

/// A later one wins.
const FILES: [&str; 3] =
    ["/etc/nova/nova.conf", "/etc/nova/nova-compute.conf", "/etc/kolla/nova-compute/nova.conf"];

/// Those of the files that there are.
#[derive(Default)]
pub struct Nova(Vec<Saved<Option<CpuSet>>>);

/// `[compute] cpu_dedicated_set`, in which `^` takes CPUs out again.
fn parse(content: &str) -> Result<Option<CpuSet>> {
    let (mut section, mut list) = ("", "");
    for line in content.lines().map(str::trim) {
        if let Some(name) = line.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
            section = name;
        } else if let Some((key, value)) = line.split_once(['=', ':'])
            && section.eq_ignore_ascii_case("compute")
            && key.trim() == "cpu_dedicated_set"
        {
            list = value.trim().trim_matches(['"', '\'']);
        }
    }
    let (mut given, mut taken) = (CpuSet::default(), CpuSet::default());
    for part in list.split(',').map(|part| part.replace(' ', "")) {
        let (set, part) = part.strip_prefix('^').map_or((&mut given, &*part), |part| (&mut taken, part));
        *set = &*set | &cpu_list(part)?.unwrap_or_default();
    }
    Ok(Some(&given - &taken).filter(|cpus| !cpus.is_empty()))
}

impl Nova {
    pub fn refresh(&mut self) {
        if self.0.is_empty() || !self.is_current() {
            let present = FILES.into_iter().map(std::path::PathBuf::from).filter(|path| path.exists());
            self.0 = present.map(|path| Saved::read(path, parse)).collect();
        }
    }

    pub fn is_current(&self) -> bool {
        self.0.iter().all(Saved::is_current)
    }

    pub fn dedicated_cpus(&self) -> Result<Option<&CpuSet>> {
        if let Some(doubt) = self.0.iter().find_map(Saved::doubt) {
            bail!("{} cannot be used: {}", doubt.file, doubt.cause);
        }
        Ok(self.0.iter().rev().find_map(|file| file.value.as_ref()?.as_ref()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FILE: &str = "[DEFAULT]\r\ncpu_dedicated_set=0\r\n[compute]\r\n#cpu_dedicated_set = 1\r\ncpu_dedicated_set = \"^4, 2-6\"\r\n";

    #[test]
    fn only_the_compute_sections_value_counts() {
        assert_eq!(parse(FILE).unwrap(), "2-3,5-6".parse().ok());
        assert_eq!(parse("[compute]\ncpu_shared_set = 1\n").unwrap(), None);
        assert!(parse("[compute]\ncpu_dedicated_set = 2-x\n").is_err());
    }

    #[test]
    fn fuzz_novas_configuration() {
        crate::fuzz::text(&[FILE], |text| parse(text).is_ok());
    }
}
