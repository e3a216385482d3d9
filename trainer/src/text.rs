//! Text as people really save it, read as UTF-8 with `\n` line ends.

use std::io::{self, BufRead, Read};
use std::path::Path;

use flatshard_kernels::{Error, Result};

use crate::files::IoContext;

/// How many bytes are decoded at a time.
const BLOCK: u64 = 1 << 16;

#[derive(Clone, Copy)]
enum Encoding {
    Utf8,
    Utf16(fn([u8; 2]) -> u16),
}

/// Drops a byte-order mark, decodes UTF-16, and turns CRLF and CR into LF. Anything else that is not UTF-8 is an
/// error that names the line. Each buffer that it returns holds whole characters.
pub(crate) struct TextReader<R> {
    inner: R,
    encoding: Option<Encoding>,
    /// Bytes that were read and not yet decoded.
    raw: Vec<u8>,
    text: String,
    consumed: usize,
    after_carriage_return: bool,
    line: usize,
}

impl<R: Read> TextReader<R> {
    pub fn new(inner: R) -> Self {
        let (raw, text) = (Vec::new(), String::new());
        Self { inner, encoding: None, raw, text, consumed: 0, after_carriage_return: false, line: 1 }
    }

    /// The line of the next byte, counted from 1.
    pub fn line(&self) -> usize {
        self.line
    }

    /// Appends the next block to `out`, and returns false at the end.
    pub fn read_block(&mut self, out: &mut String) -> io::Result<bool> {
        let length = self.fill_buf()?.len();
        out.push_str(&self.text[self.consumed..]);
        self.consume(length);
        Ok(length > 0)
    }

    fn detect(&mut self) -> Encoding {
        let (little, big) = (Encoding::Utf16(u16::from_le_bytes), Encoding::Utf16(u16::from_be_bytes));
        let (encoding, mark) = match self.raw[..] {
            [0xEF, 0xBB, 0xBF, ..] => (Encoding::Utf8, 3),
            [0xFF, 0xFE, ..] => (little, 2),
            [0xFE, 0xFF, ..] => (big, 2),
            [1..=127, 0, 1..=127, 0, ..] => (little, 0),
            [0, 1..=127, 0, 1..=127, ..] => (big, 0),
            _ => (Encoding::Utf8, 0),
        };
        self.raw.drain(..mark);
        *self.encoding.insert(encoding)
    }

    /// Decodes the next block, and returns false at the end.
    fn refill(&mut self) -> io::Result<bool> {
        let at_end = self.inner.by_ref().take(BLOCK).read_to_end(&mut self.raw)? == 0;
        let (mut text, used) = match self.encoding.unwrap_or_else(|| self.detect()) {
            Encoding::Utf8 => {
                let valid = self.raw.utf8_chunks().next().map_or("", |chunk| chunk.valid());
                (valid.to_owned(), valid.len())
            }
            Encoding::Utf16(unit) => {
                let units = self.raw.as_chunks().0.iter().map(|&pair| unit(pair));
                let text: String = char::decode_utf16(units).map_while(Result::ok).collect();
                let used = 2 * text.encode_utf16().count();
                (text, used)
            }
        };
        self.raw.drain(..used);
        let continues_crlf = self.after_carriage_return && text.starts_with('\n');
        self.after_carriage_return = text.ends_with('\r');
        if continues_crlf {
            text.remove(0);
        }
        if text.contains('\r') {
            text = text.replace("\r\n", "\n").replace('\r', "\n");
        }
        // Up to three bytes may be a character that the next block completes.
        let undecodable = self.raw.len() > 3 || at_end && !self.raw.is_empty();
        if let Some(bad) = text.find('\0').or(undecodable.then_some(text.len())) {
            let line = self.line + text[..bad].matches('\n').count();
            let message = format!("line {line} is not UTF-8 or UTF-16 text; convert the file to UTF-8");
            return Err(io::Error::new(io::ErrorKind::InvalidData, message));
        }
        (self.text, self.consumed) = (text, 0);
        Ok(!at_end)
    }
}

impl<R: Read> BufRead for TextReader<R> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.consumed == self.text.len() && self.refill()? {}
        Ok(&self.text.as_bytes()[self.consumed..])
    }

    fn consume(&mut self, count: usize) {
        self.line += self.text.as_bytes()[self.consumed..][..count].iter().filter(|&&byte| byte == b'\n').count();
        self.consumed += count;
    }
}

impl<R: Read> Read for TextReader<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(out)?;
        self.consume(count);
        Ok(count)
    }
}

/// The text in `bytes`.
pub fn decode(bytes: &[u8]) -> Result<String> {
    io::read_to_string(TextReader::new(bytes)).map_err(Error::invalid)
}

/// The whole text of a small file.
pub fn read_text(path: &Path) -> Result<String> {
    decode(&std::fs::read(path).to("read", path)?).map_err(|error| error.context(path.display()))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded_cases(2000))]

        #[test]
        fn any_bytes_give_clean_text_or_an_error(bytes in prop::collection::vec(prop::sample::select(&b"a\r\n\0\xff\xfe\xd8\xdc\xc3\xa9"[..]), 0..12)) {
            match decode(&bytes) {
                Ok(text) => prop_assert!(!text.contains(['\r', '\0'])),
                Err(error) => prop_assert!(error.to_string().starts_with("line ")),
            }
        }
    }

    #[test]
    fn every_spelling_reads_like_the_clean_text_across_blocks() {
        for padding in 0..8 {
            let clean = "a".repeat(2 + padding) + &"é\n😀".repeat(30_000);
            let windows = clean.replace('\n', "\r\n");
            let marked = format!("\u{feff}{windows}");
            let spellings = [
                marked.clone().into_bytes(),
                clean.replace('\n', "\r").into_bytes(),
                marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
                marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
                windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            ];
            assert!(spellings.iter().all(|bytes| decode(bytes).unwrap() == clean));
        }
    }

    #[test]
    fn other_bytes_are_refused_with_their_line() {
        for bytes in [&b"one\r\ncaf\xe9 au lait"[..], b"one\ncut \xf0\x9f", b"one\n\0"] {
            assert!(decode(bytes).unwrap_err().to_string().starts_with("line 2 is not UTF-8"));
        }
    }
}
