//! `cargo xtask demo`. The story itself is `tests/src/demo.rs`, which runs inside the node.

use std::time::Duration;

use anyhow::{Result, bail, ensure};

use crate::lab::{self, Guest, Machine, Payload};
use crate::{setup, shell};

const LIMIT: Duration = Duration::from_secs(20 * 60);
/// After a failure and its cause, the logs begin with this line.
const LOGS: &str = "--- records ---";

#[derive(clap::Args)]
pub struct Options {
    /// Afterwards, leave this terminal in a root shell on the node
    #[arg(long)]
    shell: bool,
}

pub fn run(options: &Options) -> Result<()> {
    setup::run()?;
    lab::prepare()?;
    let payload = Machine::prepare_beside(&[&Machine::DEMO], Payload::for_the_demo)?;
    let mut log = String::new();
    let mut guest = show(&payload, &mut log).or_else(|error| {
        let (error, file) = (format!("{error:#}"), shell::target_dir().join("demo.log"));
        std::fs::write(&file, format!("{log}{error}\n"))?;
        bail!(
            "{}\nThe records and the node's logs are in {}",
            error.lines().next().unwrap_or_default(),
            file.display()
        )
    })?;
    if options.shell {
        shell::step(
            "The pods are still running. Try `allocguard check` or `allocguard doctor`; `exit` ends the node",
        );
        guest.shell()?;
    }
    Ok(())
}

/// Prints the story, and keeps all output in `log`.
fn show(payload: &Payload, log: &mut String) -> Result<Guest> {
    let mut guest = Machine::DEMO.start(payload)?;
    shell::step(format!("The node is up: {}", Machine::DEMO));
    let mut is_story = true;
    let passed = guest.run("scenarios demo", LIMIT, |line| {
        is_story &= line != LOGS;
        if is_story {
            println!("{line}");
        }
        log.extend([line, "\n"]);
    })?;
    ensure!(passed, "the demo failed, as said above\n{}", guest.logs());
    Ok(guest)
}
