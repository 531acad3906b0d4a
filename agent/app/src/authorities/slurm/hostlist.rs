//! Slurm's short form for lists of names, such as `n[01-03,7],login` and `/dev/nvidia[0-3]`.

use anyhow::{Context, Result, ensure};

const MOST_NAMES: usize = 200_000;

/// Splits at the commas that are in no brackets of either kind.
pub fn items(list: &str) -> impl Iterator<Item = &str> {
    let mut is_inside = false;
    let is_separator = move |letter| {
        is_inside = (is_inside || "[(".contains(letter)) && !"])".contains(letter);
        letter == ',' && !is_inside
    };
    list.split(is_separator).filter(|item| !item.is_empty())
}

pub fn expand(list: &str) -> Result<Vec<String>> {
    let mut all = Vec::new();
    for mut rest in items(list) {
        let mut names = vec![String::new()];
        while let Some((text, after)) = rest.split_once('[') {
            let ranges;
            (ranges, rest) = after.split_once(']').context("a bracket is not closed")?;
            let mut longer = Vec::new();
            for (name, range) in
                names.iter().flat_map(|name| ranges.split(',').map(move |range| (name, range)))
            {
                let (first, last) = range.split_once('-').unwrap_or((range, range));
                let (width, numbers) = (first.len(), first.parse::<u32>()?..=last.parse()?);
                ensure!(
                    all.len() + longer.len() + numbers.size_hint().0 <= MOST_NAMES,
                    "a list has more than {MOST_NAMES} names"
                );
                ensure!(name.len() + text.len() + width < 256, "a name is too long");
                longer.extend(numbers.map(|number| format!("{name}{text}{number:0width$}")));
            }
            names = longer;
        }
        ensure!(rest.len() < 256, "a name is too long");
        all.extend(names.into_iter().map(|name| name + rest));
    }
    Ok(all)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_keep_their_zeros_and_can_be_combined() {
        assert_eq!(expand("n[09-10,7],r[1-2]c[0]x,a").unwrap(), ["n09", "n10", "n7", "r1c0x", "r2c0x", "a"]);
        assert!(expand("n[0-4000000000]").is_err() && expand("n[1").is_err());
    }
}
