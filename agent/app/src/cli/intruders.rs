//! Intruders, put into words for `status`, `explain` and `top`.

use allocguard_core::model::{Intrusion, Solitude};

use crate::text;

/// With three digits or so.
pub fn duration(micros: u64) -> String {
    match micros {
        ..1000 => format!("{micros} us"),
        1000..10_000 => format!("{:.1} ms", micros as f64 / 1e3),
        10_000..1_000_000 => format!("{} ms", micros / 1000),
        _ => format!("{:.1} s", micros as f64 / 1e6),
    }
}

fn about(intrusion: &Intrusion) -> &'static str {
    if intrusion.is_estimate { "~" } else { "" }
}

pub fn percent(intrusion: &Intrusion) -> String {
    format!("{}{:.1}%", about(intrusion), intrusion.percent)
}

/// `NOW` is a share of one CPU in the last ten seconds or less.
pub fn table<'a>(intrusions: impl Iterator<Item = &'a Intrusion>) -> String {
    let row = |one: &Intrusion| {
        [
            percent(one),
            about(one).to_owned() + &duration(one.total_us),
            one.count.map(|count| count.to_string()).unwrap_or_default(),
            one.longest_us.map(duration).unwrap_or_default(),
            one.cpus.to_string(),
            one.intruder.kind.to_string(),
            one.intruder.to_string(),
        ]
    };
    text::tabulate(["NOW", "TOTAL", "TIMES", "LONGEST", "CPUS", "KIND", "INTRUDER"], intrusions.map(row))
}

/// What may be said where no intruder is listed.
pub fn absence<'a>(solitudes: impl Iterator<Item = &'a Solitude> + Clone) -> String {
    match solitudes.clone().map(|one| one.measured_ms).min() {
        None | Some(0) => "not measured yet".to_owned(),
        Some(millis) if solitudes.into_iter().any(|one| one.is_partial) => {
            format!("none named in {}; the total is not known", duration(millis * 1000))
        }
        Some(millis) => format!("none in {}", duration(millis * 1000)),
    }
}
