//! What describes a mixture of experts.

use flatshard_kernels::ops::Activation;
use flatshard_kernels::{Result, ensure};

use crate::builder::check_size;
use crate::layers::linear::INIT_STD;
use crate::parallel::sizes_that_divide;

const MOST_EXPERTS: usize = 1 << 14;

/// A mixture of gated MLPs, of which a router picks some for each token. No token is dropped.
///
/// Its parameters have the names and shapes that they have in Transformers 5, after `name`: `gate.weight` is
/// `[experts, hidden]`, `experts.gate_up_proj` is `[experts, 2 × intermediate, hidden]`, and `experts.down_proj` is
/// `[experts, hidden, intermediate]`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ExpertsConfig {
    /// What comes before its parameters' names.
    pub name: String,
    /// The width of `x` and `y`.
    pub hidden_size: usize,
    /// That within one expert.
    pub intermediate_size: usize,
    /// How many experts there are.
    pub num_experts: usize,
    /// How many of them each token goes to.
    pub top_k: usize,
    /// On the gates.
    pub activation: Activation,
    /// Whether a token's scores are divided by their sum.
    pub norm_topk_prob: bool,
    /// What the balance loss is multiplied by: Transformers' `router_aux_loss_coef`.
    pub balance_loss: f32,
    /// Whether that loss is of this layer's tokens alone, as in Megatron, and not of all layers' together.
    pub balance_per_layer: bool,
    /// What the mean of `logsumexp(router logits)²` is multiplied by: Megatron's `moe_z_loss_coeff`.
    pub router_z_loss: f32,
    /// The standard deviation of the weights' initialisation.
    pub init_std: f32,
    /// What replaces that for `down_proj`.
    pub output_init_std: Option<f32>,
}

impl ExpertsConfig {
    /// With SwiGLU, scores that sum to 1, and no balance loss.
    pub fn new(
        name: impl Into<String>,
        hidden_size: usize,
        intermediate_size: usize,
        num_experts: usize,
        top_k: usize,
    ) -> Self {
        Self {
            name: name.into(),
            hidden_size,
            intermediate_size,
            num_experts,
            top_k,
            activation: Activation::Silu,
            norm_topk_prob: true,
            balance_loss: 0.0,
            balance_per_layer: false,
            router_z_loss: 0.0,
            init_std: INIT_STD,
            output_init_std: None,
        }
    }

    /// Sets the function on the gates.
    #[must_use]
    pub fn activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }

    /// Sets whether a token's scores are divided by their sum.
    #[must_use]
    pub fn norm_topk_prob(self, norm_topk_prob: bool) -> Self {
        Self { norm_topk_prob, ..self }
    }

    /// Sets the coefficient of the balance loss.
    #[must_use]
    pub fn balance_loss(self, balance_loss: f32) -> Self {
        Self { balance_loss, ..self }
    }

    /// Sets whether the balance loss is of this layer's tokens alone.
    #[must_use]
    pub fn balance_per_layer(self, balance_per_layer: bool) -> Self {
        Self { balance_per_layer, ..self }
    }

    /// Sets the coefficient of the router's z-loss.
    #[must_use]
    pub fn router_z_loss(self, router_z_loss: f32) -> Self {
        Self { router_z_loss, ..self }
    }

    /// Sets the standard deviation of the weights' initialisation.
    #[must_use]
    pub fn init_std(self, init_std: f32) -> Self {
        Self { init_std, ..self }
    }

    /// Gives `down_proj` a standard deviation of its own.
    #[must_use]
    pub fn output_init_std(self, output_init_std: f32) -> Self {
        Self { output_init_std: Some(output_init_std), ..self }
    }

    /// For an `x` of `cols` columns, and an expert-parallel size of `ranks`.
    pub(super) fn check(&self, cols: usize, ranks: usize) -> Result<()> {
        let &Self { ref name, hidden_size: hidden, num_experts, top_k, balance_loss, .. } = self;
        ensure!(cols == hidden, "{name} takes {hidden} columns, and is given {cols}");
        check_size("an expert's intermediate size", self.intermediate_size)?;
        ensure!(
            (1..=MOST_EXPERTS).contains(&num_experts),
            "{name} must have 1 to {MOST_EXPERTS} experts, not {num_experts}"
        );
        ensure!((1..=num_experts).contains(&top_k), "{name} cannot send a token to {top_k} of {num_experts} experts");
        ensure!(
            balance_loss.is_finite() && balance_loss >= 0.0,
            "the balance loss of {name} needs a coefficient of 0 or more, not {balance_loss}"
        );
        let z_loss = self.router_z_loss;
        ensure!(
            z_loss.is_finite() && z_loss >= 0.0,
            "the z-loss of {name} needs a coefficient of 0 or more, not {z_loss}"
        );
        ensure!(
            num_experts.is_multiple_of(ranks),
            "{num_experts} experts cannot be shared by an expert-parallel size of {ranks}; the sizes that work are {}, \
             if they divide the ranks too",
            sizes_that_divide(num_experts)
        );
        Ok(())
    }
}
