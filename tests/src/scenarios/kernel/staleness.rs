//! The kernel knows by itself when its policy is out of date.

use std::fs;

use nix::sys::signal::Signal;

use crate::harness::{Agent, Bench, FakeKubelet, is_refused, replace_file, sh, try_sh, wait_until};

scenarios![
    any_change_to_the_ledger_suspends_refusals_without_the_agent[AlsoArm64],
    a_change_whose_hooks_are_skipped_suspends_refusals,
    so_does_any_change_of_what_the_path_leads_to,
    a_save_that_fails_suspends_refusals,
    nothing_is_refused_while_the_kubelet_cannot_save,
    refusals_end_with_the_lease,
    a_broken_ledger_is_a_finding_and_suspends_action,
];

const CHANGES: [fn(&str); 4] = [
    |ledger| replace_file(Bench::LEDGER, ledger),
    |ledger| fs::write(Bench::LEDGER, ledger).unwrap(),
    |ledger| fs::remove_file(Bench::LEDGER).and_then(|()| fs::write(Bench::LEDGER, ledger)).unwrap(),
    |ledger| fs::rename(Bench::LEDGER, "/tmp/old").and_then(|()| fs::write(Bench::LEDGER, ledger)).unwrap(),
];

fn any_change_to_the_ledger_suspends_refusals_without_the_agent() {
    let bench = Bench::start();
    let agent = Agent::start("--mode enforce");
    for (change, cpus) in CHANGES.into_iter().zip(["3", "2", "3", "2"]) {
        agent.wait_until_armed();
        agent.signal(Signal::SIGSTOP);
        replace_file("/etc/allocguard/unrelated", "");
        assert!(is_refused(bench.a.set_cpus("0")), "other files change nothing");
        change(&Bench::ledger(cpus));
        bench.a.set_cpus(cpus).unwrap();
        agent.signal(Signal::SIGCONT);
    }
    agent.catch_up();
    assert!(agent.all(&[("type", "finding")]).iter().all(|finding| finding.text("observed") == "0"));
}

fn a_change_whose_hooks_are_skipped_suspends_refusals() {
    let bench = Bench::start();
    let is_device_refused = || bench.s.open_device(Bench::CHAR_DEVICE).was_refused();
    for is_only_devices in [false, true] {
        if is_only_devices {
            let milder = "[[override]]\nsubject = 'cpu'\nmode = 'audit'\n[[override]]\nsubject = 'memory'\nmode = 'audit'\n";
            fs::write("/etc/allocguard/config.toml", format!("ledger = 'ledger.toml'\n{milder}")).unwrap();
        }
        let agent = Agent::start("--mode enforce");
        agent.skip_hooks("ledger_");
        // Each leaves the file as long as it was.
        for (change, cpus) in CHANGES.into_iter().zip(["1-3", "0-1", "1-2", "0-2"]) {
            replace_file(Bench::LEDGER, &Bench::ledger("2-3"));
            agent.expect_refusal(is_device_refused);
            agent.signal(Signal::SIGSTOP);
            replace_file("/etc/allocguard/unrelated", "");
            assert!(is_device_refused() && (is_only_devices || is_refused(bench.a.set_cpus(cpus))));
            change(&Bench::ledger(cpus).replace("accel0", "accel1"));
            if !is_only_devices {
                bench.a.set_cpus(cpus).and_then(|()| bench.a.set_cpus("2-3")).unwrap();
            }
            assert!(!is_device_refused());
            agent.signal(Signal::SIGCONT);
        }
        agent.stop();
    }
}

