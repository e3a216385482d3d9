//! Text as people really save it, read as UTF-8 with `\n` line ends.

use std::io::{self, BufRead, Read};
use std::path::Path;

use encoding_rs::{Decoder, DecoderResult, Encoding, UTF_8};
use flatshard_base::{Error, IoContext, Result};

/// How many bytes are decoded at a time.
const BLOCK: u64 = 1 << 16;

/// Decodes text, and turns CRLF and CR into LF. A byte-order mark overrules the encoding. Bytes that do not decode, or
/// a NUL, are an error that names the line. Each buffer that it returns holds whole characters.
pub(crate) struct TextReader<R> {
    inner: R,
    /// `None` after the end.
    decoder: Option<Decoder>,
    remedy: &'static str,
    text: String,
    consumed: usize,
    after_carriage_return: bool,
    line: usize,
}

impl<R: Read> TextReader<R> {
    /// For a file of data.
    pub fn new(inner: R, encoding: &'static Encoding) -> Self {
        Self {
            inner,
            decoder: Some(encoding.new_decoder()),
            remedy: "name the file's encoding with --data-encoding, such as windows-1252 or utf-16le",
            text: String::new(),
            consumed: 0,
            after_carriage_return: false,
            line: 1,
        }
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

    /// Decodes the next block, and returns false at the end.
    fn refill(&mut self) -> io::Result<bool> {
        let Some(decoder) = &mut self.decoder else { return Ok(false) };
        let mut raw = Vec::new();
        let at_end = self.inner.by_ref().take(BLOCK).read_to_end(&mut raw)? == 0;
        let most = decoder.max_utf8_buffer_length_without_replacement(raw.len());
        let mut text = String::with_capacity(most.unwrap_or_default());
        let (outcome, _) = decoder.decode_to_string_without_replacement(&raw, &mut text, at_end);
        let encoding = decoder.encoding().name();
        if at_end {
            self.decoder = None;
        }
        let continues_crlf = self.after_carriage_return && text.starts_with('\n');
        self.after_carriage_return = text.ends_with('\r');
        if continues_crlf {
            text.remove(0);
        }
        if text.contains('\r') {
            text = text.replace("\r\n", "\n").replace('\r', "\n");
        }
        let undecodable = if outcome == DecoderResult::InputEmpty { None } else { Some(text.len()) };
        if let Some(bad) = text.find('\0').or(undecodable) {
            let line = self.line + text[..bad].matches('\n').count();
            let message = format!("line {line} is not {encoding} text; {}", self.remedy);
            return Err(io::Error::new(io::ErrorKind::InvalidData, message));
        }
        self.text = text;
        self.consumed = 0;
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
    let reader = TextReader { remedy: "convert the file to UTF-8", ..TextReader::new(bytes, UTF_8) };
    io::read_to_string(reader).map_err(Error::invalid)
}

/// The whole text of a small file.
pub fn read_text(path: &Path) -> Result<String> {
    decode(&std::fs::read(path).to("read", path)?).map_err(|error| error.context(path.display()))
}

/// How many bytes two texts start alike with, in whole characters.
pub(crate) fn common_prefix(a: &str, b: &str) -> usize {
    a.chars().zip(b.chars()).take_while(|(a, b)| a == b).map(|(a, _)| a.len_utf8()).sum()
}

/// `str::floor_char_boundary`, which needs Rust 1.91.
pub(crate) fn floor_char_boundary(text: &str, at: usize) -> usize {
    (0..=at.min(text.len())).rfind(|&at| text.is_char_boundary(at)).unwrap_or(0)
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
