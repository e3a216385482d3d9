//! Sizes as people type them.

/// Reads `5GB`, `1.5 GiB` or a number of bytes. As in Transformers, a GB has 10⁹ bytes.
pub fn parse(text: &str) -> Result<u64, String> {
    let (number, unit) = text.split_at(text.find(|c: char| c.is_alphabetic()).unwrap_or(text.len()));
    let unit = unit.trim().to_ascii_lowercase();
    let unit = unit.strip_suffix('b').unwrap_or(&unit);
    let (prefix, base) = unit.strip_suffix('i').map_or((unit, 1000f64), |prefix| (prefix, 1024.0));
    let power = ["", "k", "m", "g", "t"].iter().position(|known| *known == prefix);
    let bytes = number.trim().parse::<f64>().ok().zip(power).map(|(number, power)| number * base.powi(power as i32));
    let bytes = bytes.filter(|bytes| (1.0..1e19).contains(bytes));
    bytes.map(|bytes| bytes.round() as u64).ok_or_else(|| "expected a size such as 500MB, 5GB or 80GiB".into())
}

/// No GPU or host has so few bytes, so a small bare number means GiB.
pub fn memory(text: &str) -> Result<usize, String> {
    let is_bare = text.parse::<f64>().is_ok_and(|number| number < 1e4);
    let bytes = parse(&format!("{text}{}", if is_bare { "GiB" } else { "" }))?;
    Ok(usize::try_from(bytes).unwrap_or(usize::MAX))
}

#[cfg(test)]
mod tests {
    use super::parse;

    #[test]
    fn sizes_are_decimal_unless_they_say_otherwise() {
        for (text, bytes) in [("5GB", 5_000_000_000), ("1.5 GiB", 3 << 29), ("2m", 2_000_000), ("12", 12), ("7B", 7)] {
            assert_eq!(parse(text), Ok(bytes));
        }
        for text in ["", "GB", "0", "-1GB", "5 gallons", "NaN", "1e30", "5é"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
