//! A graph's layers, and the values between them. Both are known by their indices.

use crate::buffer::Buffer;
use crate::handles::Shape;
use crate::layers::dropout::Dropout;
use crate::layers::elementwise::Add;
use crate::layers::experts::Dispatcher;
use crate::layers::loss::{LossKind, LossLayer};
use crate::layers::norm::Norm;
use crate::layers::operation::{Needs, Operation};
use crate::layers::residual::Residual;
use crate::layers::sublayer::Sublayer;

/// A layer. Those that take part in fusions can be told apart.
pub(crate) enum Op {
    Add,
    Dropout(Dropout),
    Norm(Norm),
    Residual(Box<Residual>),
    Sublayer(Box<dyn Sublayer>),
    Other(Box<dyn Operation>),
}

impl Op {
    pub fn other(operation: impl Operation + 'static) -> Self {
        Self::Other(Box::new(operation))
    }

    pub fn dispatcher(&self) -> Option<&Dispatcher> {
        match self {
            Self::Residual(residual) => residual.sublayer.dispatcher(),
            Self::Sublayer(sublayer) => sublayer.dispatcher(),
            _ => None,
        }
    }

    pub fn operation(&self) -> &dyn Operation {
        match self {
            Self::Add => &Add,
            Self::Dropout(dropout) => dropout,
            Self::Norm(norm) => norm,
            Self::Residual(residual) => &**residual,
            Self::Sublayer(sublayer) => sublayer,
            Self::Other(other) => &**other,
        }
    }
}

pub(crate) enum Work {
    Layer { op: Op, output: usize },
    Loss { loss: LossLayer, index: usize },
}

pub(crate) struct Node {
    pub work: Work,
    pub inputs: Vec<usize>,
    pub unit: usize,
    /// Whether it, or a layer that it depends on, has trained parameters.
    pub has_backward: bool,
}

impl Node {
    pub fn op(&self) -> Option<&Op> {
        match &self.work {
            Work::Layer { op, .. } => Some(op),
            Work::Loss { .. } => None,
        }
    }

    pub fn output(&self) -> Option<usize> {
        match self.work {
            Work::Layer { output, .. } => Some(output),
            Work::Loss { .. } => None,
        }
    }

    pub fn needs(&self) -> Needs {
        match &self.work {
            Work::Layer { op, .. } => op.operation().needs(),
            Work::Loss { loss, .. } => {
                Needs { reads_x: true, reads_weights: matches!(loss.kind, LossKind::Head(_)), ..Needs::default() }
            }
        }
    }

    /// Whether it is a residual connection whose add `next` makes. See Note [The next norm does the residual add].
    pub fn leaves_add_to(&self, next: &Self) -> bool {
        matches!(self.op(), Some(Op::Residual(_)))
            && matches!(next.op(), Some(Op::Residual(_) | Op::Norm(_)))
            && self.output() == Some(next.inputs[0])
    }
}

pub(crate) struct ValueInfo {
    pub shape: Shape,
    pub is_split: bool,
    /// If the batch gives it: the index of that input, and its memory.
    pub input: Option<(usize, Buffer)>,
    /// Whether the caller may read it, and give it a gradient.
    pub is_output: bool,
    /// Whether it depends on trained parameters.
    pub needs_grad: bool,
}

/// For each of `values` values, the nodes that read it, in their order and once for each time.
pub(crate) fn readers(nodes: &[Node], values: usize) -> Vec<Vec<usize>> {
    let mut readers = vec![Vec::new(); values];
    for (index, node) in nodes.iter().enumerate() {
        for &input in &node.inputs {
            readers[input].push(index);
        }
    }
    readers
}