fn so_does_any_change_of_what_the_path_leads_to() {
    let bench = Bench::start();
    // The way has more links than a ledger has files.
    let lay_out = || {
        try_sh("umount /run/lab/one");
        sh(
            "rm -rf /run/lab; mkdir -p /run/lab/one /run/lab/two; cd /run/lab; ln -s one 1; for n in 2 3 4 5 6 7 8 9; do ln -s $((n - 1)) $n; done; ln -s 9 current",
        );
        fs::write("/run/lab/one/ledger.toml", Bench::ledger("2-3")).unwrap();
        fs::write("/run/lab/two/ledger.toml", Bench::ledger("3")).unwrap();
    };
    for change in [
        "ln -s two new && mv -T new current",
        "ln -sfn two 1",
        "mv one old && mv two one",
        "mount --bind two one",
    ] {
        for has_hooks in [true, false] {
            lay_out();
            bench.a.set_cpus("2-3").unwrap();
            let agent = Agent::start(&format!(
                "--mode {} --ledger /run/lab/current/ledger.toml",
                if has_hooks { "enforce" } else { "repair" }
            ));
            if has_hooks {
                agent.skip_hooks("ledger_");
                agent.signal(Signal::SIGSTOP);
                sh(
                    "cd /run/lab; mkdir other; ln -s other link; mv other another; unshare -m mount --bind two one",
                );
                assert!(is_refused(bench.a.set_cpus("3")), "other names change nothing");
            }
            sh(&format!("cd /run/lab; {change}"));
            bench.a.set_cpus("3").unwrap_or_else(|error| panic!("{change}: {error}"));
            agent.signal(Signal::SIGCONT);
            agent.catch_up();
            assert_eq!(bench.a.affinity(), "3", "{change}");
            assert!(agent.all(&[("action", "repaired")]).is_empty(), "{change}");
            if has_hooks {
                agent.expect_refusal(|| is_refused(bench.a.set_cpus("0")));
            }
            agent.stop();
            sh("allocguard unload");
        }
    }
    lay_out();
}

fn a_save_that_fails_suspends_refusals() {
    for skipped in [None, Some("ledger_")] {
        let (_kubelet, _a, s) = FakeKubelet::start();
        let agent = Agent::start("--mode enforce");
        skipped.into_iter().for_each(|hooks| agent.skip_hooks(hooks));
        agent.kill();
        assert!(is_refused(s.set_cpus("0")));
        sh("touch /var/lib/kubelet/.123456; rm /var/lib/kubelet/.123456");
        s.set_cpus("0").unwrap();
    }
}

fn nothing_is_refused_while_the_kubelet_cannot_save() {
    let (_kubelet, _a, s) = FakeKubelet::start();
    sh(
        "mv /var/lib/kubelet /var/lib/saved && mkdir /var/lib/kubelet && mount -t tmpfs none /var/lib/kubelet",
    );
    sh("cp -a /var/lib/saved/* /var/lib/kubelet && rm -r /var/lib/saved");
    let agent = Agent::start("--mode enforce");
    for flags in ["remount", "remount,bind"] {
        agent.expect_refusal(|| is_refused(s.set_cpus_as("runc", "0")));
        agent.signal(Signal::SIGSTOP);
        sh(&format!("mount -o {flags},ro /var/lib/kubelet"));
        s.set_cpus_as("runc", "0").and_then(|()| s.set_cpus_as("runc", "0-1")).unwrap();
        agent.signal(Signal::SIGCONT);
        wait_until("the reason", || sh("allocguard status").contains("is read-only"));
        s.set_cpus_as("runc", "1").and_then(|()| s.set_cpus_as("runc", "0-1")).unwrap();
        sh(&format!("mount -o {flags},rw /var/lib/kubelet"));
    }
    agent.kill();
    sh("umount /var/lib/kubelet");
}

fn refusals_end_with_the_lease() {
    let bench = Bench::start();
    Agent::start("--mode enforce --lease 15s").kill();
    assert!(is_refused(bench.s.set_cpus("0-3")));
    wait_until("the lease to end", || bench.s.set_cpus("0-3").is_ok());
}

fn a_broken_ledger_is_a_finding_and_suspends_action() {
    let bench = Bench::start();
    let agent = Agent::start("--mode enforce");
    fs::write(Bench::LEDGER, "[[workload]]\nname = 'A\n").unwrap();
    let finding = agent.finding("ledger-unusable", "");
    assert!(finding.text("message").contains("ledger.toml") && finding.text("message").contains("line 2"));
    bench.s.set_cpus("0-3").unwrap();
    assert_eq!(bench.s.open_device(Bench::CHAR_DEVICE).code, 0);
    assert_eq!((agent.rules_fired().len(), bench.s.cpus().as_str()), (1, "0-3"));

    fs::write(Bench::LEDGER, Bench::ledger("2-3")).unwrap();
    agent.resolution(&finding);
    bench.s.wait_for_cpus("0-1");
}
