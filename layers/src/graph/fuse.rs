//! Finds the residual connections that a model's author wrote layer by layer, and makes each one operation.

use super::node::{Node, Op, ValueInfo, Work, readers};
use crate::builder::Builder;
use crate::layers::residual::{Branch, Residual};
use crate::parallel::Scope;

pub(super) fn fuse_residuals(builder: &mut Builder, nodes: Vec<Node>, values: &[ValueInfo]) -> Vec<Node> {
    let readers = readers(&nodes, values.len());
    let is_private = |value: usize| readers[value].len() == 1 && !values[value].is_output;
    let mut fused: Vec<Node> = Vec::new();
    for mut node in nodes {
        if let Work::Layer { op: Op::Add, output } = node.work
            && let Some((start, skip)) = find_branch(&fused, &node, is_private)
            && let Some(branch) = into_branch(fused.split_off(start))
        {
            let shape = values[output].shape;
            builder.unit = node.unit;
            builder.rows = shape.rows;
            builder.scope = Scope::Own;
            let residual = Residual::declare(builder, branch, shape.cols);
            node.work = Work::Layer { op: Op::Residual(Box::new(residual)), output };
            node.inputs = vec![skip];
        }
        fused.push(node);
    }
    fused
}

/// Where the branch that ends in `add` starts among the `earlier` nodes, and the value that it starts from.
///
/// A branch is a run of nodes in one unit: perhaps a norm, a sublayer, perhaps a norm, and perhaps dropout. The values
/// between them cease to exist, so nothing else may read those.
fn find_branch(earlier: &[Node], add: &Node, is_private: impl Fn(usize) -> bool) -> Option<(usize, usize)> {
    let mut value = earlier.last()?.output()?;
    let skip = match add.inputs[..] {
        [skip, branch] | [branch, skip] if branch == value => skip,
        _ => return None,
    };
    let mut start = earlier.len();
    // Steps back over the node that wrote `value`, if it is of the right kind.
    let mut take = |is_right: fn(&Op) -> bool| {
        let Some(node) = earlier[..start].last() else { return false };
        let is_next = value != skip && node.output() == Some(value) && is_private(value) && node.unit == add.unit;
        let is_taken = is_next && node.op().is_some_and(is_right);
        if is_taken {
            start -= 1;
            value = node.inputs[0];
        }
        is_taken
    };
    take(|op| matches!(op, Op::Dropout(_)));
    take(|op| matches!(op, Op::Norm(_)));
    let has_sublayer = take(|op| matches!(op, Op::Sublayer(_)));
    take(|op| matches!(op, Op::Norm(_)));
    (has_sublayer && value == skip).then_some((start, skip))
}

fn into_branch(nodes: Vec<Node>) -> Option<Branch> {
    let mut pre = None;
    let mut sublayer = None;
    let mut post = None;
    let mut dropout = None;
    for node in nodes {
        match node.work {
            Work::Layer { op: Op::Norm(norm), .. } if sublayer.is_none() => pre = Some(norm),
            Work::Layer { op: Op::Norm(norm), .. } => post = Some(norm),
            Work::Layer { op: Op::Sublayer(found), .. } => sublayer = Some(found),
            Work::Layer { op: Op::Dropout(found), .. } => dropout = Some(found),
            _ => {}
        }
    }
    Some(Branch { pre, sublayer: sublayer?, post, dropout })
}
