//! Configuration as people save it.

use std::fs;
use std::os::unix::fs::symlink;

use tempfile::TempDir;

use super::*;

struct Host(TempDir);

impl Host {
    fn with(files: &[(&str, &str)]) -> Self {
        let host = Self(tempfile::tempdir().unwrap());
        for (path, content) in files {
            fs::create_dir_all(host.path(path).parent().unwrap()).unwrap();
            fs::write(host.path(path), content).unwrap();
        }
        host
    }

    fn path(&self, path: &str) -> PathBuf {
        self.0.path().join(path)
    }

    fn load(&self, launch: Launch) -> (Document, Files) {
        let mut files = Files::below(self.0.path().to_owned());
        (launch.load(&mut files).unwrap(), files)
    }

    fn start(&self, line: &str) -> (Document, Files) {
        self.load(Launch::Same(flags(line), "/".into()))
    }
}

fn flags(line: &str) -> Flags {
    Flags::parse(line.split(' ').map(|word| (word, None)))
}

/// What is not at its default.
fn shown(document: &Document) -> Vec<String> {
    let settings =
        document.settings().into_values().filter(|one| one.file.is_some() && !one.value.is_empty());
    settings.map(|one| format!("{} {} {}", one.spelling, one.value, one.file.unwrap())).collect()
}

#[test]
fn flags_in_every_form() {
    for line in
        ["--root-dir=/k", "--v --root_dir /k", "--kubelet-arg root-dir=/k", "--kubelet-arg=--root-dir=/k"]
    {
        assert_eq!(flags(line).get("root-dir"), Some("/k"), "{line}");
    }
    assert_eq!(flags("--token=secret"), Flags::default());
}

#[test]
fn drop_ins_win_over_the_file_and_flags_over_both() {
    let host = Host::with(&[
        (
            "k.yaml",
            "cpuManagerPolicy: none\ntopologyManagerScope: pod\nkubeReserved: {cpu: 1500m}\nsystemReserved: {cpu: '2'}",
        ),
        (
            "d/1.conf",
            r#"{"cpuManagerPolicy": "static", "kubeReserved": {"memory": "1Gi"}, "cpuManagerReconcilePeriod": "1m30s"}"#,
        ),
        ("d/2/a.conf", "topologyManagerScope: null\ntopologyManagerPolicy: restricted"),
        ("d/3.conf.bak", "cpuManagerPolicy: none"),
    ]);
    let (document, _) = host.start(
        "--config=k.yaml --config-dir d --topology-manager-policy=best-effort --system-reserved=memory=1G",
    );
    assert_eq!(
        shown(&document),
        [
            "cpuManagerPolicy static /d/1.conf",
            "kubeReserved.cpu 1500m /k.yaml",
            "kubeReserved.memory 1Gi /d/1.conf",
            "--system-reserved memory 1000000000 the command line",
            "--topology-manager-policy best-effort the command line",
        ]
    );
    assert_eq!(document.reconcile_period(), Some(Duration::from_secs(90)));
}

