//! `cargo xtask demo`. The story itself is `tests/src/demo.rs`, which runs inside the node.

use std::time::Duration;

use anyhow::{Result, ensure};

use crate::lab::{self, Machine, Payload};
use crate::{setup, shell};

const LIMIT: Duration = Duration::from_secs(20 * 60);

#[derive(clap::Args)]
pub struct Options {
    /// Afterwards, leave this terminal in a root shell on the node
    #[arg(long)]
    shell: bool,
}

pub fn run(options: &Options) -> Result<()> {
    setup::run()?;
    lab::prepare()?;
    let payload = Payload::build()?;
    let mut guest = Machine::NODE.start(&payload)?;
    shell::step(format!("The node is up: {}", Machine::NODE));
    let passed = guest.run("scenarios demo", LIMIT, |line| println!("{line}"))?;
    ensure!(passed, "the demo failed\n{}", guest.logs());
    if options.shell {
        shell::step(
            "The pods are still running. Try `allocguard check` or `allocguard doctor`; `exit` ends the node",
        );
        guest.shell()?;
    }
    Ok(())
}
