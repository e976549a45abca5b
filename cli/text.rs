//! Pieces of the text that several commands print.

/// Names and messages from other hosts must not steer the terminal.
pub(crate) fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}

/// Rising numbers with runs shortened, as in `0-3,7`.
pub(crate) fn ranges(numbers: impl IntoIterator<Item = usize>) -> String {
    let numbers = Vec::from_iter(numbers);
    let runs = numbers.chunk_by(|before, after| before + 1 == *after).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    if numbers.is_empty() { "none".to_owned() } else { runs.collect::<Vec<_>>().join(",") }
}

/// As in `rank 3` and `ranks 0-2`.
pub(crate) fn name_ranks(ranks: &[usize]) -> String {
    format!("rank{} {}", if ranks.len() == 1 { "" } else { "s" }, ranges(ranks.iter().copied()))
}

/// As in `1 host` and `2 hosts`.
pub(crate) fn count_of(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// A number that is not negative, with commas between its thousands.
pub(crate) fn grouped(value: f64, decimals: usize) -> String {
    let mut text = format!("{value:.decimals$}");
    let whole_digits = text.find('.').unwrap_or(text.len());
    (1..whole_digits).rev().skip(2).step_by(3).for_each(|index| text.insert(index, ','));
    text
}

/// Rows of equal length as a table. The last column is free text, and the others are aligned to the right.
pub(crate) fn table(rows: &[Vec<String>]) -> String {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<_> = (0..rows.first().map_or(1, Vec::len) - 1).map(width).collect();
    let line = |row: &Vec<String>| {
        let cells: String =
            row.iter().zip(&widths).map(|(cell, &width)| format!("{cell:>width$}  ")).collect();
        printable(&(cells + &row[widths.len()])).trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn thousands_are_grouped() {
        let texts = [0.5, 999.0, 1000.0, 1_234_567.25].map(|value| grouped(value, 2));
        assert_eq!(texts, ["0.50", "999.00", "1,000.00", "1,234,567.25"]);
    }

    #[test]
    fn a_table_is_aligned_and_holds_no_control_characters() {
        let rows = [["a", "bb", "x"], ["ccc", "d", "\x1b[2J"]].map(|row| row.map(str::to_owned).into());
        assert_eq!(table(&rows), "  a  bb  x\nccc   d   [2J\n");
    }
}
