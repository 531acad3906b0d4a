//! Input past a limit is refused, by a process that has little memory and little processor time to do it in.

use std::fs;
use std::process::Command;

/// Returns what the command says of the file, which `make` has made under this name.
fn refusal(command: &str, name: &str, make: impl FnOnce(&std::path::Path)) -> String {
    let dir = tempfile::tempdir().unwrap();
    make(&dir.path().join(name));
    let script = format!("ulimit -d 131072; ulimit -t 10; exec timeout 120 \"$0\" {command} {name}");
    let mut shell = Command::new("sh");
    let output =
        shell.args(["-c", &script, env!("CARGO_BIN_EXE_allocguard")]).current_dir(&dir).output().unwrap();
    let error = String::from_utf8_lossy(&output.stderr).into_owned();
    assert!(matches!(output.status.code(), Some(1 | 2)), "{name}: {}: {error:.300}", output.status);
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
    let nodes = vec!["{path: /dev/a}"; 400].join(",");
    let devices: Vec<_> = (0..400).map(|number| format!("{{name: d{number}}}")).collect();
    let spec = "cdiVersion: 0.5.0\nkind: a/b\n";
    let many = format!("{spec}containerEdits: {{deviceNodes: [{nodes}]}}\ndevices: [{}]", devices.join(","));
    for (command, name, content, cause) in [
        ("inspect", "huge", " ".repeat(17 << 20), "16 MiB"),
        ("inspect", "deep.json", format!(r#"{{"defaultCpuSet": {deep}}}"#), "recursion limit"),
        ("inspect", "deep.yaml", format!("{spec}x: {deep}"), "limit"),
        ("inspect", "bomb.yaml", spec.to_owned() + &alias_bomb("devices"), "budget"),
        ("inspect", "many.yaml", many, "100000 nodes"),
        ("inspect", "cpus.toml", "[[workload]]\ncgroup = '/a'\ncpus = '0-99999999999'".to_owned(), "8191"),
        ("check --config", "deep.toml", format!("mode = {deep}"), "recurs"),
        ("check --config", "bomb.yaml", alias_bomb("mode"), "bomb`"),
    ] {
        let error = refusal(command, name, |path| fs::write(path, content).unwrap());
        assert!(error.contains(cause), "{error}");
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
