//! Showing the kernel what the ledger's paths lead to, so that it can look for itself before it refuses.

use std::os::fd::AsRawFd;
use std::path::Path;
use std::{fs, io};

use allocguard_abi::witness::{END, MAX_WITNESSES};
use anyhow::{Context, Result, ensure};
use aya::Ebpf;
use aya::programs::{RawTracePoint, RawTracePointRunOptions, TestRun};
use nix::fcntl::{OFlag, open};
use nix::sys::stat::Mode;

use super::Policy;
use super::programs::summarise;
use crate::host::route::{Routes, Step};

const PROGRAM: &str = "ledger_witnessed";

pub struct Witnesses(RawTracePoint);

impl Witnesses {
    pub(super) fn load(ebpf: &mut Ebpf) -> Result<Self> {
        let program: &mut RawTracePoint = ebpf.program_mut(PROGRAM).context("no such program")?.try_into()?;
        program.load().map_err(summarise)?;
        Ok(Self(RawTracePoint::from_program_info(program.info()?, PROGRAM.into())?))
    }

    fn run(&self, slot: usize, descriptor: u64, covers_content: bool) -> Result<()> {
        let mut options = RawTracePointRunOptions::new();
        options.args[..3].copy_from_slice(&[slot as u64, descriptor, covers_content.into()]);
        Ok(self.0.test_run(options).map(drop)?)
    }

    /// Whatever differs from the last time makes the policy stale.
    pub fn show(&self, steps: &[Step]) -> Result<()> {
        ensure!(steps.len() < MAX_WITNESSES as usize, "its paths have {MAX_WITNESSES} steps or more");
        for (slot, step) in steps.iter().enumerate() {
            let flags = OFlag::O_PATH | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
            let file = open(&step.path, flags, Mode::empty())?;
            // The path was followed a moment ago, and the next steps rest on what it led to then.
            ensure!(step.is(&nix::sys::stat::fstat(&file)?), "{} has just changed", step.path.display());
            self.run(slot, file.as_raw_fd().try_into()?, step.holds_content)?;
        }
        self.run(steps.len(), END, false)
    }

    /// Makes a file at `path`, and sees that an edit and a deletion are noticed.
    pub(super) fn try_on(&self, path: &Path, policy: &Policy) -> Result<()> {
        fs::write(path, "a")?;
        let changes: [fn(&Path) -> io::Result<()>; 2] =
            [|path| fs::write(path, "ab"), |path| fs::remove_file(path)];
        let is_noticed = |change: &fn(&Path) -> io::Result<()>| {
            let mut routes = Routes::default();
            routes.follow(path);
            self.show(&Vec::from_iter(routes.steps().cloned()))?;
            anyhow::Ok(self.hold(policy) && change(path).is_ok() && !self.hold(policy))
        };
        let outcomes: Result<Vec<_>> = changes.iter().map(is_noticed).collect();
        self.show(&[])?;
        ensure!(outcomes? == [true; 2], "the kernel did not find a file changed");
        Ok(())
    }

    /// If they do not, the policy is stale from now on.
    pub fn hold(&self, policy: &Policy) -> bool {
        let before = policy.generation();
        self.run(MAX_WITNESSES as usize, END, false).is_ok() && policy.generation() == before
    }
}
