//! The stack machine of pickle's protocols 2 to 5, as `pickletools` describes it. It records calls and makes none.
//!
//! The crates for pickles copy a value at each use, or drop the classes and storages that PyTorch's files consist of.

use std::collections::HashMap;

use super::MAX_NAME_BYTES;
use super::pickle::{Call, Id, Node, Pickle};

/// Of marks, which bracket a container's items while they are read.
const MAX_NESTING: usize = 256;
/// A chunk in `.metadata` takes about 25.
const MAX_VALUES: usize = 1 << 27;

/// Whether a pickle may name this module's class.
pub(super) type AllowList = fn(&str, &str) -> bool;

type Result<T> = std::result::Result<T, String>;

pub(super) fn unpickle(bytes: &[u8], allows: AllowList) -> Result<Pickle<'_>> {
    let mut machine =
        Machine { rest: bytes, allows, nodes: Vec::new(), stack: Vec::new(), marks: Vec::new(), memo: HashMap::new() };
    loop {
        match machine.array()? {
            [b'.'] => return Ok(Pickle { root: machine.pop()?, nodes: machine.nodes }),
            [opcode] => machine.step(opcode)?,
        }
    }
}

struct Machine<'a> {
    rest: &'a [u8],
    allows: AllowList,
    nodes: Vec<Node<'a>>,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: HashMap<u64, Id>,
}

fn malformed() -> String {
    "its pickle is malformed".into()
}

fn cut_short() -> String {
    "its pickle is cut short".into()
}

impl<'a> Machine<'a> {
    fn step(&mut self, opcode: u8) -> Result<()> {
        match opcode {
            0x80 => self.take(1).map(drop), // PROTO
            0x95 => self.take(8).map(drop), // FRAME
            b'(' => self.mark(),
            b'0' => self.pop().map(drop),
            b'1' => self.pop_to_mark().map(drop),

            b'q' => self.unsigned(1).and_then(|key| self.remember(key)),
            b'r' => self.unsigned(4).and_then(|key| self.remember(key)),
            0x94 => self.remember(self.memo.len() as u64),
            b'h' => self.recall(1),
            b'j' => self.recall(4),

            b'a' => self.pop_last(1).and_then(|item| self.add(item)),
            b's' => self.pop_last(2).and_then(|entry| self.add(entry)),
            b'e' | b'u' | 0x90 => self.pop_to_mark().and_then(|items| self.add(items)),
            b'b' => self.set_state(),

            _ => self.value(opcode).and_then(|node| self.push(node)),
        }
    }

