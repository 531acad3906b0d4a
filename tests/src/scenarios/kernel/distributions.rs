//! The files and habits of distributions that the lab cannot install. A shell stands in for each one's kubelet.

use std::fs;
use std::path::Path;

use super::config::stand_in;
use crate::harness::{Agent, Cgroup, FakeKubelet, Record, check, replace_file, sh, try_sh};

scenarios![
    openshift_is_silent_and_its_edits_await_a_reboot,
    the_files_of_k3s_are_followed[CgroupV2],
    microk8s_has_its_root_from_the_environment,
    talos_changes_the_cpu_policy_by_itself,
];

const CONFIG: &str = "/etc/kubernetes/kubelet.yaml";
const STATIC: &str = "cpuManagerPolicy: static\nreservedSystemCPUs: '0'\n";

/// Removes its files in the end, since the next scenario gets the same guest.
struct Distribution;

impl Distribution {
    fn install(files: &[(&str, &str)]) -> Self {
        for (path, content) in files {
            fs::create_dir_all(Path::new(path).parent().unwrap()).unwrap();
            fs::write(path, content).unwrap();
        }
        Self
    }
}

impl Drop for Distribution {
    fn drop(&mut self) {
        try_sh("rm -rf /etc/kubernetes /etc/systemd /etc/rancher /etc/os-release /var/lib/rancher /var/snap");
    }
}

fn drift(agent: &Agent, observed: &str, severity: &str) -> Record {
    let finding = agent.record(&[("rule", "config-drift"), ("state", "open"), ("observed", observed)]);
    finding.expect(&[("severity", severity)]);
    finding
}

fn openshift_is_silent_and_its_edits_await_a_reboot() {
    let (files, _a, s) = FakeKubelet::start();
    drop(s);
    files.save("1", &[("a", "main", "2-3")]);
    let cleanup = format!("[Service]\nType=oneshot\nExecStart=/bin/rm -f {}\n", FakeKubelet::STATE);
    let _openshift = Distribution::install(&[
        (CONFIG, STATIC),
        ("/etc/kubernetes/openshift-workload-pinning", "{}"),
        ("/etc/systemd/system/kubelet-cleanup.service", &cleanup),
    ]);
    let _kubelet = stand_in("kubelet", "", |command| command.args(["--config", CONFIG]));
    let agent = Agent::start("");
    assert_eq!(check("").0, 0);
    agent.expect_silence();
    for (edit, observed) in [
        ("cpuManagerPolicyOptions: {full-pcpus-only: 'true'}", "full-pcpus-only=true"),
        ("reservedSystemCPUs: 0-1", "0-1"),
        ("cpuManagerPolicy: none", "none"),
    ] {
        replace_file(CONFIG, &format!("{STATIC}{edit}\n"));
        assert!(drift(&agent, observed, "warning").text("message").contains("reboot"));
    }
    assert_eq!(agent.rules_fired().len(), 3);

    replace_file(CONFIG, STATIC);
    sh("rm /etc/kubernetes/openshift-workload-pinning");
    assert!(check("").1[0].text("message").contains("lacks CPUs 0"), "only the marker explains that pool");
}

fn the_files_of_k3s_are_followed() {
    const DROP_INS: &str = "/var/lib/rancher/k3s/agent/etc/kubelet.conf.d";
    const UNIT: &str = "/etc/systemd/system/k3s.service";
    let _pods = FakeKubelet::start();
    let _k3s = Distribution::install(&[
        (
            UNIT,
            "[Service]\nExecStart=/usr/local/bin/k3s \\\n  server \\\n  '--kubelet-arg=reserved-cpus=0' \\\n\n",
        ),
        ("/etc/rancher/k3s/config.yaml", &format!("kubelet-arg: [config={CONFIG}]\n")),
        ("/etc/rancher/k3s/config.yaml.d/1.yaml", "node-name: lab\n"),
        (CONFIG, "cpuManagerPolicy: static\n"),
    ]);
    let unit = Cgroup::create("/k3s.service");
    // It is in its unit before it has its name.
    let start = format!(
        "echo -n starting > /proc/$$/comm; echo $$ > {}; echo -n k3s-server > /proc/$$/comm\n\
         mkdir -p {DROP_INS}; echo 'cgroupDriver: systemd' > {DROP_INS}/00-k3s-defaults.conf\n\
         cp {CONFIG} {DROP_INS}/10-cli-config.conf; sleep 0.1",
        unit.file("cgroup.procs")
    );
    let k3s = stand_in("k3s", &start, |command| command);
    let agent = Agent::start("");
    agent.expect_silence();
    assert!(agent.all(&[("event", "setup-unchecked")]).is_empty());

    replace_file("/etc/rancher/k3s/config.yaml.d/2.yaml", "kubelet-arg+: [topology-manager-scope=pod]\n");
    let scope = drift(&agent, "pod", "warning");
    assert!(scope.text("message").contains("config.yaml.d/2.yaml"), "{scope:?}");
    replace_file(&format!("{DROP_INS}/50.conf"), "topologyManagerPolicy: best-effort\n");
    let policy = drift(&agent, "best-effort", "warning");
    sh(&format!("sed -i s/cpus=0/cpus=0-1/ {UNIT}"));
    let reserved = drift(&agent, "0-1", "warning");
    drop(k3s);
    let _k3s = stand_in("k3s", &start, |command| command);
    for finding in [scope, policy, reserved] {
        agent.resolution(&finding);
    }
    replace_file(CONFIG, "cpuManagerPolicy: none\n");
    drift(&agent, "none", "critical");
    assert_eq!(agent.rules_fired().len(), 4);
    assert!(agent.all(&[("event", "setup-unchecked")]).is_empty());
}

fn microk8s_has_its_root_from_the_environment() {
    const FLAGS: &str = "/var/snap/microk8s/1/args/kubelet";
    let (_files, _a, s) = FakeKubelet::start();
    let flags = "--root-dir=${SNAP_COMMON}/kubelet\n--cpu-manager-policy=\"static\"\n--reserved-cpus 0\n";
    let _snap = Distribution::install(&[(FLAGS, flags)]);
    sh(&format!("mkdir -p /var/snap/common/kubelet; mv {} /var/snap/common/kubelet", FakeKubelet::STATE));
    let _kubelite = stand_in("kubelite", "", |command| {
        command.arg(format!("--kubelet-args-file={FLAGS}")).env("SNAP_COMMON", "/var/snap/common")
    });
    let agent = Agent::start("");
    agent.expect_silence();
    replace_file(FLAGS, &flags.replace("static", "none"));
    assert!(
        drift(&agent, "none", "critical")
            .text("message")
            .contains("/var/snap/common/kubelet/cpu_manager_state")
    );
    s.set_cpus("0-3").unwrap();
    agent.finding("cpu-double-pin", "lab/s/main");
}

fn talos_changes_the_cpu_policy_by_itself() {
    let _pods = FakeKubelet::start();
    let _talos =
        Distribution::install(&[(CONFIG, STATIC), ("/etc/os-release", "NAME=\"Talos\"\nID=talos\n")]);
    let _kubelet = stand_in("kubelet", "", |command| command.args(["--config", CONFIG]));
    let agent = Agent::start("");
    agent.expect_silence();
    replace_file(CONFIG, &STATIC.replace("static", "none"));
    drift(&agent, "none", "warning");
    replace_file(CONFIG, &STATIC.replace("'0'", "0-2"));
    drift(&agent, "0-2", "critical");
}
