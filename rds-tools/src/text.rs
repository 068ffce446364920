//! Text for people: times and short figures.

use std::time::Duration;

/// A figure in at most five characters, such as `999`, `1.23k` or `20.5M`.
pub(crate) fn short(figure: f64) -> String {
    if figure < 999.5 {
        return format!("{figure:.0}");
    }
    scaled(figure / 1e3, &["k", "M", "G", "T", "P", "E"])
}

/// A time to three digits, such as `23.4us` or `1.50s`, or in minutes and up if it is long.
pub(crate) fn span(time: Duration) -> String {
    match time.as_secs() {
        ..600 => scaled(time.as_secs_f64() * 1e6, &["us", "ms", "s"]),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}

/// The same, from milliseconds, with no digits that the figure does not have.
pub(crate) fn span_ms(milliseconds: u64) -> String {
    match milliseconds {
        ..1000 => format!("{milliseconds}ms"),
        _ => span(Duration::from_millis(milliseconds)),
    }
}

fn scaled(mut figure: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while figure >= 999.5 && unit + 1 < units.len() {
        (figure, unit) = (figure / 1e3, unit + 1);
    }
    let decimals = usize::from(figure < 99.95) + usize::from(figure < 9.995);
    format!("{figure:.decimals$}{}", units[unit])
}

/// `1 socket`, `2 sockets`.
pub(crate) fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// The time of day in an RFC 3339 time, to the second.
pub(crate) fn clock(at: &str) -> &str {
    at.get(11..19).unwrap_or(at)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_keep_their_width_as_they_round_up() {
        let figures = [0.0, 999.4, 999.6, 9996.0, 99_960.0, 999_600.0, 20.5e6, u64::MAX as f64];
        let shown = ["0", "999", "1.00k", "10.0k", "100k", "1.00M", "20.5M", "18.4E"];
        assert_eq!(figures.map(short), shown);
        let times = [23, 1500, 599_000_000, 3_600_000_000].map(Duration::from_micros);
        assert_eq!(times.map(span), ["23.0us", "1.50ms", "599s", "60m"]);
    }
}
