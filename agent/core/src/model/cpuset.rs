//! Sets of CPUs or of memory nodes.

use std::fmt;
use std::ops::{BitAnd, BitOr, Sub};
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// Which of a cgroup's two cpuset files.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Resource {
    Cpus,
    Mems,
}

impl Resource {
    pub const BOTH: [Self; 2] = [Self::Cpus, Self::Mems];

    pub fn file_name(self) -> &'static str {
        match self {
            Self::Cpus => "cpuset.cpus",
            Self::Mems => "cpuset.mems",
        }
    }
}

/// Cheap to clone, since many workloads share one pool. Never ends in a zero word, so that equal sets
/// compare equal.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct CpuSet(Arc<[u64]>);

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum CpuSetError {
    #[error("{0:?} is not a number or a range such as 2-5")]
    Syntax(String),
    #[error("the range {0}-{1} runs backwards")]
    Backwards(u32, u32),
    #[error("{0} is past the highest supported number, {max}", max = CpuSet::LIMIT - 1)]
    TooHigh(u64),
}

impl CpuSet {
    /// The most CPUs that a Linux kernel can be built for.
    pub const LIMIT: u32 = 8192;

    pub fn from_words(words: impl IntoIterator<Item = u64>) -> Self {
        let words: Vec<u64> = words.into_iter().collect();
        Self::from_fn(words.len(), |index| words[index])
    }

    /// Takes one allocation at most.
    fn from_fn(length: usize, word: impl Fn(usize) -> u64) -> Self {
        let last = (0..length).rfind(|index| word(*index) != 0);
        last.map_or_else(Self::default, |last| Self((0..last + 1).map(word).collect()))
    }

    pub fn from_members(members: impl IntoIterator<Item = u64>) -> Result<Self, CpuSetError> {
        let mut words = Vec::new();
        for member in members {
            insert(&mut words, within_limit(member)?);
        }
        Ok(Self::from_words(words))
    }

    /// Empty for a number past [`Self::LIMIT`].
    pub fn only(cpu: u32) -> Self {
        Self::from_members([cpu.into()]).unwrap_or_default()
    }

    pub fn contains(&self, cpu: u32) -> bool {
        self.word(cpu as usize / 64) >> (cpu % 64) & 1 == 1
    }

    pub fn words(&self) -> &[u64] {
        &self.0
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn len(&self) -> usize {
        self.0.iter().map(|word| word.count_ones() as usize).sum()
    }

    pub fn iter(&self) -> impl Iterator<Item = u32> + '_ {
        let occupied = (0u32..).zip(self.0.iter()).filter(|(_, word)| **word != 0);
        occupied.flat_map(|(index, word)| {
            let without_lowest = |rest: &u64| Some(rest & (rest - 1)).filter(|rest| *rest != 0);
            std::iter::successors(Some(*word), without_lowest)
                .map(move |rest| index * 64 + rest.trailing_zeros())
        })
    }

    pub fn last(&self) -> Option<u32> {
        Some((self.0.len() as u32).checked_sub(1)? * 64 + self.0.last()?.checked_ilog2()?)
    }

    /// The lowest number from `start` on that is a member, or that is none.
    fn next_from(&self, start: u32, is_member: bool) -> Option<u32> {
        (start / 64..=self.0.len() as u32).find_map(|index| {
            let word = if is_member { self.word(index as usize) } else { !self.word(index as usize) };
            let rest = word & (u64::MAX << start.saturating_sub(index * 64));
            (rest != 0).then(|| index * 64 + rest.trailing_zeros())
        })
    }

    /// The kernel's list form.
    pub fn list(&self) -> String {
        let (mut list, mut digits, mut end) = (String::with_capacity(16), itoa::Buffer::new(), 0);
        while let Some(first) = self.next_from(end, true) {
            if end > 0 {
                list.push(',');
            }
            list.push_str(digits.format(first));
            end = self.next_from(first, false).unwrap_or(Self::LIMIT);
            if end - first > 1 {
                list.push('-');
                list.push_str(digits.format(end - 1));
            }
        }
        list
    }

    pub fn intersects(&self, other: &Self) -> bool {
        self.0.iter().zip(other.0.iter()).any(|(left, right)| left & right != 0)
    }

    pub fn is_subset(&self, other: &Self) -> bool {
        self.0.iter().enumerate().all(|(index, word)| word & !other.word(index) == 0)
    }

    pub fn union_of<'a>(sets: impl IntoIterator<Item = &'a Self>) -> Self {
        let mut words = Vec::new();
        for set in sets {
            words.resize(words.len().max(set.0.len()), 0);
            words.iter_mut().zip(set.0.iter()).for_each(|(sum, word)| *sum |= word);
        }
        Self::from_words(words)
    }

    fn word(&self, index: usize) -> u64 {
        self.0.get(index).copied().unwrap_or(0)
    }
}

fn within_limit(member: u64) -> Result<u32, CpuSetError> {
    u32::try_from(member).ok().filter(|member| *member < CpuSet::LIMIT).ok_or(CpuSetError::TooHigh(member))
}

fn insert(words: &mut Vec<u64>, member: u32) {
    let index = member as usize / 64;
    words.resize(words.len().max(index + 1), 0);
    words[index] |= 1 << (member % 64);
}

impl BitOr for &CpuSet {
    type Output = CpuSet;

