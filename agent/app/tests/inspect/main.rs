//! `allocguard inspect`, as a user runs it.

mod formats;
mod objections;
mod pastes;
mod start;
mod wrappers;

use std::fs;
use std::process::{Command, Output};

use serde_json::{Value, json};

const CPU_STATE: &str = r#"{"policyName":"static","defaultCpuSet":"0-1","entries":{"pod":{"container1":"4-6","container2":"2-3"}},"checksum":2893747407}"#;
const HEAD: &str = "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\n";
const PINNED: &str = "cpuManagerPolicy: static\nreservedSystemCPUs: 0-1\n";

fn run(options: &[&str], files: &[(String, &str)]) -> Output {
    let dir = tempfile::tempdir().unwrap();
    files.iter().for_each(|(name, content)| fs::write(dir.path().join(name), content).unwrap());
    let mut command = Command::new(env!("CARGO_BIN_EXE_allocguard"));
    command
        .current_dir(&dir)
        .arg("inspect")
        .args(options)
        .args(files.iter().map(|(name, _)| name))
        .output()
        .unwrap()
}

fn numbered<'a>(files: &[&'a str]) -> Vec<(String, &'a str)> {
    files.iter().enumerate().map(|(index, content)| (format!("file{index}"), *content)).collect()
}

/// Returns the exit code, the reports and standard error.
fn inspect_with(options: &[&str], files: &[(String, &str)]) -> (i32, Value, String) {
    let output = run(&[&["--output", "json"], options].concat(), files);
    (
        output.status.code().unwrap(),
        serde_json::from_slice(&output.stdout).unwrap(),
        String::from_utf8(output.stderr).unwrap(),
    )
}

fn inspect(files: &[&str]) -> (i32, Value, String) {
    inspect_with(&[], &numbered(files))
}

fn inspect_as_text(files: &[&str]) -> String {
    String::from_utf8(run(&[], &numbered(files)).stdout).unwrap()
}

/// A checkpoint of the static policy, with the checksum that a kubelet does not check.
fn cpu_state(pool: &str, entries: Value) -> String {
    json!({"policyName": "static", "defaultCpuSet": pool, "entries": entries, "checksum": 0}).to_string()
}

fn indented(by: &str, text: &str) -> String {
    textwrap::indent(text, by)
}

/// One line for each report: a checkpoint's kind and checksum, or a configuration's extent and what its file sets.
fn outline(reports: &Value) -> Vec<String> {
    let text = |value: &Value| value.as_str().unwrap_or("?").to_owned();
    let one = |report: &Value| match report["settings"].as_array() {
        Some(settings) => {
            let given = settings.iter().filter(|setting| setting["file"].is_string());
            text(&report["extent"])
                + &given.map(|setting| format!(" {}", text(&setting["value"]))).collect::<String>()
        }
        None => format!("{} {}", text(&report["kind"]), text(&report["checksum"])),
    };
    reports.as_array().unwrap().iter().map(one).collect()
}

/// The paste must be read with no error and no warning.
fn assert_reads(paste: &str, expected: &[&str]) {
    let (code, reports, errors) = inspect(&[paste]);
    let warnings =
        reports.as_array().unwrap().iter().flat_map(|report| report["warnings"].as_array()).flatten();
    assert_eq!(outline(&reports), expected, "{paste}\n{errors}");
    assert_eq!((code, warnings.collect::<Vec<_>>()), (0, Vec::new()), "{paste}\n{errors}");
}
