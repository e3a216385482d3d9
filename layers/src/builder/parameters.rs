//! Declares the parameters of layers, and finds those that they share.

use flatshard_fsdp::{Init, ParamId, UnitId};
use flatshard_kernels::{Error, Result, ensure};

use super::Builder;
use crate::handles::Rows;

/// How the ranks that work on one micro-batch use a parameter.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Role {
    /// Each has all of it, and uses it on its own rows.
    OnOwnRows,
    /// Each has all of it, and uses it on all rows.
    OnAllRows,
    /// Each rank of a tensor group has its share of each section of one dimension.
    Split { dim: usize, sections: Vec<usize> },
    /// Each rank of the expert axis has its share of the first dimension, and uses it on the rows that it is sent.
    Experts,
}

#[derive(Clone, Debug)]
pub(crate) struct Parameter {
    pub name: String,
    pub shape: Vec<usize>,
    pub is_trained: bool,
    pub id: ParamId,
    unit: usize,
    role: Role,
}

/// Adjacent parameters, each with its rows of zeros, and their id together.
pub(super) type Stack = (Vec<(ParamId, usize)>, ParamId);

/// The units and weights of a graph, for a second one to use. See Note [Generation has a graph of its own].
#[derive(Clone)]
pub(crate) struct FirstGraph {
    pub units: Vec<UnitId>,
    stacks: Vec<Stack>,
    pub has_fp8_weights: bool,
}

impl Builder<'_> {
    pub fn param(&mut self, name: &str, shape: &[usize], init: Init, role: Role) -> ParamId {
        let name = format!("{}{name}", self.prefix);
        if self.ties {
            match self.tied_param(&name, shape, &role) {
                Ok(id) => return id,
                Err(error) => self.mistake = Some(error),
            }
        } else if self.parameters_by_name.insert(name.clone(), self.parameters.len()).is_some() {
            let remedy = "rename one, or to share it, add the second layer within `Graph::tied`";
            self.mistake = Some(Error::invalid(format_args!("two parameters are named {name}; {remedy}")));
        }
        let id = self.spec.param(self.units[self.unit].id, &name, shape, init);
        let is_trained = !self.options.freezes(&name);
        if !is_trained {
            self.spec.freeze(id);
        }
        if self.options.is_base(&name) {
            self.spec.base_weight(id);
        }
        if let Role::Split { dim, sections } = &role {
            self.spec.split_sections(id, *dim, sections);
        }
        if role == Role::Experts {
            self.spec.experts(id);
        }
        if role != Role::OnAllRows {
            self.spec.partial_gradient(id);
        }
        self.trained_uses += usize::from(is_trained);
        self.parameters.push(Parameter { name, shape: shape.to_vec(), is_trained, id, unit: self.unit, role });
        id
    }

    /// For adjacent parameters, whether any of them is.
    pub fn is_trained(&self, id: ParamId) -> bool {
        match self.stacks.iter().rev().find(|&&(_, stack)| stack == id) {
            Some((members, _)) => members.iter().any(|&(member, _)| self.is_trained(member)),
            None => self.parameters.iter().rev().any(|parameter| parameter.id == id && parameter.is_trained),
        }
    }

    /// The role of a table with a row for each word.
    pub fn vocabulary_role(&self, words: usize) -> Role {
        let ranks = self.options.tensor_parallel;
        if ranks > 1 && words >= ranks { Role::Split { dim: 0, sections: vec![words] } } else { Role::OnOwnRows }
    }

    /// These parameters as one, whose rows lie end to end, with so many rows of zeros after each.
    pub fn adjacent(&mut self, members: Vec<(ParamId, usize)>) -> ParamId {
        if let [(only, 0)] = members[..] {
            return only;
        }
        if let Some(&(_, stack)) = self.stacks.iter().rev().find(|(known, _)| self.ties && *known == members) {
            return stack;
        }
        let stack = self.spec.adjacent_with_padding(&members);
        self.stacks.push((members, stack));
        stack
    }

    /// A parameter whose gradient the engine's own kernels accumulate, which saves the peer transport a buffer.
    pub fn matrix(&mut self, name: &str, shape: &[usize], init: Init, role: Role) -> ParamId {
        let id = self.param(name, shape, init, role);
        // An earlier layer that it is tied to may have kernels of its own.
        if !self.ties {
            self.spec.gradient_kernels(id, false);
        }
        id
    }

    /// An earlier parameter with this whole name and shape, for the current layer too.
    pub fn tied_param(&mut self, name: &str, shape: &[usize], role: &Role) -> Result<ParamId> {
        let found = self.parameters_by_name.get(name).map(|&index| &self.parameters[index]);
        let parameter = found.ok_or_else(|| Error::invalid(format_args!("no earlier parameter is called {name}")))?;
        ensure!(parameter.shape == shape, "{name} is {:?}, so it cannot be tied as {shape:?}", parameter.shape);
        ensure!(
            parameter.role == *role || self.options.model_parallel_size() == 1,
            "{name} cannot be tied here, since the two layers cut it differently across the tensor-parallel and \
             context-parallel ranks; tie it to a layer of its own kind"
        );
        if parameter.unit != self.unit
            && self.first_graph.is_none()
            && !self.units[self.unit].opened.contains(&parameter.unit)
        {
            self.spec.opens(self.units[self.unit].id, self.units[parameter.unit].id);
            self.units[self.unit].opened.push(parameter.unit);
        }
        self.trained_uses += usize::from(parameter.is_trained);
        Ok(parameter.id)
    }

    /// Makes it declare no unit and no parameter, and use those of an earlier graph with the same layers.
    pub fn follow(&mut self, first: &FirstGraph, parameters: &[Parameter]) {
        self.parameters = parameters.iter().map(|known| Parameter { is_trained: false, ..known.clone() }).collect();
        self.parameters_by_name = parameters.iter().map(|known| known.name.clone()).zip(0..).collect();
        self.stacks.clone_from(&first.stacks);
        self.first_graph = Some(first.clone());
        self.ties = true;
    }

    /// What a second graph would take over.
    pub fn as_first_graph(&mut self) -> FirstGraph {
        self.rows = Rows::Tokens;
        FirstGraph {
            units: self.units.iter().map(|unit| unit.id).collect(),
            stacks: self.stacks.clone(),
            has_fp8_weights: self.trains_in_fp8(),
        }
    }
}
