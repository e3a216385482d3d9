//! The `tojson` filter of Transformers, which is Python's `json.dumps` and not Jinja's own.

use std::fmt::Write;

use minijinja::value::Kwargs;
use minijinja::{Error, ErrorKind};
use serde_json::Value;

/// The arguments of `json.dumps`.
struct Style {
    ensure_ascii: bool,
    indent: Option<usize>,
    comma: String,
    colon: String,
    sort_keys: bool,
}

pub(super) fn tojson(value: &minijinja::Value, ensure_ascii: Option<bool>, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<u8>>("indent")?.map(usize::from);
    let usual = [if indent.is_some() { "," } else { ", " }, ": "].map(str::to_owned);
    let separators = options.get::<Option<Vec<String>>>("separators")?.map_or(Ok(usual), TryInto::try_into);
    let [comma, colon] = separators.map_err(|_| Error::new(ErrorKind::InvalidOperation, "separators come in pairs"))?;
    let style = Style {
        ensure_ascii: options.get::<Option<bool>>("ensure_ascii")?.or(ensure_ascii).unwrap_or(false),
        sort_keys: options.get::<Option<bool>>("sort_keys")?.unwrap_or(false),
        indent,
        comma,
        colon,
    };
    options.assert_all_used()?;
    let value =
        serde_json::to_value(value).map_err(|cause| Error::new(ErrorKind::InvalidOperation, cause.to_string()))?;
    let mut out = String::new();
    style.write(&value, 0, &mut out);
    Ok(out)
}

/// `json.dumps(value, ensure_ascii=False)`.
pub(super) fn dumps(value: &Value) -> String {
    let style = Style { ensure_ascii: false, indent: None, comma: ", ".into(), colon: ": ".into(), sort_keys: false };
    let mut out = String::new();
    style.write(value, 0, &mut out);
    out
}

impl Style {
    fn write(&self, value: &Value, depth: usize, out: &mut String) {
        match value {
            Value::Array(items) => {
                self.write_items(['[', ']'], items.iter().map(|item| (None, item)).collect(), depth, out)
            }
            Value::Object(fields) => {
                let mut fields: Vec<_> = fields.iter().map(|(key, value)| (Some(key.as_str()), value)).collect();
                if self.sort_keys {
                    fields.sort_by_key(|&(key, _)| key);
                }
                self.write_items(['{', '}'], fields, depth, out);
            }
            Value::String(text) => self.write_string(text, out),
            Value::Number(number) if number.is_f64() => {
                out.push_str(&python_float(number.as_f64().unwrap_or_default()))
            }
            plain => out.push_str(&plain.to_string()),
        }
    }

    fn write_items(
        &self,
        [open, close]: [char; 2],
        items: Vec<(Option<&str>, &Value)>,
        depth: usize,
        out: &mut String,
    ) {
        let new_line =
            |depth: usize| self.indent.map_or(String::new(), |width| format!("\n{}", " ".repeat(width * depth)));
        out.push(open);
        for (index, (key, value)) in items.iter().enumerate() {
            if index > 0 {
                out.push_str(&self.comma);
            }
            out.push_str(&new_line(depth + 1));
            if let Some(key) = key {
                self.write_string(key, out);
                out.push_str(&self.colon);
            }
            self.write(value, depth + 1, out);
        }
        if !items.is_empty() {
            out.push_str(&new_line(depth));
        }
        out.push(close);
    }

    fn write_string(&self, text: &str, out: &mut String) {
        for character in Value::from(text).to_string().chars() {
            if self.ensure_ascii && character > '~' {
                for unit in character.encode_utf16(&mut [0; 2]) {
                    let _ = write!(out, "\\u{unit:04x}");
                }
            } else {
                out.push(character);
            }
        }
    }
}

/// Python's `repr` of a float: the shortest digits, and for very small or large ones an exponent with a sign and two digits.
pub(super) fn python_float(number: f64) -> String {
    let is_plain = number == 0.0 || (1e-4..1e16).contains(&number.abs());
    if !is_plain
        && let Some((digits, exponent)) = format!("{number:e}").split_once('e')
        && let Ok(exponent) = exponent.parse::<i32>()
    {
        return format!("{digits}e{exponent:+03}");
    }
    if number.fract() == 0.0 { format!("{number}.0") } else { number.to_string() }
}

/// Python's `repr` of a string.
pub(super) fn python_string(text: &str) -> String {
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let mut out = String::from(quote);
    for character in text.chars() {
        match character {
            '\\' => out.push_str("\\\\"),
            '\n' => out.push_str("\\n"),
            '\r' => out.push_str("\\r"),
            '\t' => out.push_str("\\t"),
            _ if character == quote => out.extend(['\\', quote]),
            _ if character.is_control() => {
                let _ = write!(out, "\\x{:02x}", u32::from(character));
            }
            _ => out.push(character),
        }
    }
    out.push(quote);
    out
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn floats_are_spelt_as_in_python() {
        let numbers = [-0.0, 2.0, 0.1, 1e-4, -1.5e-5, 1e15, 1e16, 1e100];
        let spelt = ["-0.0", "2.0", "0.1", "0.0001", "-1.5e-05", "1000000000000000.0", "1e+16", "1e+100"];
        assert_eq!(numbers.map(python_float), spelt);
    }

    #[test]
    fn strings_are_quoted_as_in_python() {
        let texts = ["é\n\0", "it's", "'a\"\\"];
        assert_eq!(texts.map(python_string), [r"'é\n\x00'", r#""it's""#, r#"'\'a"\\'"#]);
    }
}
