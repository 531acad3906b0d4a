//! `cargo xtask picture`. The node is set up by `tests/src/demo.rs`, and its terminal output becomes an SVG.

use std::time::Duration;

use anyhow::{Result, ensure};

use crate::lab::{self, Machine, Payload};
use crate::{setup, shell};

const LIMIT: Duration = Duration::from_secs(20 * 60);
const FILE: &str = "docs/status.svg";
const LINE_HEIGHT: usize = 18;

fn spans(line: &str) -> String {
    let escaped = line.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    let styles = [
        ("1", r#"<tspan font-weight="bold">"#),
        ("1;31", r##"<tspan font-weight="bold" fill="#ff7b72">"##),
        ("32", r##"<tspan fill="#7ee787">"##),
        ("33", r##"<tspan fill="#e3b341">"##),
        ("0", "</tspan>"),
    ];
    // Browsers would collapse runs of ordinary spaces.
    styles
        .iter()
        .fold(escaped.replace(' ', "\u{a0}"), |line, (code, tag)| line.replace(&format!("\x1b[{code}m"), tag))
}

fn svg(lines: &[String]) -> String {
    let height = (lines.len() + 1) * LINE_HEIGHT + 8;
    let text = |(line, number): (&String, usize)| {
        format!("<text x=\"16\" y=\"{}\">{}</text>\n", number * LINE_HEIGHT + 8, spans(line))
    };
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"712\" height=\"{height}\" fill=\"#e6edf3\" font-size=\"14\" \
         font-family=\"ui-monospace, 'DejaVu Sans Mono', Menlo, Consolas, monospace\">\n\
         <rect width=\"100%\" height=\"100%\" rx=\"6\" fill=\"#0d1117\"/>\n{}</svg>\n",
        lines.iter().zip(1..).map(text).collect::<String>()
    )
}

pub fn run() -> Result<()> {
    setup::run()?;
    lab::prepare()?;
    let payload = Machine::prepare_beside(&[&Machine::DEMO], Payload::for_the_demo)?;
    let mut guest = Machine::DEMO.start(&payload)?;
    let mut lines = vec!["$ allocguard status".to_owned()];
    let passed = guest.run("scenarios picture", LIMIT, |line| lines.push(line.to_owned()))?;
    ensure!(passed, "the run failed\n{}\n{}", lines.join("\n"), guest.logs());
    std::fs::write(shell::workspace().join(FILE), svg(&lines))?;
    shell::step(format!("Wrote {FILE}"));
    Ok(())
}
