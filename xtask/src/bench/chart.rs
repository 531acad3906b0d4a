//! allocguard beside its peers, as bars.

use std::fmt::Write;

use super::Figures;
use super::table::Unit;

const WATCHERS: [&str; 4] = ["allocguard", "auditd", "bpftrace", "poller"];
const PANELS: [(&str, &str, Unit); 4] = [
    ("call write", "Instructions added to an unrelated write", Unit::Count),
    ("event", "Instructions for one logged event", Unit::Count),
    ("idle", "Instructions in an idle second", Unit::Millions),
    ("resident", "Resident memory", Unit::Mebibytes),
];
const LONGEST_BAR: f64 = 200.0;

pub fn render(figures: &Figures) -> String {
    let mut svg = String::from(
        "<svg xmlns='http://www.w3.org/2000/svg' width='780' height='270' font-family='sans-serif' font-size='13'>\n\
         <rect width='100%' height='100%' fill='white'/>\n",
    );
    for (index, (measure, title, unit)) in PANELS.into_iter().enumerate() {
        let (left, top) = (15 + 385 * (index % 2), 25 + 130 * (index / 2));
        let values = WATCHERS.map(|watcher| figures.get(measure, watcher).map(|value| value.max(0.0)));
        let most = values.iter().flatten().copied().fold(1.0, f64::max);
        let _ = writeln!(svg, "<text x='{left}' y='{top}' font-weight='bold'>{title}</text>");
        for (line, (watcher, value)) in WATCHERS.iter().zip(values).enumerate() {
            let (x, y, width) = (left + 75, top + 22 * (line + 1), LONGEST_BAR * value.unwrap_or(0.0) / most);
            let label = value.map_or("sees no events".to_owned(), |value| unit.show(value));
            let colour = if line == 0 { "#0969da" } else { "#8c959f" };
            let _ = writeln!(
                svg,
                "<text x='{left}' y='{y}'>{watcher}</text><rect x='{x}' y='{}' width='{width:.0}' height='15' \
                 fill='{colour}'/><text x='{:.0}' y='{y}'>{label}</text>",
                y - 12,
                x as f64 + width + 6.0
            );
        }
    }
    svg + "</svg>\n"
}
