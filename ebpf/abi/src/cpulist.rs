//! The kernel's CPU list syntax, as `lib/bitmap-str.c` reads it: `0-3,8`, `0 3`, `0-7:1/2`, `N`, `all`.
//!
//! The parser is a state machine with no loop of its own. The verifier then checks one [`Parser::step`]
//! once, however long the list is.

use bytemuck::{Pod, Zeroable};

pub const MAX_CPUS: u32 = 8192;
pub const WORDS: usize = MAX_CPUS as usize / 64;
/// Longer values are not judged in the kernel. A power of two.
pub const MAX_TEXT: usize = 4096;
/// After this many steps a value counts as unreadable.
pub const MAX_STEPS: u32 = 32768;

pub type Bitmap = [u64; WORDS];

/// The value of the `MASKS` map: what is special about some members of a set.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, Pod, Zeroable)]
pub struct Masks {
    /// Exclusive, and in no shared pool lately.
    pub protected: Bitmap,
    /// Offline or shared on purpose, and so dropped from every value.
    pub ignored: Bitmap,
}

/// Indices of the `MASKS` map. The one for memory nodes stays empty.
pub const CPU_MASKS: u32 = 0;
pub const MEMORY_MASKS: u32 = 1;
/// For the CPUs of a rule that is lenient.
pub const LENIENT_CPU_MASKS: u32 = 2;
/// The most that a Linux kernel can be built for.
pub const MAX_MEMORY_NODES: u32 = 1024;

/// All that a policy needs to know about a set.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Summary {
    pub fingerprint: u64,
    pub touches_protected: bool,
}

/// The same for every spelling of a set, and 0 for the empty one.
pub fn fingerprint(words: &[u64]) -> u64 {
    words.iter().enumerate().fold(0, |sum, (index, word)| sum ^ mix(index as u64, *word))
}

#[inline(always)]
fn mix(index: u64, word: u64) -> u64 {
    let mut mixed = word.wrapping_mul(index.wrapping_mul(0x3c6e_f372_fe94_f82a) | 1);
    mixed = (mixed ^ mixed >> 31).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    mixed = (mixed ^ mixed >> 29).wrapping_mul(0xd6e8_feb8_6659_fd93);
    mixed ^ mixed >> 32
}

/// What the next step works on. A region is `first-last:used/group`.
mod phase {
    pub const GAP: u64 = 0;
    pub const FIRST: u64 = 1;
    pub const LAST: u64 = 2;
    pub const USED: u64 = 3;
    pub const GROUP: u64 = 4;
    pub const FILL: u64 = 5;
    pub const DONE: u64 = 6;
    pub const INVALID: u64 = 7;
}

/// How much of a number has been read.
mod number {
    pub const NOTHING: u64 = 0;
    pub const DIGITS: u64 = 1;
    pub const WHOLE: u64 = 2;
}

/// Start from all zeroes, and set `text`, `length` and `bits`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Parser {
    /// How many CPUs or memory nodes there can be.
    pub bits: u64,
    pub length: u64,
    /// Which of the masks the caller steps with.
    pub masks: u64,
    position: u64,
    phase: u64,
    phase_after_fill: u64,
    number: u64,
    number_state: u64,
    first: u64,
    last: u64,
    used: u64,
    group: u64,
    next_bit: u64,
    fingerprint: u64,
    protected_hits: u64,
    pub words: Bitmap,
    pub text: [u8; MAX_TEXT],
}

impl Parser {
    /// Parses `text` in one go, as the agent and the tests do.
    pub fn run(text: &[u8], bits: u32, masks: &Masks) -> Option<Self> {
        let mut parser = Self { bits: bits.into(), length: text.len() as u64, ..Self::zeroed() };
        parser.text.get_mut(..text.len())?.copy_from_slice(text);
        (0..MAX_STEPS).find(|_| !parser.step(masks))?;
        parser.summary().map(|_| parser)
    }

    /// The result, if the text has been read to its end and is valid.
    #[inline(always)]
    pub fn summary(&self) -> Option<Summary> {
        (self.phase == phase::DONE)
            .then_some(Summary { fingerprint: self.fingerprint, touches_protected: self.protected_hits != 0 })
    }

