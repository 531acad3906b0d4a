//! allocguard: all the I/O around the engine in `allocguard-core`.

#![warn(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

mod audit;
mod authorities;
mod cli;
mod clients;
mod daemon;
mod fleet;
#[cfg(test)]
mod fuzz;
mod host;
mod kernel;
mod memory;
mod monitor;
mod repair;
mod scan;
mod settings;
mod starts;
mod text;
mod workloads;

fn main() -> std::process::ExitCode {
    cli::main()
}
