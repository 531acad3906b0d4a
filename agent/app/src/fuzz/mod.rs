//! Feeding a parser damaged copies of good input. `cargo xtask fuzz` runs the same tests under libFuzzer.

#[cfg(feature = "guided-fuzzing")]
mod guided;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, TestRunner};

/// What parsers tend to trip over.
const TOKENS: [&str; 30] = [
    "",
    "\0",
    "\n",
    "\\\n",
    "\t",
    " ",
    "\"",
    "'",
    "-",
    ",",
    ":",
    "=",
    "/",
    "$",
    "${",
    "[",
    "{",
    "}",
    "*a",
    "null",
    "0",
    "-1",
    "8192",
    "4294967296",
    "18446744073709551615",
    "1e999",
    "Ei",
    "é",
    "\u{202e}",
    "\u{feff}",
];

#[derive(Clone, Debug)]
enum Edit {
    Byte(u8),
    /// Takes the place of so many bytes.
    Token(&'static str, usize),
    /// Inserts so many bytes from elsewhere.
    Copy(Index, usize),
    CutOff,
}

fn apply(bytes: &mut Vec<u8>, (place, edit): (Index, Edit)) {
    let at = place.index(bytes.len() + 1);
    let (removed, added) = match edit {
        Edit::Byte(byte) => (1, vec![byte]),
        Edit::Token(token, length) => (length, token.into()),
        Edit::Copy(from, length) => {
            (0, bytes.iter().skip(from.index(bytes.len() + 1)).take(length).copied().collect())
        }
        Edit::CutOff => (bytes.len(), Vec::new()),
    };
    bytes.splice(at..bytes.len().min(at + removed), added);
}

/// `accepts` must not panic, and must accept the `samples` themselves, or else little of it would be reached.
pub fn bytes(samples: &[&[u8]], accepts: impl Fn(&[u8]) -> bool) {
    samples.iter().for_each(|sample| assert!(accepts(sample), "{}", sample.escape_ascii()));
    #[cfg(feature = "guided-fuzzing")]
    guided::run(samples, &accepts);
    let edit = prop_oneof![
        4 => any::<u8>().prop_map(Edit::Byte),
        8 => (select(&TOKENS[..]), 0..6_usize).prop_map(|(token, length)| Edit::Token(token, length)),
        3 => (any::<Index>(), 1..60_usize).prop_map(|(from, length)| Edit::Copy(from, length)),
        1 => Just(Edit::CutOff),
    ];
    let samples = select(samples.iter().map(|sample| sample.to_vec()).collect::<Vec<_>>());
    let damaged = (samples, vec((any::<Index>(), edit), 1..5)).prop_map(|(mut bytes, edits)| {
        edits.into_iter().for_each(|edit| apply(&mut bytes, edit));
        bytes
    });
    let result =
        TestRunner::new(Config { failure_persistence: None, ..Config::default() }).run(&damaged, |bytes| {
            accepts(&bytes);
            Ok(())
        });
    if let Err(proptest::test_runner::TestError::Fail(why, input)) = &result {
        eprintln!("{why}, with this input:\n{}", input.escape_ascii());
    }
    assert!(result.is_ok());
}

pub fn text(samples: &[&str], accepts: impl Fn(&str) -> bool) {
    let samples: Vec<_> = samples.iter().map(|sample| sample.as_bytes()).collect();
    bytes(&samples, |bytes| accepts(&String::from_utf8_lossy(bytes)));
}

#[test]
fn fuzz_cpu_lists() {
    use allocguard_core::model::CpuSet;
    text(&["0-3,8,10-8191", "1 2 4-5\n"], |text| {
        text.parse::<CpuSet>().inspect(|set| assert_eq!(set.to_string().parse().as_ref(), Ok(set))).is_ok()
    });
}

#[test]
fn fuzz_cpu_lists_as_the_kernel_program_reads_them() {
    use allocguard_abi::cpulist::Parser;
    bytes(&[b"0-7:1/2,N", b" all", b"1000-1023,5\n"], |text| {
        Parser::run(text, 1024, &bytemuck::Zeroable::zeroed()).is_some()
    });
}

#[test]
fn fuzz_quantities() {
    text(&["1500m", "12.5Gi", "3e3"], |text| text.parse::<allocguard_core::model::Quantity>().is_ok());
}

#[test]
#[should_panic = "result.is_ok()"]
fn a_parser_that_panics_is_found() {
    text(&["key=value"], |text| !text[..9].is_empty());
}
