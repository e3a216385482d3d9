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
pub struct Experts {
    /// What comes before its parameters' names.
    pub name: String,
    /// The width of `x` and `y`.
    pub hidden: usize,
    /// That within one expert.
    pub intermediate: usize,
    /// How many experts there are.
    pub num_experts: usize,
    /// How many of them each token goes to.
    pub top_k: usize,
    /// On the gates.
    pub activation: Activation,
    /// Whether a token's scores are divided by their sum: Transformers' `norm_topk_prob`.
    pub renormalizes: bool,
    /// What the balance loss is multiplied by: Transformers' `router_aux_loss_coef`.
    pub balance_loss: f32,
    /// Whether that loss is of this layer's tokens alone, as in Megatron, and not of all layers' together.
    pub balances_alone: bool,
    /// What the mean of `logsumexp(router logits)²` is multiplied by: Megatron's `moe_z_loss_coeff`.
    pub z_loss: f32,
    /// The standard deviation of the weights' initialisation.
    pub init_std: f32,
    /// What replaces that for `down_proj`.
    pub output_init_std: Option<f32>,
}

impl Experts {
    /// With SwiGLU, scores that sum to 1, and no balance loss.
    pub fn new(name: impl Into<String>, hidden: usize, intermediate: usize, num_experts: usize, top_k: usize) -> Self {
        Self {
            name: name.into(),
            hidden,
            intermediate,
            num_experts,
            top_k,
            activation: Activation::Silu,
            renormalizes: true,
            balance_loss: 0.0,
            balances_alone: false,
            z_loss: 0.0,
            init_std: INIT_STD,
            output_init_std: None,
        }
    }

    /// Sets whether a token's scores are divided by their sum.
    #[must_use]
    pub fn renormalize(self, renormalizes: bool) -> Self {
        Self { renormalizes, ..self }
    }

    /// Sets the coefficient of the balance loss.
    #[must_use]
    pub fn balance_loss(self, balance_loss: f32) -> Self {
        Self { balance_loss, ..self }
    }

    /// Sets the standard deviation of the weights' initialisation.
    #[must_use]
    pub fn init_std(self, init_std: f32) -> Self {
        Self { init_std, ..self }
    }

    /// For an `x` of `cols` columns, and an expert-parallel size of `ranks`.
    pub(super) fn check(&self, cols: usize, ranks: usize) -> Result<()> {
        let &Self { ref name, hidden, num_experts, top_k, balance_loss, .. } = self;
        ensure!(cols == hidden, "{name} takes {hidden} columns, and is given {cols}");
        check_size("an expert's intermediate size", self.intermediate)?;
        ensure!(
            (1..=MOST_EXPERTS).contains(&num_experts),
            "{name} must have 1 to {MOST_EXPERTS} experts, not {num_experts}"
        );
        ensure!((1..=num_experts).contains(&top_k), "{name} cannot send a token to {top_k} of {num_experts} experts");
        ensure!(
            balance_loss.is_finite() && balance_loss >= 0.0,
            "the balance loss of {name} needs a coefficient of 0 or more, not {balance_loss}"
        );
        let z_loss = self.z_loss;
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
