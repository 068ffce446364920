//! Tables whose columns are as wide as their content.

use std::fmt::{self, Display};

use rds_text::escape;

/// Makes a row from values of any printable types.
macro_rules! row {
    ($($cell:expr),* $(,)?) => { vec![$($cell.to_string()),*] };
}
pub(crate) use row;

/// A title, headings and rows. Every cell is escaped.
pub(crate) struct Table {
    title: &'static str,
    left: Vec<bool>,
    rows: Vec<Vec<String>>,
}

impl Table {
    /// `headings` are separated by spaces. One that starts with `<` aligns its column left.
    pub fn new(
        title: &'static str,
        headings: &str,
        rows: impl IntoIterator<Item = Vec<String>>,
    ) -> Self {
        let left = headings.split(' ').map(|heading| heading.starts_with('<')).collect();
        let headings = headings.split(' ').map(|h| h.trim_start_matches('<').into()).collect();
        let cell = |text: &String| if text.is_empty() { "-".into() } else { escape(text).into() };
        let rows = rows.into_iter().map(|row| row.iter().map(cell).collect());
        Self { title, left, rows: [headings].into_iter().chain(rows).collect() }
    }
}

impl Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // A formatting width above 65,535 panics, and one long cell should not stretch the rest.
        const WIDEST: usize = 64;
        let widest = |column: usize| self.rows.iter().map(|row| row[column].chars().count()).max();
        let widths: Vec<_> = (0..self.left.len()).map(|c| widest(c).unwrap_or(0)).collect();
        writeln!(f, "{}:", self.title)?;
        for row in &self.rows {
            let cells = row.iter().zip(&widths).zip(&self.left).map(|((cell, &width), &left)| {
                let width = width.min(WIDEST);
                if left { format!("{cell:<width$}") } else { format!("{cell:>width$}") }
            });
            writeln!(f, "{}", cells.collect::<Vec<_>>().join("  ").trim_end())?;
        }
        Ok(())
    }
}

/// The value, or an empty cell.
pub(crate) fn optional(value: Option<impl Display>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cells_are_aligned_escaped_and_never_blank() {
        let table = Table::new("T", "<Name N", [row!["a\nb", 100], row!["", 1]]);
        assert_eq!(table.to_string(), "T:\nName    N\na\\nb  100\n-       1\n");
    }
}