#[test]
fn one_value_has_many_spellings() {
    let host = Host::with(&[
        (
            "a",
            "\u{feff}# mine\r\n---\r\nreservedSystemCPUs: 3\r\nkubeReserved:\r\n  cpu: '0.5'  # half\r\nreservedSystemCPUs: 1,0\r\n\
             cpuManagerPolicyOptions: {full-pcpus-only: 'True', align-by-socket: 'false'}\r\ntopologyManagerScope: ''\r\n\
             reservedMemory:\r\n- {numaNode: 1, limits: {memory: 1048576}}\r\n- limits: {memory: 1Gi}\r\n---\r\ncgroupDriver: systemd\r\n",
        ),
        (
            "b",
            "{\n\t\"reservedSystemCPUs\": \"0-1\", \"kubeReserved\": {\"cpu\": \"500m\", \"pid\": \"9\"}, \"memoryManagerPolicy\": \"None\",
             \"cpuManagerPolicyOptions\": {\"full-pcpus-only\": \"true\"}, \"CpuManagerPolicy\": \"static\", \"reservedMemory\":
             [{\"numaNode\": 0, \"limits\": {\"memory\": \"1024Mi\"}}, {\"numaNode\": 1, \"limits\": {\"memory\": \"1Mi\"}}]}",
        ),
    ]);
    let as_flags = "--reserved-cpus=0,1 --kube-reserved=cpu=500m --kube-reserved=pid=1 --cpu-manager-policy-options=full-pcpus-only=1 \
                    --reserved-memory 0:memory=1Gi --reserved-memory 1:memory=1Mi";
    let [a, b, c] = ["--config=a", "--config=b", as_flags].map(|line| host.start(line).0);
    assert_eq!(values_of(&a)[&Key::ReservedMemory], "0:memory=1Gi;1:memory=1Mi");
    for other in [&a, &b] {
        assert_eq!(values_of(other), values_of(&c));
        assert!(other.settings().values().all(|setting| setting.flaw.is_none()));
    }
}

#[test]
fn what_the_kubelet_would_turn_down_is_named() {
    let load = |content| Host::with(&[("k", content)]).start("--config=k").0;
    for (content, cause) in [
        ("a: 1\nb: [\nc: 2\n}", "line 2"),
        ("a: 1\n\tb: 2", "line 2"),
        ("# none\n", "empty"),
        ("\nwords", "line 2"),
    ] {
        let bad = load(content).unreadable.unwrap();
        assert!(bad.file == "/k" && bad.cause.contains(cause), "{bad:?}");
    }
    for (content, flaw) in [
        ("reservedSystemCPUs: 0", "write \"0\""),
        ("cpuManagerPolicyOptions: {full-pcpus-only: true}", "write \"true\""),
        ("memoryManagerPolicy: static", "None, Static"),
        ("kubeReserved: {memory: 1GB}", "not an amount"),
    ] {
        let flaws: Vec<_> =
            load(content).settings().into_values().filter_map(|setting| setting.flaw).collect();
        assert!(flaws.len() == 1 && flaws[0].contains(flaw), "{flaws:?}");
    }
}

#[test]
fn a_units_flags_come_from_its_drop_ins_and_environment_files() {
    let host = Host::with(&[
        (
            "usr/lib/systemd/system/k.service",
            "[Service]\nExecStart=/usr/bin/kubelet --cgroup-driver=systemd\n",
        ),
        ("usr/lib/systemd/system/k.service.d/20.conf", "Environment=HIDDEN=--topology-manager-scope=pod"),
        (
            "etc/systemd/system/k.service.d/20.conf",
            "Environment=\"ARGS=--v=2 --cpu-manager-policy=static\" CPUS=1\n",
        ),
        (
            "usr/lib/systemd/system/k.service.d/10.conf",
            "EnvironmentFile=-/etc/default/k\nEnvironmentFile=-/none\nExecStart=\nExecStart=/bin/wrap /usr/bin/kubelet \\\n\
             # no\n  $ARGS $HIDDEN $EXTRA --reserved-cpus=0,${CPUS}\n",
        ),
        ("etc/default/k", "#CPUS=3\nCPUS=2\nEXTRA=\"--v=1\n --topology-manager-policy restricted\"\n"),
    ]);
    assert_eq!(
        shown(&host.load(Launch::Unit("k.service".into())).0),
        [
            "--cpu-manager-policy static /etc/systemd/system/k.service.d/20.conf",
            "--reserved-cpus 0,2 /etc/default/k",
            "--topology-manager-policy restricted /etc/default/k",
        ]
    );
}

#[test]
fn a_swap_of_any_link_on_the_way_is_a_change() {
    let host = Host::with(&[("etc/v1/k", "cgroupDriver: systemd"), ("etc/v2/k", "cgroupDriver: cgroupfs")]);
    symlink("/etc/v1", host.path("etc/data")).unwrap();
    symlink("../etc/data/k", host.path("etc/k")).unwrap();
    symlink("loop", host.path("loop")).unwrap();
    let (document, files) = host.start("--config=/etc/k");
    fs::write(host.path("etc/other"), "").unwrap();
    assert_eq!(
        (shown(&document), files.have_changed()),
        (vec!["cgroupDriver systemd /etc/k".to_owned()], false)
    );
    symlink("v2", host.path("etc/new")).unwrap();
    fs::rename(host.path("etc/new"), host.path("etc/data")).unwrap();
    assert!(files.have_changed());
    assert_eq!(shown(&host.start("--config=/etc/k").0), ["cgroupDriver cgroupfs /etc/k"]);
    assert!(host.start("--config=loop").0.unreadable.is_some());
}
