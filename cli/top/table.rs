//! Laying the rows out to fit the terminal.

use console::{style, truncate_str};

use super::rows::{self, Figures, Row};
use super::sample::{Sample, Who, holdups};
use crate::text::printable;

/// The lines that are not rows: the summary, a gap and the headings.
const HEAD_LINES: usize = 3;

/// A terminal shows this many of the things that hold a job up.
const SHOWN_HOLDUPS: usize = 3;

/// Columns are dropped, the least important first, until the remarks have this much room.
const REMARK_WIDTH: usize = 30;

struct Column {
    heading: &'static str,
    /// Those with the highest number go first in a narrow terminal. Zero stays.
    expendable: u8,
    cell: Cell,
}

enum Cell {
    /// What may be known of a rank that does not answer.
    Identity(fn(&Row) -> Option<String>),
    Figure(fn(&Figures) -> String),
}

pub(super) struct Table {
    rows: Vec<Row>,
    holdups: Vec<String>,
}

const COLUMNS: [Column; 13] = [
    Column { heading: "HOST", expendable: 0, cell: Cell::Identity(|row| row.who.host().map(str::to_owned)) },
    Column { heading: "PID", expendable: 0, cell: Cell::Identity(|row| Some(row.pid?.to_string())) },
    Column { heading: "JOB", expendable: 4, cell: Cell::Identity(|row| Some(row.place()?.0.to_owned())) },
    Column { heading: "RANK", expendable: 0, cell: Cell::Identity(|row| Some(row.place()?.1.to_string())) },
    Column { heading: "SHARED", expendable: 5, cell: Cell::Figure(|figures| figures.lanes[0].to_string()) },
    Column { heading: "TCP", expendable: 5, cell: Cell::Figure(|figures| figures.lanes[1].to_string()) },
    Column { heading: "SENT/s", expendable: 1, cell: Cell::Figure(|figures| brief(figures.sent_messages)) },
    Column { heading: "OUT B/s", expendable: 3, cell: Cell::Figure(|figures| brief(figures.sent_bytes)) },
    Column {
        heading: "RECV/s",
        expendable: 1,
        cell: Cell::Figure(|figures| brief(figures.received_messages)),
    },
    Column { heading: "IN B/s", expendable: 3, cell: Cell::Figure(|figures| brief(figures.received_bytes)) },
    Column { heading: "QUEUED", expendable: 2, cell: Cell::Figure(|figures| brief(figures.queued as f64)) },
    Column { heading: "BACKLOG", expendable: 0, cell: Cell::Figure(|figures| brief(figures.backlog as f64)) },
    Column {
        heading: "RETX/s",
        expendable: 0,
        cell: Cell::Figure(|figures| brief(figures.retransmits.ceil())),
    },
];

impl Table {
    pub(super) fn new(before: &Sample, now: &Sample) -> Table {
        let (mut rows, mut texts) = (rows::compare(before, now), Vec::new());
        for (job, holdup) in holdups(before, now) {
            for rank in holdup.ranks {
                if let Ok(index) = rows.binary_search_by(|row| row.place().cmp(&Some((job, rank)))) {
                    rows[index].is_culprit = true;
                }
            }
            texts.push(holdup.text + ".");
        }
        Table { rows, holdups: texts }
    }

