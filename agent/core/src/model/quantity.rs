//! Kubernetes' amounts, such as `500m` and `1Gi`.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

const BINARY: [&str; 6] = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
const DECIMAL: [&str; 10] = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];

/// A Kubernetes quantity in thousandths, rounded up. Equal amounts print alike.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Quantity(u128);

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not an amount such as 500m or 1Gi")]
pub struct QuantityError(String);

impl Quantity {
    pub fn is_zero(self) -> bool {
        self.0 == 0
    }

    /// `None` for a fraction.
    pub fn whole(self) -> Option<u64> {
        (self.0 / 1000).try_into().ok().filter(|_| self.0.is_multiple_of(1000))
    }

    fn parse(text: &str) -> Option<Self> {
        let text = text.strip_prefix('+').unwrap_or(text);
        let end = text.find(|letter: char| !letter.is_ascii_digit() && letter != '.').unwrap_or(text.len());
        let (number, suffix) = text.split_at(end);
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let position =
            |names: &[&str]| names.iter().zip(0..).find(|(name, _)| **name == suffix).map(|(_, at)| at);
        let (twos, tens): (i32, i32) = match (position(&BINARY), position(&DECIMAL)) {
            (Some(at), _) => (10 * (at + 1), 0),
            (_, Some(at)) => (0, 3 * at - 9),
            _ => (0, suffix.strip_prefix(['e', 'E'])?.parse::<i16>().ok()?.into()),
        };
        let digits = format!("{whole}{fraction}").parse::<u128>().ok()?.checked_mul(1 << twos)?;
        let tens = tens + 3 - i32::try_from(fraction.len()).ok()?;
        let scale = 10_u128.checked_pow(tens.unsigned_abs())?;
        Some(Self(if tens < 0 { digits.div_ceil(scale) } else { digits.checked_mul(scale)? }))
    }
}

impl From<u64> for Quantity {
    fn from(whole: u64) -> Self {
        Self(u128::from(whole) * 1000)
    }
}

impl std::iter::Sum for Quantity {
    fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
        Self(amounts.fold(0, |sum, amount| sum.saturating_add(amount.0)))
    }
}

impl FromStr for Quantity {
    type Err = QuantityError;

    fn from_str(text: &str) -> Result<Self, QuantityError> {
        Self::parse(text.trim()).ok_or_else(|| QuantityError(text.to_owned()))
    }
}

impl fmt::Display for Quantity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(whole) = self.whole() else { return write!(f, "{}m", self.0) };
        // Anything smaller is a count.
        let steps = if whole < 1 << 20 { 0 } else { whole.trailing_zeros() / 10 };
        match BINARY.iter().take(steps as usize).next_back() {
            Some(unit) => write!(f, "{}{unit}", whole >> (10 * steps)),
            None => write!(f, "{whole}"),
        }
    }
}

impl Serialize for Quantity {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Quantity {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged, expecting = "an amount such as 500m or 1Gi")]
        enum Written {
            Text(String),
            Whole(u64),
            Fraction(f64),
        }
        match Written::deserialize(deserializer)? {
            Written::Text(text) => text.parse().map_err(de::Error::custom),
            Written::Whole(whole) => Ok(whole.into()),
            Written::Fraction(number) => number.to_string().parse().map_err(de::Error::custom),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_amounts_print_alike() {
        for (printed, spellings) in [
            ("500m", "0.5 .5 500m 5e-1 +500000u 499999999n"),
            ("1Gi", "1Gi 1024Mi 1073741824 1.0Gi"),
            ("1536Mi", "1.5Gi"),
            ("2048", "2Ki 2.048k 2048."),
            ("1000001", "1000001"),
        ] {
            for text in spellings.split(' ') {
                assert_eq!(text.parse::<Quantity>().unwrap().to_string(), printed, "{text}");
            }
        }
        for text in ["", "Gi", "1GB", "-1", "1.2.3", "1e99", "5%"] {
            assert!(text.parse::<Quantity>().is_err(), "{text}");
        }
    }
}
