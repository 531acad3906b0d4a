//! `cargo xtask fuzz`: each parser's test under libFuzzer, which follows the coverage of allocguard's own code.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use anyhow::{Result, ensure};

use crate::packages::host;
use crate::setup;
use crate::shell::{Run, cargo, step, target_dir};

/// Cargo gives this the workspace's crates alone, so the dependencies get no counters.
const COMPILER: &str = r#"#!/bin/sh
case $CARGO_CRATE_NAME in allocguard | allocguard_core | allocguard_abi)
    sancov=-Cllvm-args=-sanitizer-coverage
    exec "$@" -Copt-level=1 -Clto=off -Cpasses=sancov-module \
        $sancov-level=4 $sancov-inline-8bit-counters $sancov-pc-table $sancov-trace-compares
esac
exec "$@"
"#;

#[derive(clap::Args)]
pub struct Options {
    /// Only the parsers whose tests are named `fuzz_` and then this
    #[arg(default_value = "")]
    parser: String,
    /// How long each parser is fuzzed
    #[arg(long, default_value_t = 30, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
}

pub fn run(options: &Options) -> Result<()> {
    setup::run()?;
    host::require(host::FUZZING)?;
    let folder = target_dir().join("fuzz");
    let compiler = folder.join("rustc");
    fs::create_dir_all(&folder)?;
    fs::write(&compiler, COMPILER)?;
    fs::set_permissions(&compiler, Permissions::from_mode(0o755))?;
    let tests = |arguments: &[&str]| {
        let mut cargo = cargo();
        cargo.args([
            "test",
            "--locked",
            "--quiet",
            "--package=allocguard",
            "--bins",
            "--features=guided-fuzzing",
        ]);
        cargo.arg("--").args(arguments).env("RUSTC_WORKSPACE_WRAPPER", &compiler);
        cargo
    };
    step("Building the parsers' tests with libFuzzer");
    let listing = tests(&["--list", &format!("::fuzz_{}", options.parser)]).read_text()?;
    let names: Vec<_> = listing.lines().filter_map(|line| line.strip_suffix(": test")).collect();
    ensure!(!names.is_empty(), "no parser matches");
    let mut failures = 0;
    for name in names {
        let corpus = folder.join(name.replace("::", "-"));
        let output = tests(&["--exact", "--no-capture", name])
            .env("FUZZ_CORPUS", &corpus)
            .env("FUZZ_SECONDS", options.seconds.to_string())
            .output()?;
        let log = String::from_utf8_lossy(&output.stderr);
        match log.lines().find(|line| line.contains("DONE")).filter(|_| output.status.success()) {
            Some(summary) => println!("ok     {name} {summary}"),
            None => {
                println!("FAILED {name}\n{log}");
                failures += 1;
            }
        }
    }
    ensure!(failures == 0, "{failures} parsers failed; their inputs are in {}", folder.display());
    Ok(())
}
