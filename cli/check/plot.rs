//! Draws a survey as SVG: a matrix each for bandwidth, latency and loss, in which a darker cell is worse.

use std::collections::BTreeMap;

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::judge::{Suspect, late_above_us};
use super::report::{summary, verdict};
use super::survey::{Link, Survey, Typical};
use crate::text::{grouped, printable};

/// With more nodes than this, a cell stands for several, and shows the worst of them.
const MOST_CELLS: usize = 96;

/// With more than this there is no room for numbers, and only some nodes are named.
const MOST_LABELLED: usize = 24;

const CELL_PIXELS: (i32, i32) = (58, 26);
const NAME_PIXELS: i32 = 150;
const HEAD_PIXELS: i32 = 72;
const CAPTION_PIXELS: i32 = 58;

const SOUND: RGBColor = RGBColor(0xe3, 0xee, 0xf8);
const FAULTY: RGBColor = RGBColor(0xb3, 0x26, 0x1e);

struct Matrix {
    caption: &'static str,
    /// A link's text, and how bad it is, from 0 to 1.
    cell: fn(&Link, Typical) -> Option<(String, f64)>,
}

const MATRICES: [Matrix; 3] = [
    Matrix {
        caption: "bandwidth (Mbit/s)",
        cell: |link, typical| {
            let rate = link.mbit_per_s?;
            Some((grouped(rate, 0), 1.0 - rate / typical.mbit_per_s.unwrap_or(rate)))
        },
    },
    Matrix {
        caption: "latency (µs)",
        cell: |link, typical| {
            let latency = link.latency_us?;
            let usual = typical.latency_us.unwrap_or(latency);
            Some((grouped(latency, 0), 0.5 * (latency - usual) / (late_above_us(usual) - usual)))
        },
    },
    Matrix {
        caption: "packets lost (%)",
        cell: |link, _| {
            let percent = link.lost_percent()?;
            Some((if link.lost == 0 { "0".to_owned() } else { grouped(percent, 2) }, percent.sqrt()))
        },
    },
];

/// How the nodes fall into rows and columns.
#[derive(Clone, Copy)]
struct Grid {
    nodes_per_cell: usize,
    cells: usize,
    cell_pixels: (i32, i32),
}

pub(super) fn draw(survey: &Survey, suspects: &[Suspect]) -> Result<String> {
    let nodes_per_cell = survey.nodes.len().div_ceil(MOST_CELLS);
    let cells = survey.nodes.len().div_ceil(nodes_per_cell);
    let side = (900 / cells as i32).min(20);
    let grid = Grid {
        nodes_per_cell,
        cells,
        cell_pixels: if cells <= MOST_LABELLED { CELL_PIXELS } else { (side, side) },
    };
    let (width, height) =
        (grid.cell_pixels.0 * cells as i32, CAPTION_PIXELS + grid.cell_pixels.1 * cells as i32 + 12);

    let mut svg = String::new();
    let pixels = ((NAME_PIXELS + width + 24).max(820) as u32, (HEAD_PIXELS + 3 * height) as u32);
    let canvas = SVGBackend::with_string(&mut svg, pixels).into_drawing_area();
    canvas.fill(&WHITE)?;
    let named: Vec<_> = suspects.iter().take(3).map(|suspect| survey.name(suspect.rank)).collect();
    let title = format!(
        "{} {}{}",
        verdict(suspects),
        named.join(", "),
        if suspects.len() > 3 { ", ..." } else { "" }
    );
    canvas.draw_text(&printable(&title), &("sans-serif", 22).into(), (16, 14))?;
    canvas.draw_text(&summary(survey), &("sans-serif", 16).into(), (16, 44))?;
    for (matrix, area) in MATRICES.iter().zip(canvas.margin(HEAD_PIXELS, 0, 0, 0).split_evenly((3, 1))) {
        grid.draw_names(&area, survey, suspects, matrix.caption)?;
        grid.draw_cells(&area, survey, matrix)?;
    }
    canvas.present()?;
    drop(canvas);
    Ok(svg)
}

impl Grid {
    fn draw_names(
        self,
        area: &DrawingArea<SVGBackend, Shift>,
        survey: &Survey,
        suspects: &[Suspect],
        caption: &str,
    ) -> Result<()> {
        let caption = format!("{caption}, from the row's node to the column's");
        area.draw_text(&caption, &("sans-serif", 18).into(), (NAME_PIXELS, 8))?;
        for cell in (0..self.cells).step_by(self.cells.div_ceil(MOST_LABELLED)) {
            let (rank, (x, y)) = (cell * self.nodes_per_cell, self.middle(cell, cell));
            let ink = if suspects.iter().any(|suspect| suspect.rank == rank) { FAULTY } else { BLACK };
            let name = printable(&format!("{:.14} ({rank})", survey.nodes[rank].host));
            area.draw_text(&name, &label(&ink, HPos::Right), (NAME_PIXELS - 8, y))?;
            area.draw_text(&rank.to_string(), &label(&ink, HPos::Center), (x, CAPTION_PIXELS - 12))?;
        }
        Ok(())
    }

    fn draw_cells(
        self,
        area: &DrawingArea<SVGBackend, Shift>,
        survey: &Survey,
        matrix: &Matrix,
    ) -> Result<()> {
        let mut worst = BTreeMap::<_, (String, f64)>::new();
        for link in &survey.links {
            let fault = match link.is_black_hole {
                true => Some("MTU"),
                false => link.failure.as_ref().map(|_| "failed"),
            };
            let cell = (matrix.cell)(link, survey.typical).or(fault.map(|word| (word.to_owned(), 1.0)));
            let place = (link.from / self.nodes_per_cell, link.to / self.nodes_per_cell);
            if let Some(cell) = cell.filter(|cell| worst.get(&place).is_none_or(|known| known.1 < cell.1)) {
                worst.insert(place, cell);
            }
        }
        for ((row, column), (text, badness)) in worst {
            let (badness, (x, y), (width, height)) =
                (badness.clamp(0.0, 1.0), self.middle(row, column), self.cell_pixels);
            let mix = |sound: u8, faulty: u8| {
                (f64::from(sound) * (1.0 - badness) + f64::from(faulty) * badness) as u8
            };
            let colour = RGBColor(mix(SOUND.0, FAULTY.0), mix(SOUND.1, FAULTY.1), mix(SOUND.2, FAULTY.2));
            let corners = [(x - width / 2, y - height / 2), (x + (width - 1) / 2, y + (height - 1) / 2)];
            area.draw(&Rectangle::new(corners, colour.filled()))?;
            if self.cells <= MOST_LABELLED {
                area.draw_text(
                    &text,
                    &label(if badness > 0.55 { &WHITE } else { &BLACK }, HPos::Center),
                    (x, y),
                )?;
            }
        }
        Ok(())
    }

    fn middle(self, row: usize, column: usize) -> (i32, i32) {
        let (width, height) = self.cell_pixels;
        (NAME_PIXELS + width * column as i32 + width / 2, CAPTION_PIXELS + height * row as i32 + height / 2)
    }
}

fn label(ink: &RGBColor, anchor: HPos) -> TextStyle<'static> {
    ("sans-serif", 15).into_font().color(ink).pos(Pos::new(anchor, VPos::Center))
}
