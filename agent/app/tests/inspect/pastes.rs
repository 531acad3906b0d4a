//! What terminals, tickets and chats put around a file.

use serde_json::{Value, json};

use crate::{CPU_STATE, HEAD, PINNED, assert_reads, indented, inspect, inspect_as_text, outline};

const STATE: &str = "cpu_manager_state valid";
const WHOLE: &str = "whole static 0-1";

fn configuration() -> String {
    format!("{HEAD}{PINNED}")
}

#[test]
fn a_file_is_found_between_prompts_with_or_without_a_final_newline() {
    for prompt in [
        "ops@edge-7:/var/lib$",
        "[core@w1 ~]$",
        "sh-5.1#",
        "/ #",
        r"PS C:\logs>",
        "\x1b[1;32mops@edge\x1b[0m:~$",
    ] {
        for (file, expected) in [(CPU_STATE, STATE), (configuration().trim_end(), WHOLE)] {
            assert_reads(&format!("{prompt} cat it\n{file}{prompt} "), &[expected]);
            assert_reads(
                &format!("{prompt} cat it\n{}%\n{prompt} ", file.replace(": 0-1", ": '0-1'")),
                &[expected],
            );
            assert_reads(&format!("{prompt} cat it\n{file}\n{prompt} nproc\n7\n"), &[expected]);
        }
    }
}

#[test]
fn a_file_is_found_in_prose_and_in_markup() {
    let pretty = format!("{:#}\n", CPU_STATE.parse::<Value>().unwrap());
    for (file, expected) in [(pretty, STATE), (configuration(), WHOLE)] {
        for paste in [
            format!(
                "### What happened?\n\nPods are not pinned: see below.\n\n```yaml\n{file}```\n\n- Kubernetes: 1.33\n"
            ),
            format!(
                "Hello,\nthis is ours:\n\n{}\nNote: it is new.\n- we did restart\nThanks\n",
                indented("    ", &file)
            ),
            format!("1. Look at it:\n   ~~~\n{}   ~~~\n2. Restart.\n", indented("   ", &file)),
            format!("You wrote:\n{}", indented("> ", &file)),
            format!("{{code:yaml}}\n{file}{{code}}\n"),
            format!("cat <<'END' | sudo tee it\n{file}END\nsystemctl restart kubelet\n"),
            format!("# cat it\n{file}Does that look right to you?\n"),
            format!("```{}```\n", file.trim_end()),
            format!("So:\n```{}```\nand it fails", file.trim_end()),
            format!("{file}\nThe log has this.\nerror: failed to run: no such file\n"),
            indented("\t", &file),
        ] {
            assert_reads(&paste, &[expected]);
        }
    }
}

#[test]
fn a_checkpoint_is_found_inside_a_line_and_across_a_terminals_line_break() {
    assert_reads(&format!("It says `{CPU_STATE}`, oddly."), &[STATE]);
    assert_reads(&format!("/var/lib/kubelet/cpu_manager_state:{CPU_STATE}"), &[STATE]);
    assert_reads(&format!("$ cat it\n{}\n{}\n$ ", &CPU_STATE[..20], &CPU_STATE[20..]), &[STATE]);
    assert_reads(&json!({"changed": true, "stdout": CPU_STATE}).to_string(), &[STATE]);
}

#[test]
fn each_file_of_a_transcript_is_reported_with_its_line() {
    let paste = format!("a@b:~$ cat config.yaml\n{}a@b:~$ cat state\n{CPU_STATE}a@b:~$ ", configuration());
    let (code, reports, _) = inspect(&[&paste]);
    assert_eq!((code, outline(&reports)), (0, vec![WHOLE.to_owned(), STATE.to_owned()]));
    assert_eq!(
        json!([reports[0]["line"], reports[1]["line"], reports[0]["start"]["verdict"]]),
        json!([2, 7, "starts"])
    );
    assert_reads(&format!("```\n{HEAD}```\n```\n{}```\n", configuration()), &["whole", WHOLE]);
    assert_reads(&format!("Before:\n{HEAD}\nAfter:\n{}", configuration()), &["whole", WHOLE]);
}

#[test]
fn an_excerpt_shows_no_defaults() {
    for paste in [
        format!("$ grep -i cpu config.yaml\n{PINNED}"),
        format!("{HEAD}...\n{PINNED}"),
        format!("{HEAD}{PINNED}# ...\n"),
        "    \"cpuManagerPolicy\": \"static\",\n    \"reservedSystemCPUs\": \"0-1\",\n".to_owned(),
    ] {
        assert_reads(&paste, &["part static 0-1"]);
        assert_eq!(inspect(&[&paste]).1[0]["settings"].as_array().unwrap().len(), 2);
        assert!(!inspect_as_text(&[&paste]).contains("default"));
    }
    assert_reads(&format!("---\n{}...\n", configuration()), &[WHOLE]);
}

#[test]
fn what_is_not_understood_has_a_cause_and_no_settings() {
    for (paste, cause) in [
        (format!("$ cat it\n{HEAD}cpuManagerPolicy static\nmaxPods: 9\n"), "line "),
        (format!("{HEAD}\ncpuManagerPolicy static\n"), "line "),
        (format!("See:\n```\n{HEAD}kubeReserved:\n\tcpu: 1\n```\n"), "line 6"),
        (format!("{HEAD}{{{{- if .pinned }}}}\n{PINNED}{{{{- end }}}}\n"), "line "),
        (format!("{}{PINNED}", indented("  ", HEAD)), "line "),
        (r#"{"kind": "KubeletConfiguration"}, "cpuManagerPolicy": "static"}"#.to_owned(), "not valid JSON"),
        (format!("$ cat it\n{}\n$ ", &CPU_STATE[..60]), "cut off at line 2"),
        (indented("  1  ", &configuration()), "line 2 speaks of"),
        ("apiVersion: v1\nkind: ConfigMap\ndata: {a: b}\n".to_owned(), "kind \"ConfigMap\""),
        (format!("{CPU_STATE}\n").repeat(101), "more than 100"),
        ("shared_cpus 0-1\nworkloads: []\n".to_owned(), "line "),
    ] {
        let (code, reports, errors) = inspect(&[&paste]);
        assert!(code == 1 && errors.contains(cause), "{paste}\n{errors}");
        assert_eq!(outline(&reports), ["? ?"], "{paste}");
    }
}

#[test]
fn keys_of_a_paste_cannot_drive_a_terminal() {
    let paste =
        json!({"data": {"a\x1b]0;b\x07": json!({"kind": "KubeletConfiguration", "\x1b[2J": 1}).to_string()}});
    let shown = inspect_as_text(&[&paste.to_string()]);
    assert!(shown.matches("\\u{1b}").count() == 2 && !shown.contains(['\x1b', '\x07']), "{shown}");
}
