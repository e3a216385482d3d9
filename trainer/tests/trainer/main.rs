//! Data, chats and training, through the trainer's public items.

mod chats;
mod data;
mod support;
mod training;
