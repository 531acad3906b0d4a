//! The kubelet's flags, as installers' files and command lines pass them. Each function returns them as words.

use serde_json::Value;

/// Text that has none of these is not searched for flags.
pub const TELLING: [&str; 7] = [
    "-manager-policy",
    "topology-manager-scope",
    "reserved-cpus",
    "kube-reserved",
    "system-reserved",
    "reserved-memory",
    "kubelet-arg",
];

/// Whether this key holds flags: of k3s and RKE2, kubeadm, or under `kubelet` of Talos, RKE and EKS.
pub fn are_under(parent: &str, key: &str) -> bool {
    ["kubelet-arg", "kubelet-arg+", "kubeletExtraArgs"].contains(&key)
        || (parent == "kubelet" && ["extraArgs", "extra_args", "flags"].contains(&key))
}

fn flag(name: &str, value: &Value) -> String {
    let value = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    format!("--{}={value}", name.trim_matches(['-', '+']))
}

fn of_text(text: &str) -> Vec<String> {
    match text.split_once('=') {
        Some((name, value)) if !text.starts_with("--") => vec![flag(name, &value.into())],
        _ => of_command(text),
    }
}

/// Reads a map of flags, a list of flags or of names and values, or one string.
pub fn of_value(value: &Value) -> Vec<String> {
    let of_item = |item: &Value| match (item, &item["name"]) {
        (Value::String(text), _) => of_text(text),
        (_, Value::String(name)) => vec![flag(name, &item["value"])],
        _ => Vec::new(),
    };
    match value {
        Value::Object(flags) => flags.iter().map(|(name, value)| flag(name, value)).collect(),
        Value::Array(items) => items.iter().flat_map(of_item).collect(),
        one => of_item(one),
    }
}

/// Flags stand inside the quotes of variables and of other programs' options, so quotes do not group words here.
fn of_command(command: &str) -> Vec<String> {
    let command =
        command.replace(['"', '\''], "").replace("--kubelet-arg=", "--kubelet-arg ").replace("=--", "= --");
    let (mut words, mut flags) = (command.split_whitespace(), Vec::new());
    while let Some(word) = words.next() {
        match word {
            "--kubelet-arg" => {
                flags.extend(words.next().map(|flag| format!("--{}", flag.trim_start_matches('-'))))
            }
            _ => flags.push(word.to_owned()),
        }
    }
    flags
}

/// Whether the line is a command or an assignment that gives a kubelet flags, and not a sentence about them.
pub fn are_passed_by(line: &str) -> bool {
    let words: Vec<_> = line.split_whitespace().collect();
    let first = words.iter().find(|word| **word != "export").copied().unwrap_or_default();
    let is_assignment = first.contains('=') && first.to_ascii_lowercase().contains("kubelet");
    let runs_kubelet = words.windows(2).any(|pair| {
        matches!(pair, [program, next] if program.rsplit('/').next() == Some("kubelet") && (next.starts_with("--") || *next == "\\"))
    });
    let are_all_flags = !words.is_empty() && words.iter().all(|word| word.starts_with("--"));
    let hands_on = line.contains("--kubelet-arg") || line.contains("--kubelet-extra-args");
    (is_assignment && line.contains("--")) || runs_kubelet || are_all_flags || hands_on
}

/// Reads the output of `ps`, a unit, a file of variables or flags, or a script.
pub fn of_commands(text: &str) -> Vec<String> {
    let text = text.replace("\\\n", " ");
    let commands = text.lines().filter(|line| !line.trim_start().starts_with('#') && are_passed_by(line));
    commands.flat_map(of_command).collect()
}