    /// The opcodes that make a new value.
    fn value(&mut self, opcode: u8) -> Result<Node<'a>> {
        Ok(match opcode {
            b'N' => Node::None,
            0x88 => Node::Bool(true),
            0x89 => Node::Bool(false),
            b'K' => Node::Int(self.unsigned(1)? as i64),
            b'M' => Node::Int(self.unsigned(2)? as i64),
            b'J' => Node::Int(i32::from_le_bytes(self.array()?).into()),
            0x8a => long(self.counted(1)?),
            0x8b => long(self.counted(4)?),
            b'G' => Node::Float(f64::from_be_bytes(self.array()?)),

            0x8c | b'U' => text(self.counted(1)?),
            b'X' | b'T' => text(self.counted(4)?),
            0x8d => text(self.counted(8)?),
            b'C' => self.counted(1).map(|_| Node::None)?,
            b'B' => self.counted(4).map(|_| Node::None)?,
            0x8e | 0x96 => self.counted(8).map(|_| Node::None)?,

            b')' | b']' | 0x8f => Node::List(Vec::new()),
            0x85..=0x87 => Node::List(self.pop_last(usize::from(opcode - 0x84))?),
            b't' | b'l' | 0x91 => Node::List(self.pop_to_mark()?),
            b'}' => Node::Dict(Vec::new()),
            b'd' => Node::Dict(self.pop_to_mark()?),

            // GLOBAL
            b'c' => {
                let module = self.line()?;
                let name = self.line()?;
                self.class(module, name)?
            }
            // STACK_GLOBAL
            0x93 => {
                let name = self.pop_text()?;
                let module = self.pop_text()?;
                self.class(module, name)?
            }
            // REDUCE and NEWOBJ
            b'R' | 0x81 => self.call()?,
            // NEWOBJ_EX, without its keywords
            0x92 => self.pop().and_then(|_| self.call())?,
            b'Q' => Node::Persistent(self.pop()?),
            _ => return Err(format!("it is no pickle of protocol 2 to 5 (opcode {opcode:#04x})")),
        })
    }

    fn take(&mut self, count: u64) -> Result<&'a [u8]> {
        let count = usize::try_from(count).map_err(|_| cut_short())?;
        self.rest.split_off(..count).ok_or_else(cut_short)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.take(N as u64)?.try_into().map_err(|_| cut_short())
    }

    fn unsigned(&mut self, width: u64) -> Result<u64> {
        Ok(self.take(width)?.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    /// Bytes after their count.
    fn counted(&mut self, width: u64) -> Result<&'a [u8]> {
        let count = self.unsigned(width)?;
        self.take(count)
    }

    fn line(&mut self) -> Result<&'a str> {
        let length = self.rest.iter().position(|&byte| byte == b'\n').ok_or_else(cut_short)?;
        let line = self.take(length as u64 + 1)?;
        str::from_utf8(&line[..length]).map_err(|_| malformed())
    }

    fn push(&mut self, node: Node<'a>) -> Result<()> {
        if self.nodes.len() == MAX_VALUES {
            return Err(format!("its pickle has more than {MAX_VALUES} values"));
        }
        self.stack.push(self.nodes.len() as Id);
        self.nodes.push(node);
        Ok(())
    }

    fn pop(&mut self) -> Result<Id> {
        self.stack.pop().ok_or_else(malformed)
    }

    fn pop_text(&mut self) -> Result<&'a str> {
        let id = self.pop()?;
        match self.nodes[id as usize] {
            Node::Text(text) => Ok(text),
            _ => Err(malformed()),
        }
    }

    fn pop_last(&mut self, count: usize) -> Result<Vec<Id>> {
        let first = self.stack.len().checked_sub(count).ok_or_else(malformed)?;
        Ok(self.stack.drain(first..).collect())
    }

    fn mark(&mut self) -> Result<()> {
        if self.marks.len() == MAX_NESTING {
            return Err(format!("its pickle is nested more than {MAX_NESTING} deep"));
        }
        self.marks.push(self.stack.len());
        Ok(())
    }

    fn pop_to_mark(&mut self) -> Result<Vec<Id>> {
        let count = self.marks.pop().and_then(|mark| self.stack.len().checked_sub(mark));
        self.pop_last(count.ok_or_else(malformed)?)
    }

    fn top(&self) -> Result<Id> {
        self.stack.last().copied().ok_or_else(malformed)
    }

    fn remember(&mut self, key: u64) -> Result<()> {
        // Python remembers a value once.
        if self.memo.len() > self.nodes.len() {
            return Err(malformed());
        }
        self.memo.insert(key, self.top()?);
        Ok(())
    }

    fn recall(&mut self, width: u64) -> Result<()> {
        let key = self.unsigned(width)?;
        self.stack.push(*self.memo.get(&key).ok_or_else(malformed)?);
        Ok(())
    }

    fn add(&mut self, new: Vec<Id>) -> Result<()> {
        let top = self.top()?;
        match &mut self.nodes[top as usize] {
            Node::List(items) | Node::Dict(items) => items.extend(new),
            Node::Call(call) => call.items.extend(new),
            _ => return Err(malformed()),
        }
        Ok(())
    }

    fn set_state(&mut self) -> Result<()> {
        let state = self.pop()?;
        let top = self.top()?;
        let Node::Call(call) = &mut self.nodes[top as usize] else { return Err(malformed()) };
        call.state = Some(state);
        Ok(())
    }

    fn class(&self, module: &'a str, name: &'a str) -> Result<Node<'a>> {
        if module.len() + name.len() > MAX_NAME_BYTES {
            return Err(malformed());
        }
        if !(self.allows)(module, name) {
            let class = format!("{module}.{name}");
            return Err(format!(
                "its pickle names {class:?}, which is no class of plain tensors; nothing in it was run"
            ));
        }
        Ok(Node::Class(Box::new([module, name])))
    }

    fn call(&mut self) -> Result<Node<'a>> {
        let args = self.pop()?;
        let class = self.pop()?;
        Ok(Node::Call(Box::new(Call { class, args, state: None, items: Vec::new() })))
    }
}

fn text(bytes: &[u8]) -> Node<'_> {
    // Python lets a lone surrogate through, as in the name of a file.
    str::from_utf8(bytes).map_or(Node::None, Node::Text)
}

/// Little-endian, in two's complement.
fn long(bytes: &[u8]) -> Node<'_> {
    if bytes.len() > 8 {
        return Node::None;
    }
    let is_negative = bytes.last().is_some_and(|&byte| byte >= 0x80);
    let mut extended = [if is_negative { 0xff } else { 0 }; 8];
    extended[..bytes.len()].copy_from_slice(bytes);
    Node::Int(i64::from_le_bytes(extended))
}
