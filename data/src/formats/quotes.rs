//! Refuses a table's cell that only starts with a quote.
//!
//! The `csv` crate takes any input. In a TSV that was written without quoting, such a cell would lose its quotes, or
//! swallow the rows up to the next one.

use std::io::{self, Read};

#[derive(Clone, Copy)]
enum Place {
    CellStart,
    Plain,
    Quoted,
    /// It closes the cell, or is the first of two.
    AfterQuote,
}

pub(super) struct StrictQuotes<R> {
    inner: R,
    separator: u8,
    place: Place,
    line: usize,
    opened_on: usize,
}

impl<R> StrictQuotes<R> {
    pub fn new(inner: R, separator: u8) -> Self {
        Self { inner, separator, place: Place::CellStart, line: 1, opened_on: 1 }
    }
}

impl<R: Read> Read for StrictQuotes<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(out)?;
        for &byte in &out[..count] {
            self.place = match (self.place, byte) {
                (Place::CellStart, b'"') => {
                    self.opened_on = self.line;
                    Place::Quoted
                }
                (Place::Quoted, b'"') => Place::AfterQuote,
                (Place::Quoted, _) | (Place::AfterQuote, b'"') => Place::Quoted,
                _ if byte == b'\n' || byte == self.separator => Place::CellStart,
                (Place::AfterQuote, b' ') => Place::AfterQuote,
                (Place::AfterQuote, _) => {
                    return Err(io::Error::other(format!(
                        "line {}: a cell starts with a quote, and goes on after that is closed; quote the whole cell \
                         and double the quotes in it, or save the data as JSONL",
                        self.opened_on
                    )));
                }
                _ => Place::Plain,
            };
            self.line += usize::from(byte == b'\n');
        }
        Ok(count)
    }
}