    /// `size` is the terminal's, in columns and lines, if the table has to fit one.
    pub(super) fn lines(&self, size: Option<(usize, usize)>) -> Vec<String> {
        let rows = &self.rows;
        let holdups = &self.holdups[..self.holdups.len().min(size.map_or(usize::MAX, |_| SHOWN_HOLDUPS))];
        let spans_hosts = rows.iter().any(|row| matches!(row.who, Who::Member { .. }));
        let (width, height) = size.unwrap_or((usize::MAX, usize::MAX));
        let fit = |line: String| truncate_str(printable(&line).trim_end(), width, "…").into_owned();
        let hint = if size.is_some() { "  (q leaves)" } else { "" };
        if rows.is_empty() {
            return vec![fit(format!("No ranks of this user are running on this host.{hint}"))];
        }
        let shown = most_telling(rows, height.saturating_sub(HEAD_LINES + holdups.len()));
        let mut summary =
            format!("Ranks {}: {}", if spans_hosts { "on all hosts" } else { "on this host" }, rows.len());
        match rows.iter().filter(|row| row.is_culprit).count() {
            0 => {}
            culprits => summary += &format!(", holding up others: {culprits}"),
        }
        if shown.len() < rows.len() {
            summary += &format!(", not shown: {}", rows.len() - shown.len());
        }

        let mut columns = Vec::new();
        for Column { heading, expendable, cell } in COLUMNS.into_iter().skip(usize::from(!spans_hosts)) {
            let cells = shown.iter().map(|row| match cell {
                Cell::Identity(cell) => cell(row),
                Cell::Figure(cell) => row.figures.as_ref().map(cell),
            });
            let cells = cells.map(|cell| cell.unwrap_or("-".to_owned()));
            columns.push((expendable, aligned([heading.to_owned()].into_iter().chain(cells).collect())));
        }
        for level in (1..=5).rev() {
            if columns.iter().map(|(_, cells)| cells[0].len()).sum::<usize>() + REMARK_WIDTH > width {
                columns.retain(|&(expendable, _)| expendable != level);
            }
        }
        let line = |index: usize, mark: char, remark: &str| {
            let cells: String = columns.iter().map(|(_, cells)| cells[index].as_str()).collect();
            fit(format!("{mark}{cells} {remark}"))
        };

        let headings = style(line(0, ' ', "WAITS OR DELAYS")).reverse().to_string();
        let mut lines = vec![fit(summary + hint)];
        lines.extend(holdups.iter().map(|text| style(fit(text.clone())).red().bold().to_string()));
        lines.extend([String::new(), headings]);
        lines.extend(shown.iter().zip(1..).map(|(row, index)| match &row.figures {
            _ if row.is_culprit => style(line(index, '>', &row.remark)).red().bold().to_string(),
            Some(figures) if figures.retransmits > 0.0 => {
                style(line(index, ' ', &row.remark)).yellow().to_string()
            }
            _ => line(index, ' ', &row.remark),
        }));
        lines.truncate(height);
        lines
    }
}

/// At most `room` rows, in their order. The culprits are the last to be left out.
fn most_telling(rows: &[Row], room: usize) -> Vec<&Row> {
    let mut chosen: Vec<_> = rows.iter().enumerate().collect();
    chosen.sort_by_key(|(_, row)| !row.is_culprit);
    chosen.truncate(room);
    chosen.sort_by_key(|&(index, _)| index);
    chosen.into_iter().map(|(_, row)| row).collect()
}

fn aligned(cells: Vec<String>) -> Vec<String> {
    let width = cells.iter().map(String::len).max().unwrap_or(0);
    cells.iter().map(|cell| format!("{cell:>width$} ")).collect()
}

/// At most five characters, such as `980`, `12.3k` and `456M`.
fn brief(value: f64) -> String {
    let power = (0..4).find(|&power| value < 999.5 * 1000f64.powi(power)).unwrap_or(4);
    let scaled = value / 1000f64.powi(power);
    let decimals = usize::from(power > 0 && scaled < 99.95);
    format!("{scaled:.decimals$}{}", ["", "k", "M", "G", "T"][power as usize])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_small_terminal_keeps_the_culprit_in_view() {
        let row = |pid| Row {
            who: Who::Local(crate::stats::Listener { pid, name: String::new() }),
            pid: Some(pid),
            is_culprit: pid == 90,
            remark: "x\x1b[2J".repeat(40),
            figures: None,
        };
        let lines = Table { rows: (1..=100).map(row).collect(), holdups: Vec::new() }.lines(Some((80, 10)));
        assert_eq!(lines.len(), 10);
        assert!(
            lines.iter().all(|line| console::measure_text_width(line) <= 80 && !line.contains("\x1b[2J"))
        );
        assert!(lines[0].contains("not shown: 93") && lines[9].contains("> 90"), "{lines:#?}");
    }

    #[test]
    fn figures_never_take_more_than_five_characters() {
        let briefs = [0.0, 999.4, 999.6, 99_960.0, 12_345_678.0].map(brief);
        assert_eq!(briefs, ["0", "999", "1.0k", "100k", "12.3M"]);
    }
}
