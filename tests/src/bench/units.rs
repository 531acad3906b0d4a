//! Telling systemd of a repair. This runs on the node's disk, where nothing but systemd has been started.

use std::fs;

use super::counting::{pass, run_by};
use super::report;
use crate::harness::{Agent, sh};

const UNITS: u64 = 20;
/// `/proc` counts in hundredths of a second.
const TICK: u64 = 10_000_000;

fn set_each(cpus: &str) {
    for number in 0..UNITS {
        sh(&format!("systemctl set-property --runtime u{number} AllowedCPUs={cpus}"));
        pass(300);
    }
}

/// With the children that it has waited for.
fn run_with_children(pid: u32) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    let ticks = status.split(' ').skip(15).take(2).map(|field| field.parse::<u64>().unwrap());
    run_by(&[pid]) + TICK * ticks.sum::<u64>()
}

pub fn tell_systemd() {
    let mut ledger = "[[workload]]\nunit = 'owner.service'\ncpus = '2-3'\n".to_owned();
    sh("systemd-run --unit owner -p AllowedCPUs=2-3 sleep inf");
    for number in 0..UNITS {
        sh(&format!("systemd-run --unit u{number} -p AllowedCPUs=0-1 sleep inf"));
        ledger += &format!("[[workload]]\nunit = 'u{number}.service'\n");
    }
    fs::write("/run/ledger.toml", ledger).unwrap();

    let before = run_by(&[1]);
    set_each("0-3");
    let faults_alone = run_by(&[1]) - before;
    set_each("0-1");

    let agent = Agent::start("--mode repair --action-limit 10000 --ledger /run/ledger.toml");
    agent.catch_up();
    let total = || run_by(&[1]) + run_with_children(agent.pid());
    let before = total();
    set_each("0-3");
    let cost = total() - before - faults_alone;
    let stored = sh("systemctl show --value --property AllowedCPUs 'u[0-9]*.service'");
    assert_eq!(stored.split_whitespace().collect::<Vec<_>>(), ["0-1"; UNITS as usize]);
    report("systemd", "allocguard", cost / UNITS);
}
