//! The tables of a cache entry, which say where each record's tokens are and where it came from.

use std::marker::PhantomData;
use std::ops::{Deref, Range};
use std::path::Path;

use bytemuck::{Pod, Zeroable};
use flatshard_base::{Error, Result, ensure};
use memmap2::Mmap;

use crate::formats::tokens;

/// What is known of every record.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct RecordId {
    /// Of its text, so that it does not depend on the tokenizer or the file's format.
    pub hash: u64,
    /// Its number in its file, from 1.
    pub number: u64,
    /// The line or row on which it starts.
    pub line: u64,
}

/// A document, whose tokens end where the next one's start.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Document {
    pub start: u64,
    pub id: RecordId,
}

/// A chat or a completion.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Entry {
    pub start: u64,
    pub length: u64,
    /// The place, within the sample, of the first token that counts; `u64::MAX` if none does.
    pub first_counted: u64,
    pub id: RecordId,
}

impl Entry {
    /// How many places it takes if it is cut after `limit`: none if no token that counts would be left of it.
    pub fn places(&self, limit: u64) -> u64 {
        let places = limit.min(self.length.saturating_sub(1));
        if self.first_counted > places { 0 } else { places }
    }

    /// Where the tokens lie that fill those places, with the last target.
    pub fn tokens(&self, limit: u64) -> Range<u64> {
        self.start..self.start + self.places(limit) + 1
    }
}

/// How much one of the user's files added to the entry.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct FileSize {
    pub documents: u64,
    pub document_tokens: u64,
    pub samples: u64,
    /// How many of those are chats.
    pub chats: u64,
}

/// A mapped file of rows.
#[derive(Debug)]
pub(crate) struct Table<T> {
    map: Mmap,
    row: PhantomData<T>,
}

impl<T: Pod> Table<T> {
    pub fn open(path: &Path) -> Result<Self> {
        let map = tokens::map(path)?;
        ensure!(bytemuck::try_cast_slice::<u8, T>(&map).is_ok(), "{}", damaged(path));
        Ok(Self { map, row: PhantomData })
    }
}

impl<T: Pod> Deref for Table<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        bytemuck::cast_slice(&self.map)
    }
}

pub(crate) fn damaged(path: &Path) -> Error {
    Error::invalid(format_args!(
        "{}: this cached data does not read back as it was written; check its disk",
        path.display()
    ))
}
