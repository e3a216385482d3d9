//! What a pickle holds, as inert values.
//!
//! Values lie in one list and refer to each other by index. So a value that is used a billion times, or holds itself,
//! is stored once, and no depth of nesting needs recursion to build or drop.

use serde_json::{Map, Value as Json};

use super::{MAX_AXES, MAX_NAME_BYTES};

/// What lies deeper in a saved setting is left out.
const MAX_JSON_DEPTH: usize = 3;
/// The most that a saved setting may unfold to.
const MAX_JSON_BYTES: usize = 16 << 20;
/// About what a JSON value takes in a container that grows. Its size depends on the features of `serde_json`.
const JSON_VALUE_BYTES: usize = 3 * size_of::<Json>();

pub(super) type Id = u32;

pub(super) enum Node<'a> {
    /// Also bytes and very large integers, which nothing here needs.
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(&'a str),
    /// A list, a tuple or a set.
    List(Vec<Id>),
    /// Keys and values by turns.
    Dict(Vec<Id>),
    /// The module and the name of a class or a function.
    Class(Box<[&'a str; 2]>),
    Call(Box<Call>),
    /// How `torch.save` refers to a storage.
    Persistent(Id),
}

/// A call that Python would make.
pub(super) struct Call {
    pub class: Id,
    pub args: Id,
    pub state: Option<Id>,
    /// What is added to the result, as in a [`Node::List`] or a [`Node::Dict`].
    pub items: Vec<Id>,
}

pub(super) struct Pickle<'a> {
    pub nodes: Vec<Node<'a>>,
    pub root: Id,
}

impl Pickle<'_> {
    pub fn root(&self) -> Value<'_> {
        Value { nodes: &self.nodes, id: self.root }
    }
}

/// One value of a pickle. Its methods give `None` if it is of another kind.
#[derive(Clone, Copy)]
pub(super) struct Value<'a> {
    nodes: &'a [Node<'a>],
    id: Id,
}

impl<'a> Value<'a> {
    fn node(self) -> &'a Node<'a> {
        &self.nodes[self.id as usize]
    }

    fn at(self, id: Id) -> Self {
        Self { id, ..self }
    }

    pub fn count(self) -> Option<u64> {
        match self.node() {
            Node::Int(number) => u64::try_from(*number).ok(),
            _ => None,
        }
    }

    pub fn name(self) -> Option<&'a str> {
        match self.node() {
            Node::Text(text) if text.len() <= MAX_NAME_BYTES => Some(text),
            _ => None,
        }
    }

    pub fn items(self) -> Option<impl ExactSizeIterator<Item = Self>> {
        let Node::List(items) = self.node() else { return None };
        Some(items.iter().map(move |&id| self.at(id)))
    }

    pub fn item(self, index: usize) -> Option<Self> {
        self.items()?.nth(index)
    }

    /// Of a `dict` or an `OrderedDict`.
    pub fn entries(self) -> Option<impl ExactSizeIterator<Item = (Self, Self)>> {
        let items = match self.node() {
            Node::Dict(items) => items,
            Node::Call(call) if self.at(call.class).class_name() == Some("OrderedDict") => &call.items,
            _ => return None,
        };
        Some(items.as_chunks().0.iter().map(move |&[key, value]| (self.at(key), self.at(value))))
    }

    /// Without its module.
    pub fn class_name(self) -> Option<&'a str> {
        let Node::Class(class) = self.node() else { return None };
        Some(class[1])
    }

    /// The name of what is called, and the arguments.
    pub fn call(self) -> Option<(&'a str, Self)> {
        let Node::Call(call) = self.node() else { return None };
        Some((self.at(call.class).class_name()?, self.at(call.args)))
    }

    pub fn persistent_id(self) -> Option<Self> {
        let Node::Persistent(id) = self.node() else { return None };
        Some(self.at(*id))
    }

    /// An attribute of an object.
    pub fn field(self, name: &str) -> Option<Self> {
        // PyTorch's records have a few. Without a limit, one large state could be searched once for each byte.
        const MAX_FIELDS: usize = 32;
        let Node::Call(call) = self.node() else { return None };
        let mut fields = self.at(call.state?).entries()?.take(MAX_FIELDS);
        fields.find(|(key, _)| key.name() == Some(name)).map(|(_, value)| value)
    }

    /// A `torch.Size`, or a tuple like one.
    pub fn sizes(self) -> Option<Vec<u64>> {
        let tuple = match self.call() {
            Some(("Size", args)) => args.item(0)?,
            _ => self,
        };
        let sides = tuple.items().filter(|sides| sides.len() <= MAX_AXES)?;
        sides.map(Self::count).collect()
    }

    /// Its plain data, unless that is too much. An object becomes its attributes; a class or an enum becomes null.
    pub fn to_json(self) -> Option<Json> {
        self.unfold(0, &mut { MAX_JSON_BYTES })
    }

    fn unfold(self, depth: usize, budget: &mut usize) -> Option<Json> {
        *budget = budget.checked_sub(JSON_VALUE_BYTES)?;
        Some(match self.node() {
            _ if depth > MAX_JSON_DEPTH => Json::Null,
            Node::Bool(value) => (*value).into(),
            Node::Int(value) => (*value).into(),
            Node::Float(value) => (*value).into(),
            Node::Text(text) => {
                *budget = budget.checked_sub(text.len())?;
                (*text).into()
            }
            Node::List(_) => self.items()?.map(|item| item.unfold(depth + 1, budget)).collect::<Option<_>>()?,
            Node::Dict(_) => {
                let mut map = Map::new();
                for (key, value) in self.entries()? {
                    let key = key.name().unwrap_or_default();
                    *budget = budget.checked_sub(key.len())?;
                    map.insert(key.to_owned(), value.unfold(depth + 1, budget)?);
                }
                map.into()
            }
            Node::Call(call) => match call.state {
                Some(state) => self.at(state).unfold(depth + 1, budget)?,
                None => Json::Null,
            },
            Node::None | Node::Class(_) | Node::Persistent(_) => Json::Null,
        })
    }
}
