//! Formats, chats and samples, through the crate's public items.

mod chats;
mod files;
mod records;
mod streams;
mod support;
mod templates;
