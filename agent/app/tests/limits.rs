//! Input past a limit is refused, by a process that has little memory and little processor time to do it in.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::thread::spawn;

use http::Response;
use http_body_util::Full;
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use serde_json::json;
use tempfile::TempDir;
use tokio::net::UnixListener;

/// All that is printed by a command that must fail.
fn capped(dir: &TempDir, variables: &str, arguments: &str) -> String {
    capped_at(128, dir, variables, arguments)
}

fn capped_at(mebibytes: u32, dir: &TempDir, variables: &str, arguments: &str) -> String {
    let kibibytes = mebibytes << 10;
    let script = format!(
        "ulimit -d {kibibytes}; ulimit -t 10; exec env {variables} timeout 120 \"$0\" {arguments} 2>&1"
    );
    let mut shell = Command::new("sh");
    let output =
        shell.args(["-c", &script, env!("CARGO_BIN_EXE_allocguard")]).current_dir(dir).output().unwrap();
    let said = String::from_utf8_lossy(&output.stdout).into_owned();
    assert!(matches!(output.status.code(), Some(1 | 2)), "{arguments}: {}: {said:.300}", output.status);
    said
}

/// Returns what the command says of the file, which `make` has made under this name.
fn refusal(command: &str, name: &str, make: impl FnOnce(&std::path::Path)) -> String {
    let dir = tempfile::tempdir().unwrap();
    make(&dir.path().join(name));
    let error = capped(&dir, "", &format!("{command} {name}"));
    assert!(error.contains(name) && error.len() < 2000, "{error:.300}");
    error
}

fn alias_bomb(head: &str) -> String {
    let level = |n: usize| format!("- &a{n} [{}]\n", vec![format!("*a{}", n - 1); 9].join(", "));
    format!("bomb:\n- &a0 [x]\n{}{head}: *a12\n", (1..=12).map(level).collect::<String>())
}

