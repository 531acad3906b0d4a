//! Keeping an error short, however long the value that it quotes.

const MOST_BYTES: usize = 1000;
const MOST_QUOTED_BYTES: usize = 200;
const QUOTES: [char; 2] = ['"', '`'];

fn start_of(text: &str, most_bytes: usize) -> String {
    if text.len() <= most_bytes {
        return text.to_owned();
    }
    format!("{}…", &text[..text.floor_char_boundary(most_bytes)])
}

/// What follows a long value, such as its line, is kept.
pub fn abridged(error: &str) -> String {
    if error.len() <= MOST_BYTES {
        return error.to_owned();
    }
    let shortened = error.split_inclusive(QUOTES).map(|piece| {
        let text = piece.trim_end_matches(QUOTES);
        start_of(text, MOST_QUOTED_BYTES) + &piece[text.len()..]
    });
    start_of(&String::from_iter(shortened.take(MOST_BYTES)), MOST_BYTES)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_start_of_a_long_value_is_quoted() {
        let error = |value: &str| abridged(&format!("invalid type: string \"{value}\" at line 3"));
        assert_eq!(error(&"é".repeat(9000)), error(&("é".repeat(100) + "…")));
        assert!(error(&"\\\"".repeat(9000)).len() < 1010);
        assert!(!error(&"a".repeat(900)).contains('…'));
    }
}
