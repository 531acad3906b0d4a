//! Configuration as people save it.

use std::fs;
use std::os::unix::fs::symlink;

use allocguard_core::model::SavedPolicy;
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
        let mut files = self.files();
        (launch.load(&Variables::new(), &mut files).unwrap(), files)
    }

    fn files(&self) -> Files {
        Files::below(self.0.path().to_owned())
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
    for line in ["--root-dir=/k", "--v --root_dir /k"] {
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
        ("```yaml\ncpuManagerPolicy: static\n```", "line 1"),
        ("maxPods: 9\ncpuManagerPolicy:\u{a0}static\nkind: a", "line "),
    ] {
        let bad = load(content).unreadable.unwrap();
        assert!(bad.file == "/k" && bad.cause.contains(cause), "{bad:?}");
    }
    for (content, flaw) in [
        ("reservedSystemCPUs: 0", "write \"0\""),
        ("reservedSystemCPUs: 0, 1", "write \"0-1\""),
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

const K3S_UNIT: &str = "etc/systemd/system/k3s.service";

fn k3s(files: &[(&str, &str)]) -> Document {
    Host::with(files).load(Launch::K3s("k3s.service".into())).0
}

#[test]
fn the_flags_of_k3s_come_from_its_files_and_then_its_unit() {
    let unit = "ExecStart=/usr/local/bin/k3s \\\n    server \\\n\t'--debug' \\\n\t'--kubelet-arg' \\\n\t'--reserved-cpus=1' \\\n\n";
    let document = k3s(&[
        (K3S_UNIT, unit),
        ("etc/rancher/k3s/config.yaml", "kubelet-arg: [topology-manager-scope=pod]"),
        (
            "etc/rancher/k3s/config.yaml.d/1.yaml",
            "kubelet-arg:\n- cpu-manager-policy=static\n- reserved-cpus=0",
        ),
        ("etc/rancher/k3s/config.yaml.d/2.yml", "kubelet-arg+: config=/k.yaml"),
        ("etc/rancher/k3s/config.yaml.d/3.yaml", "# nothing\n"),
        ("etc/rancher/k3s/config.yaml.d/4.yaml.bak", "kubelet-arg: []"),
        ("k.yaml", "topologyManagerPolicy: restricted"),
    ]);
    assert_eq!(
        shown(&document),
        [
            "--cpu-manager-policy static /etc/rancher/k3s/config.yaml.d/1.yaml",
            "--reserved-cpus 1 /etc/systemd/system/k3s.service",
            "topologyManagerPolicy restricted /k.yaml",
        ]
    );
    assert!(document.unreadable.is_none() && document.memory_totals().is_none());
    assert!(k3s(&[(K3S_UNIT, unit)]).unreadable.is_none(), "k3s needs no file");
    let broken = k3s(&[(K3S_UNIT, unit), ("etc/rancher/k3s/config.yaml", "a: b: c")]);
    assert_eq!(broken.unreadable.unwrap().file, "/etc/rancher/k3s/config.yaml");
    for command in ["/bin/start-k3s", "/bin/k3s agent -c https://example.test/k3s.yaml"] {
        let host = Host::with(&[(K3S_UNIT, &format!("ExecStart={command}"))]);
        assert!(k3s::of_unit("k3s.service", &mut host.files()).is_none(), "{command}");
    }
}

#[test]
fn an_original_counts_in_the_place_of_the_copy_that_k3s_has_made() {
    let document = k3s(&[
        (
            K3S_UNIT,
            "Environment=K3S_CONFIG_FILE=/c.yaml\nExecStart=/bin/k3s agent --kubelet-arg=config-dir=/more",
        ),
        ("c.yaml", "data-dir: /d\nkubelet-arg: [config=/k.yaml]"),
        ("d/agent/etc/kubelet.conf.d/00-k3s-defaults.conf", "cpuManagerPolicy: none"),
        ("d/agent/etc/kubelet.conf.d/10-cli-config.conf", "topologyManagerScope: pod"),
        ("d/agent/etc/kubelet.conf.d/20-cli-config-dir/a.conf", "kubeReserved: {cpu: '1'}"),
        ("d/agent/etc/kubelet.conf.d/20-cli-config-dir/left.conf", "systemReserved: {cpu: '3'}"),
        ("d/agent/etc/kubelet.conf.d/50.conf", "reservedSystemCPUs: '1'"),
        ("k.yaml", "cpuManagerPolicy: static\nreservedSystemCPUs: '0'"),
        ("more/a.conf", "kubeReserved: {cpu: '2'}"),
    ]);
    assert_eq!(
        shown(&document),
        [
            "cpuManagerPolicy static /k.yaml",
            "reservedSystemCPUs 1 /d/agent/etc/kubelet.conf.d/50.conf",
            "kubeReserved.cpu 2 /more/a.conf",
            "systemReserved.cpu 3 /d/agent/etc/kubelet.conf.d/20-cli-config-dir/left.conf",
        ]
    );
}

#[test]
fn a_file_of_flags_is_filled_in_from_the_environment() {
    let content =
        "--root-dir=${SNAP_COMMON}/k\n--config '$OWN/a$NONE.yaml'\n--config-dir=/5$/é\n--token=$SECRET\n";
    let (host, path) = (Host::with(&[("args", content)]), Path::new("/args"));
    let variables = [("SNAP_COMMON", "/common"), ("OWN", "/own"), ("SECRET", "x")];
    let variables: Variables = variables.map(|(name, value)| (name.to_owned(), value.to_owned())).into();
    let flags = flag_file::read(path, &variables, &mut host.files()).unwrap();
    assert_eq!(
        ["root-dir", "config", "config-dir"].map(|name| flags.get(name).unwrap()),
        ["/common/k", "/own/a.yaml", "/5$/é"]
    );
    assert!(flag_file::worth_keeping(path, &variables, &mut host.files()).keys().eq(["OWN", "SNAP_COMMON"]));
}

#[test]
fn each_distribution_deletes_checkpoints_at_its_own_time() {
    let discarded = |file: (&str, &str), policy: &str, awaits_cleanup: bool| {
        let host = Host::with(&[file, ("k", &format!("cpuManagerPolicy: {policy}"))]);
        let saved = SavedPolicy { file: String::new(), policy: "static".into() };
        let on_disk = host.start("--config=k").0.settings();
        let mut config = Config { on_disk, cpu_checkpoint: Some(saved), ..Config::default() };
        Habits::read(USUAL_UNIT, &mut host.files()).apply(&mut config, |_| awaits_cleanup);
        assert!(!config.is_partitioned);
        (config.discarded.len(), config.discarded_at_boot.len())
    };
    let unit = |content| ("etc/systemd/system/kubelet.service", content);
    assert_eq!(discarded(unit("ExecStartPre=/bin/rm -f /k/cpu_manager_state"), "static", false), (1, 0));
    assert_eq!(discarded(unit("ExecStartPre=/bin/sh -c 'rm /k/*_manager_state'"), "static", false), (2, 0));
    assert_eq!(discarded(unit("ExecStartPre=/bin/mkdir /k"), "none", true), (0, 0));
    let cleanup = (
        "etc/systemd/system/kubelet-cleanup.service",
        "ExecStart=/bin/rm -f /k/cpu_manager_state\nExecStart=/bin/rm -f /k/memory_manager_state",
    );
    assert_eq!([false, true].map(|awaits| discarded(cleanup, "none", awaits)), [(0, 2), (2, 2)]);
    let talos = ("etc/os-release", "NAME=\"Talos\"\nID=talos\n");
    assert_eq!(["none", "static"].map(|policy| discarded(talos, policy, false)), [(1, 0), (0, 0)]);
    assert_eq!(discarded(("etc/os-release", "ID=debian\n"), "none", false), (0, 0));
}
