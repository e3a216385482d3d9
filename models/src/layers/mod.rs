//! The parts of a model. Each declares its parameters, and has a forward and a backward pass.

mod attention;
mod block;
mod embedding;
pub(crate) mod fp8;
mod head;
mod linear;
mod mlp;
mod norm;

use flatshard_fsdp::{Init, ModelSpec, ParamId, UnitId};

pub(crate) use self::block::{Block, Saved};
pub(crate) use self::embedding::Embedding;
pub(crate) use self::head::Head;
use crate::Config;

/// A parameter, under its name in Transformers.
#[derive(Clone, Debug)]
pub(crate) struct Parameter {
    pub name: String,
    pub shape: Vec<usize>,
    pub trained: bool,
}

/// Declares parameters in a spec, and keeps a list of them.
pub(crate) struct Parameters<'a> {
    pub spec: &'a mut ModelSpec,
    pub config: &'a Config,
    pub is_frozen: &'a dyn Fn(&str) -> bool,
    pub fp8: bool,
    pub list: Vec<Parameter>,
}

impl Parameters<'_> {
    fn add(&mut self, unit: UnitId, name: String, shape: &[usize], init: Init) -> ParamId {
        let (id, trained) = (self.spec.param(unit, &name, shape, init), !(self.is_frozen)(&name));
        if !trained {
            self.spec.freeze(id);
        }
        self.list.push(Parameter { name, shape: shape.to_vec(), trained });
        id
    }
}
