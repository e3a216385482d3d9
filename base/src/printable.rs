//! Users' text, made safe for a terminal.

use std::fmt::{Display, Write};

/// `text` with each character that could steer a terminal spelt as in JSON, such as `\u001b`. Lines and tabs stay.
pub fn printable(text: impl Display) -> String {
    let mut plain = String::new();
    for character in text.to_string().chars() {
        let reorders_text = matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if reorders_text || (character.is_control() && !matches!(character, '\n' | '\t')) {
            let _ = write!(plain, "\\u{:04x}", u32::from(character));
        } else {
            plain.push(character);
        }
    }
    plain
}
