//! `ringway doctor`: prints what an engine would do here, and what stands in its way.

use std::fmt::Write as _;
use std::io::{self, Write as _};

use ringway::diagnosis::{Diagnosis, Problem, Reading};
use ringway::{Origin, Setting};
use serde_json::{Value, json};

use crate::text::printable;

/// Check this machine, the launcher and the settings
///
/// It tries each step of start-up that needs no other rank. Run it as you would run your program,
/// under the same launcher and variables. The exit code is 1 if an engine could not start, and otherwise 0.
#[derive(clap::Args)]
pub(crate) struct Args {
    /// Print one JSON object, on one line
    #[arg(long)]
    json: bool,
}

pub(crate) fn main(args: Args) -> anyhow::Result<u8> {
    let diagnosis = Diagnosis::from_env();
    let report = if args.json { format!("{}\n", to_json(&diagnosis)) } else { to_text(&diagnosis)? };
    // One write, so that the reports of ranks that share a terminal do not interleave.
    io::stdout().write_all(report.as_bytes())?;
    Ok(u8::from(!diagnosis.can_start()))
}

fn to_text(diagnosis: &Diagnosis) -> Result<String, std::fmt::Error> {
    let mut out = String::new();
    for section in diagnosis.findings.chunk_by(|a, b| a.section == b.section) {
        writeln!(out, "{}", section[0].section)?;
        for finding in section {
            writeln!(out, "  {:20} {}", finding.name, printable(&finding.value.to_string()))?;
        }
    }
    writeln!(out, "settings")?;
    for Setting { name, value, origin, .. } in &diagnosis.settings {
        writeln!(out, "  {name:20} {value:16} ({origin})")?;
    }
    for problem in &diagnosis.problems {
        writeln!(out, "\n{}: {}", severity(problem), printable(&problem.what))?;
        writeln!(out, "  remedy: {}", printable(&problem.remedy))?;
    }
    let verdict = match (diagnosis.can_start(), diagnosis.problems.is_empty()) {
        (true, true) => "No problems found.",
        (true, false) => "Ringway can start here, despite the warnings.",
        (false, _) => "Ringway cannot start here until the errors are mended.",
    };
    writeln!(out, "\n{verdict}")?;
    Ok(out)
}

fn to_json(diagnosis: &Diagnosis) -> Value {
    let problems = diagnosis.problems.iter();
    let problems = problems.map(|p| json!({ "severity": severity(p), "what": p.what, "remedy": p.remedy }));
    let mut report = json!({
        "version": env!("CARGO_PKG_VERSION"),
        "can_start": diagnosis.can_start(),
        "problems": problems.collect::<Value>(),
    });
    for finding in &diagnosis.findings {
        report[finding.section][finding.name] = reading_to_json(&finding.value);
    }
    for Setting { name, value, origin, .. } in &diagnosis.settings {
        let source = match origin {
            Origin::Default => "default",
            Origin::File { .. } => "file",
            Origin::Variable(_) => "variable",
            _ => "code",
        };
        report["settings"][name] = json!({ "value": value, "source": source, "origin": origin.to_string() });
    }
    report
}

fn reading_to_json(reading: &Reading) -> Value {
    match reading {
        Reading::Flag(flag) => json!(flag),
        Reading::Number(number) | Reading::Bytes(number) => json!(number),
        Reading::List(items) => items.iter().map(reading_to_json).collect(),
        other => json!(other.to_string()),
    }
}

fn severity(problem: &Problem) -> &'static str {
    if problem.fatal { "error" } else { "warning" }
}
