//! Reads settings from a TOML file. No message quotes the file's lines, which may hold the secret.

use std::io::Read;
use std::path::Path;

use toml::de::{DeTable, DeValue};

use super::{ConfigError, Gathered, Origin, escaped, format_size, names, quoted};

const MAX_FILE_BYTES: u64 = 64 << 10;

impl Gathered {
    pub(super) fn read_file(&mut self, path: &Path) {
        let what = format!("cannot read the configuration file {}", escaped(&path.to_string_lossy()));
        match read_text(path) {
            Ok(text) => self.read_toml(path, &text),
            Err(reason) => self.errors.push(ConfigError::new(what, reason)),
        }
    }

    pub(super) fn read_toml(&mut self, path: &Path, text: &str) {
        let breaks: Vec<usize> = text.match_indices('\n').map(|(offset, _)| offset).collect();
        let line_at = |offset| breaks.partition_point(|&end| end < offset) + 1;
        let origin = |line| Origin::File { path: path.to_owned(), line };
        let table = match DeTable::parse(text) {
            Ok(table) => table.into_inner(),
            Err(error) => {
                let line = line_at(error.span().map_or(0, |span| span.start));
                let what = format!("{} is not valid TOML", origin(line));
                let advice = advice_for(text.lines().nth(line - 1).unwrap_or_default());
                return self.errors.push(ConfigError::new(what, format!("{}; {advice}", error.message())));
            }
        };
        let mut pairs: Vec<_> = table.iter().collect();
        pairs.sort_by_key(|(key, _)| key.span().start);
        for (key, value) in pairs {
            let origin = origin(line_at(key.span().start));
            let outcome = self.read_pair(key.get_ref(), value.get_ref(), origin);
            self.errors.extend(outcome.err());
        }
    }

    fn read_pair(&mut self, key: &str, value: &DeValue<'_>, origin: Origin) -> Result<(), ConfigError> {
        let refuse = |reason: &str| ConfigError::new(format!("{} (from {origin})", quoted(key)), reason);
        if value.is_table() {
            return Err(refuse("the file has no sections; write each setting at the top, as name = value"));
        }
        let entry = names::find(key, &origin)?;
        if let Some((_, earlier)) = self.config.given.get(entry.name) {
            return Err(refuse(&format!("{} is already set at {earlier}", entry.name)));
        }
        let text = match (entry.name, value) {
            // Read as a number, a secret such as 0x1f would differ from the same one in a variable.
            ("secret", value) => value.as_str().map(str::to_owned).ok_or("write it in quotes"),
            ("cores" | "compute_cores", DeValue::Array(lists))
                if lists.iter().any(|list| list.get_ref().is_array()) =>
            {
                let text =
                    join(value, ";", list).map(|text| if lists.len() == 1 { text + ";" } else { text });
                text.ok_or("expected a list, or one list per local rank, and no deeper")
            }
            ("cores" | "compute_cores" | "interface", value) => {
                list(value).ok_or("expected text, a number or a list of them")
            }
            (_, value) => scalar(value).ok_or("expected a single value, such as a number or text in quotes"),
        };
        let text = text.map_err(refuse)?.into();
        self.config.insert(entry, text, origin)
    }
}

fn read_text(path: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| error.to_string())?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(format!("it is larger than the limit of {}", format_size(MAX_FILE_BYTES)));
    }
    // UTF-16 without its mark passes for UTF-8, but is full of zeros.
    let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    text.ok_or_else(|| "it is not UTF-8 text, which TOML requires; save it as UTF-8".to_owned())
}

/// Advice on a line that is not valid TOML. Unless it holds an invisible character, the usual fault is missing
/// quotes, so the advice shows a well-formed line for the same setting.
fn advice_for(line: &str) -> String {
    if line.contains(|c: char| c.is_whitespace() && !c.is_ascii()) {
        return "the line has a no-break space or the like; retype its spaces".to_owned();
    }
    let name = line.trim_start_matches('\u{feff}').split(['=', ':']).next().unwrap_or_default();
    let (name, value) =
        names::find(name, &Origin::Code).map_or(("spin", "50us"), |entry| (entry.name, entry.default));
    format!("write each setting once, with plain quotes around text and units, as in {name} = \"{value}\"")
}

/// The text that a variable would hold for the same value.
fn scalar(value: &DeValue<'_>) -> Option<String> {
    match value {
        DeValue::String(text) => Some(text.to_string()),
        DeValue::Integer(number) => Some(
            i128::from_str_radix(number.as_str(), number.radix())
                .map_or_else(|_| number.to_string(), |number| number.to_string()),
        ),
        DeValue::Float(number) => Some(number.as_str().to_owned()),
        DeValue::Boolean(flag) => Some(flag.to_string()),
        DeValue::Datetime(_) | DeValue::Array(_) | DeValue::Table(_) => None,
    }
}

fn list(value: &DeValue<'_>) -> Option<String> {
    scalar(value).or_else(|| join(value, ",", scalar))
}

fn join(array: &DeValue<'_>, separator: &str, text_of: fn(&DeValue<'_>) -> Option<String>) -> Option<String> {
    let texts: Option<Vec<String>> = array.as_array()?.iter().map(|item| text_of(item.get_ref())).collect();
    Some(texts?.join(separator))
}
