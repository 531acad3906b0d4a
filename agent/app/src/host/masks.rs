//! CPU masks as the kernel spells them: groups of 32 bits in hexadecimal, the highest first.

use allocguard_core::model::CpuSet;
use itertools::Itertools;

use super::folder;

pub fn parse(text: &str) -> Option<CpuSet> {
    // A writer may leave the commas out.
    let groups = text.trim().rsplit(',').flat_map(|group| group.as_bytes().rchunks(8));
    let groups: Option<Vec<_>> =
        groups.map(|digits| u32::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()).collect();
    let word = |pair: &[u32]| pair.iter().rev().fold(0, |word, group| word << 32 | u64::from(*group));
    Some(CpuSet::from_words(groups?.chunks(2).map(word)))
}

pub fn read(path: &str) -> Option<CpuSet> {
    parse(&folder::read(path)?)
}

/// With no more groups than it needs, since the kernel refuses a mask that is longer than its own.
pub fn spell(cpus: &CpuSet) -> String {
    let group =
        |index: u32| cpus.words().get(index as usize / 2).map_or(0, |word| (word >> (index % 2 * 32)) as u32);
    (0..=cpus.last().unwrap_or(0) / 32).rev().map(|index| format!("{:x}", group(index))).join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn masks_go_both_ways() {
        for (list, mask) in [("0-1", "3"), ("", "0"), ("2,32", "1,4"), ("31,64-67", "f,0,80000000")] {
            let cpus: CpuSet = list.parse().unwrap();
            assert_eq!((parse(mask), spell(&cpus)), (Some(cpus), mask.to_owned()));
        }
        assert_eq!(parse("00000001,0000000C\n"), parse("10000000c"));
        assert_eq!(parse("x"), None);
    }
}