    /// Reads one character or fills one word. Returns whether there is more to do.
    #[inline(always)]
    pub fn step(&mut self, masks: &Masks) -> bool {
        self.phase = match self.phase {
            phase::GAP => self.find_region(),
            phase::FILL => self.fill(masks),
            phase::DONE | phase::INVALID => return false,
            _ => self.read_number(),
        };
        true
    }

    #[inline(always)]
    fn peek(&self, ahead: u64) -> u8 {
        let at = self.position.wrapping_add(ahead);
        if at < self.length { self.text[at as usize % MAX_TEXT] } else { 0 }
    }

    #[inline(always)]
    fn find_region(&mut self) -> u64 {
        let character = self.peek(0);
        if character == 0 {
            phase::DONE
        } else if is_separator(character) {
            self.position += 1;
            phase::GAP
        } else if character | 0x20 == b'a' && self.peek(1) | 0x20 == b'l' && self.peek(2) | 0x20 == b'l' {
            self.position += 3;
            self.first = 0;
            self.number = self.bits.wrapping_sub(1);
            self.number_state = number::WHOLE;
            phase::LAST
        } else {
            phase::FIRST
        }
    }

    #[inline(always)]
    fn read_number(&mut self) -> u64 {
        let character = self.peek(0);
        if character == b'N' && self.number_state == number::NOTHING {
            self.number = self.bits.wrapping_sub(1);
            self.number_state = number::WHOLE;
        } else if character.is_ascii_digit() && self.number_state != number::WHOLE {
            self.number = self.number * 10 + u64::from(character - b'0');
            self.number_state = number::DIGITS;
        } else if self.number_state == number::NOTHING {
            return phase::INVALID;
        } else {
            return self.end_number(character);
        }
        self.position += 1;
        if self.number > u32::MAX.into() { phase::INVALID } else { self.phase }
    }

    #[inline(always)]
    fn end_number(&mut self, following: u8) -> u64 {
        let number = self.number;
        self.number = 0;
        self.number_state = number::NOTHING;
        let (continuation, next_phase) = match self.phase {
            phase::FIRST => {
                (self.first, self.last) = (number, number);
                (b'-', phase::LAST)
            }
            phase::LAST => {
                self.last = number;
                (b':', phase::USED)
            }
            phase::USED => {
                self.used = number;
                (b'/', phase::GROUP)
            }
            _ => {
                self.group = number;
                return self.end_region(phase::GAP);
            }
        };
        if following == continuation {
            self.position += 1;
            return next_phase;
        }
        if next_phase == phase::GROUP || !(following == 0 || is_separator(following)) {
            return phase::INVALID;
        }
        (self.used, self.group) = (self.last + 1, self.last + 1);
        // The kernel ignores whatever follows a newline that directly ends a plain region.
        self.end_region(if following == b'\n' { phase::DONE } else { phase::GAP })
    }

    #[inline(always)]
    fn end_region(&mut self, afterwards: u64) -> u64 {
        if self.first > self.last || self.last >= self.bits || self.group == 0 || self.used > self.group {
            return phase::INVALID;
        }
        self.next_bit = self.first;
        self.phase_after_fill = afterwards;
        phase::FILL
    }

    #[inline(always)]
    fn fill(&mut self, masks: &Masks) -> u64 {
        if self.next_bit > self.last {
            return self.phase_after_fill;
        }
        let in_group = (self.next_bit - self.first).checked_rem(self.group).unwrap_or(0);
        if in_group >= self.used {
            self.next_bit += self.group - in_group;
            return phase::FILL;
        }
        let (index, shift) = (self.next_bit as usize / 64 % WORDS, self.next_bit % 64);
        let run = (self.used - in_group).min(self.last - self.next_bit + 1).min(64 - shift);
        let added = (u64::MAX >> ((64 - run) % 64) << shift) & !masks.ignored[index];
        let before = self.words[index];
        self.words[index] = before | added;
        self.fingerprint ^= mix(index as u64, before) ^ mix(index as u64, before | added);
        self.protected_hits |= added & masks.protected[index];
        self.next_bit += run;
        phase::FILL
    }
}

