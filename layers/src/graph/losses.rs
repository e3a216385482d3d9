//! The losses that can be added to a graph.

use flatshard_kernels::{Result, ensure};

use super::node::Work;
use super::{Graph, check_not_split};
use crate::batch::InputKind;
use crate::builder::{Builder, F32, U32};
use crate::handles::{Loss, Value};
use crate::layers::head::{Head, LmHeadConfig};
use crate::layers::loss::{LossKind, LossLayer};

impl Graph<'_> {
    /// Each row's cross-entropy against its label in [`Batch::labels`](crate::Batch::labels).
    pub fn cross_entropy(&mut self, logits: Value) -> Loss {
        let labels = self.add_labels(logits, logits.shape.cols);
        self.add_loss(logits, labels, |_| Ok(LossKind::CrossEntropy))
    }

    /// A language model's head with its cross-entropy loss. It keeps only a chunk of the logits at a time.
    pub fn lm_head(&mut self, hidden: Value, config: &LmHeadConfig) -> Loss {
        self.agree_on("head", (config, self.options().temperature));
        let labels = self.add_labels(hidden, config.vocab_size);
        self.add_loss(hidden, labels, |builder| {
            Ok(LossKind::Head(Box::new(Head::declare(builder, config, hidden.shape.cols)?)))
        })
    }

    /// Each row's mean squared difference from its values in [`Batch::targets`](crate::Batch::targets).
    pub fn mse_loss(&mut self, predictions: Value) -> Loss {
        let targets = self.add_input("targets", InputKind::Targets, F32, predictions.shape);
        self.add_loss(predictions, targets, |_| Ok(LossKind::SquaredError))
    }

    /// Multiplies a loss by `factor`, to weigh it against the others.
    pub fn scale_loss(&mut self, loss: Loss, factor: f32) {
        self.agree_on("scale of a loss", factor);
        self.attempt(|graph| {
            ensure!(factor.is_finite(), "a loss cannot be scaled by {factor}");
            let wanted = graph.id.index_of(loss.handle)?;
            for node in &mut graph.nodes {
                if let Work::Loss { loss, index } = &mut node.work
                    && *index == wanted
                {
                    loss.factor *= factor;
                }
            }
            Ok(())
        });
    }

    fn add_labels(&mut self, x: Value, classes: usize) -> usize {
        let labels = self.add_input("labels", InputKind::Labels, U32, x.shape.with_cols(1));
        self.inputs[labels].limit = classes;
        labels
    }

    fn add_loss(&mut self, x: Value, targets: usize, declare: impl FnOnce(&mut Builder) -> Result<LossKind>) -> Loss {
        let index = self.losses;
        self.losses += 1;
        self.add_node(&[x], x.shape.rows, |graph| {
            check_not_split(&[x])?;
            let kind = declare(&mut graph.builder)?;
            let loss = LossLayer::declare(&mut graph.builder, kind, targets, graph.inputs[targets].buffer);
            Ok(Work::Loss { loss, index })
        });
        Loss { handle: self.handle(index), targets }
    }
}