#[test]
fn a_huge_file_a_deep_one_and_an_alias_bomb() {
    let deep = format!("{}{}", "[".repeat(100_000), "]".repeat(100_000));
    let long = "x".repeat(1 << 20);
    let nodes = vec!["{path: /dev/a}"; 400].join(",");
    let devices: Vec<_> = (0..400).map(|number| format!("{{name: d{number}}}")).collect();
    let spec = "cdiVersion: 0.5.0\nkind: a/b\n";
    let many = format!("{spec}containerEdits: {{deviceNodes: [{nodes}]}}\ndevices: [{}]", devices.join(","));
    for (command, name, content, cause) in [
        ("inspect", "huge", " ".repeat(17 << 20), "16 MiB"),
        ("inspect", "blank", "\n".repeat(100_000) + "kubeReserved: [", "line 100001"),
        ("inspect", "long", "a\n".repeat(1_000_001), "1000000 lines"),
        ("inspect", "deep.json", format!(r#"{{"defaultCpuSet": {deep}}}"#), "recursion limit"),
        (
            "inspect",
            "wide.json",
            format!(r#"{{"defaultCpuSet": [{}1]}}"#, r#"{"a":1},"#.repeat(1 << 20)),
            "250000",
        ),
        ("inspect", "keys.toml", format!("[[workload]]\n{}", "a.".repeat(1 << 20)), "too many keys"),
        ("check --ledger", "lists.toml", "[],".repeat(5 << 20), "too many keys"),
        ("inspect", "deep.yaml", format!("{spec}x: {deep}"), "limit"),
        ("inspect", "bomb.yaml", spec.to_owned() + &alias_bomb("devices"), "once its aliases are expanded"),
        ("inspect", "many.yaml", many, "100000 nodes"),
        ("inspect", "cpus.toml", "[[workload]]\ncgroup = '/a'\ncpus = '0-99999999999'".to_owned(), "8191"),
        ("inspect", "value.toml", format!("[[workload]]\nunit = 'a'\ninfrastructure = '{long}'"), "line 3"),
        ("inspect", "device.toml", format!("[[workload]]\nunit = 'a'\ndevices = ['{long}']"), "neither"),
        ("check --config", "value.toml", format!("fence = '{long}'"), "boolean"),
        ("check --config", "key.yaml", format!("{}: 1", &long[..1000]), "unknown"),
        ("check --ledger", "value.yaml", format!("workloads: {long}"), "line 1"),
        ("check --config", "deep.toml", format!("mode = {deep}"), "recurs"),
        ("check --config", "bomb.yaml", alias_bomb("mode"), "bomb`"),
    ] {
        let error = refusal(command, name, |path| fs::write(path, content).unwrap());
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_checkpoint_is_read_or_refused_in_little_memory() {
    let said = |objects: usize, text: &str| {
        let (dir, list) = (tempfile::tempdir().unwrap(), vec![json!({"a": 1}); objects]);
        let state =
            json!({"policyName": "static", "defaultCpuSet": "0", "checksum": 1, "x": list, "y": text});
        fs::write(dir.path().join("cpu_manager_state"), state.to_string()).unwrap();
        capped(&dir, "", "check --kubelet-root .")
    };
    // Commas in a string are no nodes.
    assert!(said(83_000, &"\\\",".repeat(300_000)).contains("checksum is wrong"));
    assert!(said(84_000, "").contains("250000 keys and values"));
}

#[test]
fn a_long_ledger_file_is_read_within_the_charts_limit_of_memory() {
    let entries = |entry: fn(usize) -> String| (0..100_000).map(entry).collect::<String>();
    for (content, last_words) in [
        (format!("[[workload]]\ncpus = [{}]\nunit = 'last'", "0,".repeat(2 << 20)), "no unit last.service"),
        (format!("[[workload]]{}unit = 'last'", "\n".repeat(8 << 20)), "no unit last.service"),
        (entries(|number| format!("[[workload]]\ncgroup = '/w{number}'\n")), "91808 more"),
        (format!("workload = [{}]", entries(|number| format!("{{cgroup = '/w{number}'}},"))), "91808 more"),
    ] {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("ledger.toml"), content).unwrap();
        let said = capped_at(256, &dir, "", "check --ledger ledger.toml");
        assert!(said.contains(last_words), "{said:.300}");
    }
}

#[test]
fn a_file_whose_content_outgrows_its_text_is_read_or_refused_within_that_limit() {
    let entries = |count, rest: &str| {
        String::from_iter((0..count).map(|n| format!("[[workload]]\nunit = 'u{n}'\n{rest}\n")))
    };
    let paths = |count| Vec::from_iter((0..count).map(|number| format!("'/n{number}'"))).join(",");
    let real = "'/dev/null', '/dev/zero', '/dev/full', '/dev/random'";
    for (flag, content, words) in [
        ("ledger", entries(32_768, "cpus = 8191\nmems = 8191"), "more of the ledger's workloads"),
        ("ledger", entries(300_000, "cpus = 8191"), "65536 `cpus` and `mems`"),
        ("ledger", entries(16_384, "devices = ['/none']"), "more of the ledger's workloads"),
        ("ledger", entries(1, &format!("devices = [{}]", paths(1_000_000))), "16384 devices"),
        ("ledger", entries(1, &format!("devices = [{}]", paths(16_385))), "16384 devices"),
        ("ledger", entries(16_384, &format!("devices = [{}]", paths(4))), "16384 missing devices"),
        ("ledger", entries(16_384, &format!("devices = [{real}]")), "more of the ledger's workloads"),
        ("ledger", entries(16_385, "devices = ['/dev/null']"), "16384 workloads with devices"),
        ("ledger", entries(16_384, "devices = ['/dev']"), "65536 grants"),
        ("config", format!("managed_devices = [{}]\nfence = 1", paths(200_000)), "boolean"),
        ("config", String::from_iter((0..100_000).map(|number| format!("k{number}=1\n"))), "`k0`"),
        ("config", "[[override]]\nk=1\n".repeat(30_000), "`k`"),
        ("config", format!("{}fence = 1", "\n".repeat(15 << 20)), "boolean"),
        ("config", format!("managed_devices = [{}]", "1,".repeat(7 << 20)), "too many keys"),
    ] {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("file.toml"), content).unwrap();
        let said = capped_at(256, &dir, "", &format!("check --{flag} file.toml"));
        assert!(said.contains(words), "{words}: {said:.300}");
    }
}

#[test]
fn an_endless_file_and_a_fifo() {
    let endless = |path: &std::path::Path| std::os::unix::fs::symlink("/dev/zero", path).unwrap();
    let fifo = |path: &std::path::Path| assert!(Command::new("mkfifo").arg(path).status().unwrap().success());
    assert!(refusal("check --config", "endless", endless).contains("not a regular file"));
    assert!(refusal("check --config", "fifo", fifo).contains("not a regular file"));
    refusal("inspect", "endless", endless);
}

/// The address of a server whose answers are this `start`, and then the `rest` so many times.
fn server(start: &'static str, rest: &str, times: usize) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, chunk) =
        (format!("http://{}", listener.local_addr().unwrap()), &*rest.repeat(1 << 16).leak());
    let answer = move |mut client: TcpStream| {
        BufReader::new(&client).lines().map_while(Result::ok).find(String::is_empty);
        write!(client, "HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n{start}")?;
        (0..times >> 16).try_for_each(|_| client.write_all(chunk.as_bytes()))
    };
    spawn(move || listener.incoming().flatten().for_each(|client| drop(spawn(move || answer(client)))));
    address
}

fn endless_server() -> String {
    server("", " ", usize::MAX)
}

#[test]
fn an_endless_reply_of_nomad() {
    let dir = tempfile::tempdir().unwrap();
    let said = capped(&dir, &format!("NOMAD_ADDR={}", endless_server()), "check --nomad true");
    assert!(said.contains("larger than 64 MiB"), "{said}");
}

fn said_of_pods(mebibytes: u32, server: &str) -> String {
    let dir = tempfile::tempdir().unwrap();
    let config = json!({
        "current-context": "c", "contexts": [{"name": "c", "context": {"cluster": "c"}}],
        "clusters": [{"name": "c", "cluster": {"server": server}}],
    });
    fs::write(dir.path().join("kubeconfig"), config.to_string()).unwrap();
    capped_at(mebibytes, &dir, "", "check --kubelet-root . --kubeconfig kubeconfig --node-name n")
}

#[test]
fn an_endless_list_of_pods() {
    let said = said_of_pods(128, &endless_server());
    assert!(said.contains("larger than 32 MiB"), "{said}");
}

#[test]
fn a_server_that_hangs_up_is_named_without_a_log_line_for_each_request() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    spawn(move || listener.incoming().for_each(drop));
    let said = said_of_pods(128, &address);
    assert!(said.contains("Kubernetes API") && !said.contains("ERROR"), "{said}");
}

#[test]
fn a_list_of_millions_of_pods_or_containers() {
    for start in [r#"{"items": ["#, r#"{"items": [{"spec": {"containers": ["#] {
        let said = said_of_pods(256, &server(start, "{},", 10 << 20));
        assert!(said.contains("48 MiB of memory"), "{said}");
    }
}

/// A message begins with a flag and its length.
async fn said_of_the_kubelet(mebibytes: u32, length: u32, message: &[u8]) -> String {
    let dir = tempfile::tempdir().unwrap();
    fs::create_dir(dir.path().join("pod-resources")).unwrap();
    let listener = UnixListener::bind(dir.path().join("pod-resources/kubelet.sock")).unwrap();
    let body = &*[&[0], &length.to_be_bytes()[..], message].concat().leak();
    let reply = service_fn(move |_| async move { Response::builder().body(Full::new(body)) });
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(
                http2::Builder::new(TokioExecutor::new()).serve_connection(TokioIo::new(client), reply),
            );
        }
    });
    tokio::task::spawn_blocking(move || capped_at(mebibytes, &dir, "", "check --kubelet-root ."))
        .await
        .unwrap()
}

#[tokio::test]
async fn a_huge_reply_of_the_kubelet() {
    let said = said_of_the_kubelet(128, 0x7f00_0000, &[]).await;
    assert!(said.contains("kubelet.sock") && said.contains("too large"), "{said}");
}

#[tokio::test]
async fn a_reply_of_the_kubelet_with_millions_of_pods_or_containers() {
    let (pods, containers) = ([0x0a, 0].repeat(1 << 20), [0x1a, 0].repeat(1 << 20));
    let mut one_pod = vec![0x0a];
    prost::encode_length_delimiter(containers.len(), &mut one_pod).unwrap();
    for message in [pods, [one_pod, containers].concat()] {
        let said = said_of_the_kubelet(256, message.len() as u32, &message).await;
        assert!(said.contains("48 MiB of memory"), "{said}");
    }
}
