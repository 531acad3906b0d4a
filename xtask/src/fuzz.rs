//! `cargo xtask fuzz`: the parsers' property tests, for longer and from a new seed.

use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::Result;

use crate::lab::guest_cargo;
use crate::setup;
use crate::shell::{Run, step};

#[derive(clap::Args)]
pub struct Options {
    /// Only the parsers whose tests are named `fuzz_` and then this
    #[arg(default_value = "")]
    parser: String,
    /// How many inputs each parser gets
    #[arg(long, default_value_t = 100_000)]
    cases: u32,
    /// Repeat the run that printed this seed
    #[arg(long)]
    seed: Option<u64>,
}

pub fn run(options: &Options) -> Result<()> {
    setup::run()?;
    let seed = options.seed.unwrap_or(SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs());
    step(format!("Fuzzing with --seed {seed}"));
    guest_cargo("test")
        .args(["--bins", &format!("::fuzz_{}", options.parser)])
        .envs([("PROPTEST_CASES", options.cases.to_string()), ("PROPTEST_RNG_SEED", seed.to_string())])
        .run()
}