/// A comma, or what the kernel's `isspace` accepts.
#[inline(always)]
fn is_separator(character: u8) -> bool {
    character == b',' || character == b' ' || character == 0xa0 || character.wrapping_sub(b'\t') < 5
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    fn members(text: &str, bits: u32) -> Option<Vec<u32>> {
        let parser = Parser::run(text.as_bytes(), bits, &Masks::zeroed())?;
        assert_eq!(parser.fingerprint, fingerprint(&parser.words));
        Some((0..MAX_CPUS).filter(|bit| parser.words[*bit as usize / 64] >> (bit % 64) & 1 == 1).collect())
    }

    #[test]
    fn every_spelling() {
        let cases: [(&str, &[u32]); 13] = [
            ("", &[]),
            (" \n", &[]),
            ("0-2,5\n", &[0, 1, 2, 5]),
            ("0 3", &[0, 3]),
            (",3,,\t1,", &[1, 3]),
            ("007", &[7]),
            ("0-7:1/2", &[0, 2, 4, 6]),
            ("1-N:2/4", &[1, 2, 5, 6]),
            ("0-7:0/2", &[]),
            ("N", &[7]),
            ("ALL:1/4", &[0, 4]),
            ("1\n2", &[1]),
            ("1,\n2", &[1, 2]),
        ];
        for (text, expected) in cases {
            assert_eq!(members(text, 8).as_deref(), Some(expected), "{text:?}");
        }
    }

    #[test]
    fn what_the_kernel_rejects_is_unreadable() {
        for text in [
            "x",
            "3-1",
            "8",
            "1-",
            "-1",
            "1:1/2",
            "0-3:1",
            "0-3:3/2",
            "0-3:0/0",
            "N1",
            "all-3",
            "99999999999",
        ] {
            assert_eq!(members(text, 8), None, "{text:?}");
        }
    }

    #[test]
    fn the_longest_real_lists_fit_the_step_budget() {
        let every_other: Vec<u32> = (0..1600).step_by(2).collect();
        let text = every_other.iter().map(u32::to_string).collect::<Vec<_>>().join(",");
        assert_eq!(members(&text, 2048), Some(every_other));
        assert_eq!(members("all:1/2", MAX_CPUS).map(|cpus| cpus.len()), Some(4096));
    }

    #[test]
    fn protected_cpus_are_noticed() {
        let mut masks = Masks::zeroed();
        masks.protected[1] = 1 << 6;
        let touches = |text: &str| Parser::run(text.as_bytes(), 256, &masks)?.summary();
        assert!(touches("60-70").is_some_and(|value| value.touches_protected));
        assert!(touches("1-99:1/2").is_some_and(|value| !value.touches_protected));
    }

    #[test]
    fn ignored_cpus_do_not_change_the_fingerprint() {
        let mut masks = Masks::zeroed();
        masks.ignored[0] = 0b10;
        let summary = Parser::run(b"0-2", 8, &masks).and_then(|parser| parser.summary());
        assert_eq!(summary.map(|value| value.fingerprint), Some(fingerprint(&[0b101])));
    }

    #[test]
    fn small_sets_have_distinct_fingerprints() {
        let prints: BTreeSet<u64> =
            (0..256).flat_map(|low| (0..256).map(move |high| fingerprint(&[low, high]))).collect();
        assert_eq!(prints.len(), 256 * 256);
    }

    proptest! {
        #[test]
        fn regions_give_the_set_that_they_describe(
            regions in prop::collection::vec((0..2000u32, 0..48u32, 0..70u32, 0..70u32, any::<bool>()), 0..20),
            separator in "[, \t]{1,3}",
        ) {
            let (mut spelt, mut expected) = (Vec::new(), BTreeSet::new());
            for (first, length, used, spare, strided) in regions {
                let (last, group) = (first + length, used + spare + 1);
                spelt.push(if strided { format!("{first}-{last}:{used}/{group}") } else { format!("{first}-{last}") });
                expected.extend((first..=last).filter(|cpu| !strided || (cpu - first) % group < used));
            }
            prop_assert_eq!(members(&spelt.join(&separator), 2048), Some(Vec::from_iter(expected)));
        }

        #[test]
        fn any_text_stays_within_the_machine(text in "[-0-9,:/ \nNal]{0,24}") {
            prop_assert!(members(&text, 100).unwrap_or_default().iter().all(|cpu| *cpu < 100));
        }
    }
}
