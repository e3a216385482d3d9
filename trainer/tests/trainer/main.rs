//! Data, chats and training, through the trainer's public items.

mod chats;
mod data;
mod files;
mod records;
mod support;
mod templates;
mod training;
