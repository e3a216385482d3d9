//! The layers that can be added to a graph.

use std::ops::Range;

use flatshard_kernels::ops::{Activation, FP8_MULTIPLE};
use flatshard_kernels::{Result, ensure};

use super::node::Op;
use super::{Graph, check_not_split};
use crate::batch::InputKind;
use crate::builder::Builder;
use crate::handles::{Ids, Rows, Shape, Value};
use crate::layers::attention::{Attention, AttentionConfig};
use crate::layers::chunked_mlp::declare_mlp;
use crate::layers::custom::{Custom, Layer, LayerBuilder};
use crate::layers::dropout::Dropout;
use crate::layers::elementwise::{Columns, Concat, Multiply, Scale, Softmax};
use crate::layers::embedding::{Embedding, EmbeddingConfig};
use crate::layers::experts::{ExpertsConfig, Mixture};
use crate::layers::linear::{Linear, LinearConfig, Partition};
use crate::layers::mlp::MlpConfig;
use crate::layers::norm::{Norm, NormConfig};
use crate::layers::pooling::{Pool, Pooling};
use crate::layers::rope::RopeConfig;
use crate::parallel::OnAllRows;

impl Graph<'_> {
    /// `x · Wᵀ + b`. It can be in FP8 if it has a row for each token, and both its widths are multiples of 16.
    ///
    /// Under tensor parallelism every rank has all of `W`, and multiplies its own tokens.
    pub fn linear(&mut self, x: Value, config: &LinearConfig) -> Value {
        self.agree_on("linear", config);
        self.add_layer(&[x], x.shape.with_cols(config.out_features()), |graph| {
            let partition = Partition::whole(&on_its_own(config), x.shape.cols)?;
            Ok(Op::other(Linear::declare(&mut graph.builder, &partition)))
        })
    }

    /// Megatron's `ColumnParallelLinear`: each tensor-parallel rank computes some of the columns. The config has the widths
    /// of the whole layer, which need not divide by the ranks.
    ///
    /// Only activations, dropout, sums and products may come between it and a
    /// [`row_parallel_linear`](Self::row_parallel_linear).
    pub fn column_parallel_linear(&mut self, x: Value, config: &LinearConfig) -> Value {
        self.agree_on("linear", config);
        let config = on_its_own(config);
        self.add_any_layer(&[x], x.shape.with_cols(config.out_features()), true, |graph| {
            check_not_split(&[x])?;
            check_not_merged(&config)?;
            let partition = Partition::by_outputs(&graph.builder, &config, x.shape.cols, &[config.out_features()])?;
            Ok(Op::other(Linear::declare(&mut graph.builder, &partition)))
        })
    }

    /// Megatron's `RowParallelLinear`, for an `x` whose columns are cut across the ranks. Their products are summed.
    pub fn row_parallel_linear(&mut self, x: Value, config: &LinearConfig) -> Value {
        self.agree_on("linear", config);
        let config = on_its_own(config);
        self.add_any_layer(&[x], x.shape.with_cols(config.out_features()), false, |graph| {
            let remedy = "put a `Graph::column_parallel_linear` before it, or use `Graph::linear`";
            ensure!(x.is_split, "{} is row-parallel, and its input is not cut across ranks; {remedy}", config.name());
            check_not_merged(&config)?;
            let partition = Partition::by_inputs(&graph.builder, &config, x.shape.cols)?;
            Ok(Op::other(Linear::declare(&mut graph.builder, &partition)))
        })
    }

    /// The table's row for each id.
    pub fn embedding(&mut self, ids: Ids, config: &EmbeddingConfig) -> Value {
        self.agree_on("embedding", config);
        self.add_layer(&[], Shape { rows: ids.rows, cols: config.embedding_dim }, |graph| {
            let index = graph.id.index_of(ids.handle)?;
            let input = &mut graph.inputs[index];
            let seq_length = graph.builder.options.seq_length;
            ensure!(
                input.kind != InputKind::Positions || seq_length <= config.num_embeddings,
                "{} has {} positions, too few for a sequence length of {seq_length}",
                config.name,
                config.num_embeddings
            );
            input.limit = input.limit.min(config.num_embeddings);
            Embedding::declare(&mut graph.builder, config, index, input).map(Op::other)
        })
    }

    /// RMSNorm or LayerNorm.
    pub fn norm(&mut self, x: Value, config: &NormConfig) -> Value {
        self.agree_on("norm", config);
        self.add_layer(&[x], x.shape, |graph| Norm::declare(&mut graph.builder, config, x.shape.cols).map(Op::Norm))
    }

    /// Self-attention within each sample, with its projections.
    pub fn attention(&mut self, x: Value, config: &AttentionConfig) -> Value {
        self.agree_on("attention", config);
        self.looks_ahead |= !config.is_causal;
        self.add_layer(&[x], x.shape.with_cols(config.out.out_features()), |graph| {
            check_has_tokens("attention", x)?;
            let attention = Attention::declare(&mut graph.builder, &mut graph.ropes, config, x.shape.cols)?;
            Ok(Op::Sublayer(Box::new(attention)))
        })
    }

    /// A feed-forward network.
    pub fn mlp(&mut self, x: Value, config: &MlpConfig) -> Value {
        self.agree_on("MLP", config);
        self.add_layer(&[x], x.shape.with_cols(config.down.out_features()), |graph| {
            declare_mlp(&mut graph.builder, config, x.shape.cols).map(Op::Sublayer)
        })
    }

    /// A mixture of experts. Padding goes to no expert, and gives zeros.
    pub fn experts(&mut self, x: Value, config: &ExpertsConfig) -> Value {
        self.agree_on("mixture", config);
        self.add_layer(&[x], x.shape, |graph| {
            check_has_tokens("a mixture of experts", x)?;
            let mixture = Mixture::declare(&mut graph.builder, &mut graph.pools, config, x.shape.cols)?;
            Ok(Op::Sublayer(Box::new(mixture)))
        })
    }

    /// RoPE on each head of `x`, for a mixer of one's own. Attention has [`AttentionConfig::rope`].
    pub fn rope(&mut self, x: Value, head_dim: usize, config: &RopeConfig) -> Value {
        self.agree_on("RoPE", (head_dim, config));
        self.add_layer(&[x], x.shape, |graph| {
            check_has_tokens("RoPE", x)?;
            config.check(head_dim)?;
            ensure!(x.shape.cols.is_multiple_of(head_dim), "RoPE is given {}, not heads of {head_dim}", x.shape);
            Ok(Op::other(graph.ropes.declare(&mut graph.builder, config, head_dim)))
        })
    }

    /// In training, zeroes each element with this probability, and scales the others up to keep the mean.
    pub fn dropout(&mut self, x: Value, probability: f32) -> Value {
        self.agree_on("dropout", probability);
        if probability == 0.0 {
            return x;
        }
        self.add_elementwise(&[x], |graph| {
            let dropout = Dropout::declare(&mut graph.builder, probability)?;
            Ok(Op::Dropout(if x.is_split { dropout.on_share_of(x.shape.cols) } else { dropout }))
        })
    }

    /// A function of each element.
    pub fn activation(&mut self, x: Value, activation: Activation) -> Value {
        self.agree_on("activation", activation);
        self.add_elementwise(&[x], |_| Ok(Op::other(activation)))
    }

    /// The softmax of each row.
    pub fn softmax(&mut self, x: Value) -> Value {
        self.add_layer(&[x], x.shape, |_| Ok(Op::other(Softmax)))
    }

    /// `a + b`, which have one shape.
    pub fn add(&mut self, a: Value, b: Value) -> Value {
        self.add_elementwise(&[a, b], |_| check_same_shape("add", a, b).map(|()| Op::Add))
    }

    /// `a * b`, element by element.
    pub fn multiply(&mut self, a: Value, b: Value) -> Value {
        self.add_elementwise(&[a, b], |_| check_same_shape("multiply", a, b).map(|()| Op::other(Multiply)))
    }

    /// `factor * x`
    pub fn scale(&mut self, x: Value, factor: f32) -> Value {
        self.agree_on("scale", factor);
        self.add_elementwise(&[x], |_| Ok(Op::other(Scale(factor))))
    }

    /// The columns of `a`, and then those of `b`.
    pub fn concat(&mut self, a: Value, b: Value) -> Value {
        self.add_layer(&[a, b], a.shape.with_cols(a.shape.cols.saturating_add(b.shape.cols)), |_| {
            ensure!(a.shape.rows == b.shape.rows, "cannot concatenate {} and {}", a.shape, b.shape);
            Ok(Op::other(Concat))
        })
    }

    /// Some columns of `x`.
    pub fn slice_cols(&mut self, x: Value, cols: Range<usize>) -> Value {
        self.agree_on("slice", &cols);
        self.add_layer(&[x], x.shape.with_cols(cols.len()), |_| {
            ensure!(cols.end <= x.shape.cols, "{} has no columns {cols:?}", x.shape);
            Ok(Op::other(Columns(cols)))
        })
    }

    /// One row for each sample, from those of its tokens.
    pub fn pool(&mut self, x: Value, pooling: Pooling) -> Value {
        self.agree_on("pooling", pooling);
        let output = Shape::samples(x.shape.cols);
        self.add_layer(&[x], output, |graph| {
            check_has_tokens("pooling", x)?;
            let declare = |builder: &mut Builder| Ok(Pool::declare(builder, pooling));
            OnAllRows::declare(&mut graph.builder, &[x.shape], output, declare).map(Op::Other)
        })
    }

    /// A layer of one's own, which `declare` makes, with an output of this shape.
    ///
    /// It may mix tokens, so under tensor or context parallelism every rank runs it on all of them.
    pub fn layer<L: Layer<N>, const N: usize>(
        &mut self,
        x: [Value; N],
        output: Shape,
        declare: impl FnOnce(&mut LayerBuilder) -> Result<L>,
    ) -> Value {
        self.has_own_layers = true;
        self.add_layer(&x, output, |graph| {
            let declare = |builder: &mut Builder| declare(&mut LayerBuilder(builder)).map(Custom);
            OnAllRows::declare(&mut graph.builder, &x.map(Value::shape), output, declare).map(Op::Other)
        })
    }
}

/// A linear layer outside attention or an MLP is not padded for the sake of FP8.
fn on_its_own(config: &LinearConfig) -> LinearConfig {
    let mut config = config.clone();
    config.allow_fp8 &=
        [config.in_features, config.out_features()].iter().all(|width| width.is_multiple_of(FP8_MULTIPLE));
    config
}

fn check_not_merged(config: &LinearConfig) -> Result<()> {
    let name = config.name();
    ensure!(config.parts.len() == 1, "{name} is merged, so it cannot be cut across ranks; add each part as a layer");
    Ok(())
}

fn check_has_tokens(layer: &str, x: Value) -> Result<()> {
    ensure!(x.shape.rows == Rows::Tokens, "{layer} needs a row for each token, and is given {}", x.shape);
    Ok(())
}

fn check_same_shape(verb: &str, a: Value, b: Value) -> Result<()> {
    ensure!(a.shape == b.shape, "cannot {verb} {} and {}; nothing is broadcast", a.shape, b.shape);
    Ok(())
}