    fn bitor(self, other: Self) -> CpuSet {
        if other.is_subset(self) {
            return self.clone();
        }
        CpuSet::from_fn(self.0.len().max(other.0.len()), |index| self.word(index) | other.word(index))
    }
}

impl BitAnd for &CpuSet {
    type Output = CpuSet;

    fn bitand(self, other: Self) -> CpuSet {
        if self.is_subset(other) {
            return self.clone();
        }
        CpuSet::from_fn(self.0.len().min(other.0.len()), |index| self.word(index) & other.word(index))
    }
}

impl Sub for &CpuSet {
    type Output = CpuSet;

    #[expect(clippy::suspicious_arithmetic_impl, reason = "set difference")]
    fn sub(self, other: Self) -> CpuSet {
        if !self.intersects(other) {
            return self.clone();
        }
        CpuSet::from_fn(self.0.len(), |index| self.word(index) & !other.word(index))
    }
}

/// Reads lists as the kernel, the kubelet and systemd print them: `0-3,8` or `0-3 8`.
impl FromStr for CpuSet {
    type Err = CpuSetError;

    fn from_str(text: &str) -> Result<Self, CpuSetError> {
        let mut words = Vec::with_capacity(4);
        for region in text.split(|c: char| c == ',' || c.is_whitespace()).filter(|region| !region.is_empty())
        {
            let number = |digits: &str| {
                let number = digits.parse().ok().filter(|_| !digits.starts_with('+'));
                within_limit(number.ok_or_else(|| CpuSetError::Syntax(region.chars().take(40).collect()))?)
            };
            let (first, last) = region.split_once('-').unwrap_or((region, region));
            let (first, last) = (number(first)?, number(last)?);
            if first > last {
                return Err(CpuSetError::Backwards(first, last));
            }
            words.resize(words.len().max(last as usize / 64 + 1), 0);
            for index in first / 64..=last / 64 {
                let (low, high) = (first.max(index * 64) % 64, last.min(index * 64 + 63) % 64);
                words[index as usize] |= (u64::MAX << low) & (u64::MAX >> (63 - high));
            }
        }
        Ok(Self::from_fn(words.len(), |index| words[index]))
    }
}

impl fmt::Display for CpuSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.list())
    }
}

impl fmt::Debug for CpuSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{{{self}}}")
    }
}

impl Serialize for CpuSet {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// People also write a single CPU without quotes, or several as an array.
impl<'de> Deserialize<'de> for CpuSet {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Spellings;

        impl<'de> de::Visitor<'de> for Spellings {
            type Value = CpuSet;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a list such as \"0,4-7\"")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<CpuSet, E> {
                text.parse().map_err(E::custom)
            }

            fn visit_u64<E: de::Error>(self, member: u64) -> Result<CpuSet, E> {
                CpuSet::from_members([member]).map_err(E::custom)
            }

            fn visit_i64<E: de::Error>(self, member: i64) -> Result<CpuSet, E> {
                self.visit_str(&member.to_string())
            }

            fn visit_seq<A: de::SeqAccess<'de>>(self, mut parts: A) -> Result<CpuSet, A::Error> {
                let mut all = CpuSet::default();
                while let Some(part) = parts.next_element()? {
                    all = &all | &part;
                }
                Ok(all)
            }
        }

        deserializer.deserialize_any(Spellings)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    #[test]
    fn prints_in_the_kernels_form() {
        for (text, printed) in [
            ("", ""),
            ("3 0 1\n", "0-1,3"),
            ("13,4-12,0", "0,4-13"),
            ("60-130", "60-130"),
            ("60-127", "60-127"),
        ] {
            assert_eq!(text.parse::<CpuSet>().unwrap().to_string(), printed);
        }
    }

    #[test]
    fn bad_lists_name_the_cause() {
        let error = |text: &str| text.parse::<CpuSet>().unwrap_err();
        assert_eq!(error("1,x"), CpuSetError::Syntax("x".into()));
        assert_eq!(error("-1"), CpuSetError::Syntax("-1".into()));
        assert_eq!(error("5-2"), CpuSetError::Backwards(5, 2));
        assert_eq!(error("0-99999999999"), CpuSetError::TooHigh(99_999_999_999));
    }

    #[test]
    fn numbers_and_arrays_are_sets_too() {
        let read = |json| serde_json::from_str::<CpuSet>(json).unwrap().to_string();
        assert_eq!(read("3"), "3");
        assert_eq!(read(r#"[1, "4-5"]"#), "1,4-5");
    }

    proptest! {
        #[test]
        fn behaves_like_a_set(
            left in prop::collection::btree_set(0..200u64, 0..40),
            right in prop::collection::btree_set(0..200u64, 0..40),
        ) {
            let set = |members: &BTreeSet<u64>| CpuSet::from_members(members.iter().copied()).unwrap();
            prop_assert_eq!(&set(&left) | &set(&right), set(&(&left | &right)));
            prop_assert_eq!(&set(&left) & &set(&right), set(&(&left & &right)));
            prop_assert_eq!(&set(&left) - &set(&right), set(&(&left - &right)));
            prop_assert_eq!(set(&left).is_subset(&set(&right)), left.is_subset(&right));
            prop_assert_eq!(set(&left).last().map(u64::from), left.last().copied());
            prop_assert_eq!(set(&left).to_string().parse(), Ok(set(&left)));
        }
    }
}
