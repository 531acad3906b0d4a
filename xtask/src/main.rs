//! `cargo xtask`: everything that a developer or CI does besides a plain build.

mod archive;
mod bench;
mod build_ebpf;
mod demo;
mod dist;
mod fuzz;
mod lab;
mod packages;
mod picture;
mod setup;
mod shell;
mod test;

use std::process::ExitCode;

use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Install what a build needs
    Setup,
    /// Build the kernel programs alone
    BuildEbpf,
    /// Boot a throwaway node and show faults being reported, then refused
    Demo(demo::Options),
    /// Check format and lints, then run the unit tests and the guest scenarios
    Test(test::Options),
    /// Build the binary, the image, the packages and the chart into target/dist
    Dist(dist::Options),
    /// Make the plain manifests from the chart
    Manifests,
    /// Count the instructions that allocguard and its peers take, and check the targets
    Bench(bench::Options),
    /// Fuzz each parser for a time, guided by coverage
    Fuzz(fuzz::Options),
    /// Make the README's picture of `allocguard status`, from a run in the node guest
    Picture,
}

fn main() -> ExitCode {
    let result = match Task::parse() {
        Task::Setup => setup::run(),
        Task::BuildEbpf => build_ebpf::run(),
        Task::Demo(options) => demo::run(&options),
        Task::Dist(options) => dist::run(&options),
        Task::Manifests => dist::chart::write_manifests(),
        Task::Bench(options) => bench::run(&options),
        Task::Fuzz(options) => fuzz::run(&options),
        Task::Picture => picture::run(),
        Task::Test(options) => test::run(&options),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
