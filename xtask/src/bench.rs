//! `cargo xtask bench`. The measuring is in `tests/src/bench.rs`, which runs inside the guest.

use std::time::Duration;

use anyhow::{Result, ensure};

use crate::lab::{self, Machine, Payload, Special};
use crate::setup;

const LIMIT: Duration = Duration::from_secs(15 * 60);

pub fn run() -> Result<()> {
    setup::run()?;
    lab::prepare()?;
    let payload = Payload::build()?;
    let mut guest = Machine { special: Some(Special::Counting), ..Machine::SMALL }.start(&payload)?;
    let passed = guest.run("scenarios bench", LIMIT, |line| println!("{line}"))?;
    ensure!(passed, "the benchmark failed, or a figure is over its limit\n{}", guest.logs());
    Ok(())
}
