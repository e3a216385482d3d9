//! What an optimizer asks of the engine, which the plan makes room for.

use flatshard_kernels::{DType, Result, ensure};

use super::Optimizer;
use crate::{ModelSpec, ParamSpec};

const MOST_STATES: usize = 64;
const MOST_SUMS: usize = 64;
const MOST_WORKSPACE_BYTES: usize = 1 << 48;

/// What an optimizer needs to see of one parameter beyond a rank's own shard. See [`Optimizer::prepare`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Needs {
    /// The bytes of workspace for each matrix, if it needs those whole.
    pub(crate) workspace_bytes: Option<usize>,
    pub(crate) sums: usize,
    pub(crate) dtype: DType,
}

impl Default for Needs {
    fn default() -> Self {
        Self { workspace_bytes: None, sums: 0, dtype: DType::F32 }
    }
}

impl Needs {
    /// Nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Has [`Optimizer::transform`] called for each matrix in its last two dimensions, with so many bytes to work in.
    pub fn whole_matrices(self, workspace_bytes: usize) -> Self {
        Self { workspace_bytes: Some(workspace_bytes), ..self }
    }

    /// So many [sums](crate::Shard::sum) over the whole tensor. The host waits for them.
    pub fn sums(self, sums: usize) -> Self {
        Self { sums, ..self }
    }

    /// The type of the [direction](crate::Shard::direction): fp32 unless this says otherwise, and one for all parameters.
    pub fn direction_dtype(self, dtype: DType) -> Self {
        Self { dtype, ..self }
    }

    pub(crate) fn is_any(self) -> bool {
        self.workspace_bytes.is_some() || self.sums > 0
    }
}

/// One of an optimizer's states.
#[derive(Clone, Debug)]
pub(crate) struct StateSpec {
    pub(crate) dtype: DType,
    /// The indices of the trained parameters that do not have it, in order.
    lacking: Vec<usize>,
}

impl StateSpec {
    pub(crate) fn is_of(&self, param: usize) -> bool {
        self.lacking.binary_search(&param).is_err()
    }
}

/// All of an optimizer's answers for one model.
#[derive(Clone, Debug)]
pub(crate) struct OptimizerNeeds {
    pub(crate) states: Vec<StateSpec>,
    /// By parameter, or empty if none needs anything.
    needs: Vec<Needs>,
}

/// So many fp32 states for every parameter, and no more.
impl From<usize> for OptimizerNeeds {
    fn from(states: usize) -> Self {
        let state = StateSpec { dtype: DType::F32, lacking: Vec::new() };
        Self { states: vec![state; states.min(MOST_STATES + 1)], needs: Vec::new() }
    }
}

impl OptimizerNeeds {
    pub(crate) fn of(optimizer: &dyn Optimizer, spec: &ModelSpec) -> Self {
        let state = |name: String| {
            let lacking = spec.params().filter(|param| !param.frozen && !optimizer.has_state(&name, param));
            StateSpec { dtype: optimizer.state_dtype(&name), lacking: lacking.map(|param| param.index).collect() }
        };
        let needs = |param: &ParamSpec| if param.frozen { Needs::new() } else { optimizer.needs(param) };
        Self {
            states: optimizer.state_names().into_iter().map(state).collect(),
            needs: spec.params().map(needs).collect(),
        }
    }

    pub(crate) fn of_param(&self, param: usize) -> Needs {
        self.needs.get(param).copied().unwrap_or_default()
    }

    pub(crate) fn direction_dtype(&self) -> DType {
        self.needs.iter().find(|needs| needs.is_any()).map_or(DType::F32, |needs| needs.dtype)
    }

    pub(crate) fn check(&self, spec: &ModelSpec) -> Result<()> {
        ensure!(self.states.len() <= MOST_STATES, "an optimizer's states per element pass the limit of {MOST_STATES}");
        for StateSpec { dtype, .. } in &self.states {
            ensure!(matches!(dtype, DType::F32 | DType::BF16), "optimizer state cannot be {dtype}: use fp32 or bf16");
        }
        let dtype = self.direction_dtype();
        for (ParamSpec { name, shape, .. }, needs) in spec.params().zip(&self.needs).filter(|(_, needs)| needs.is_any())
        {
            ensure!(
                needs.dtype == dtype && dtype.is_float(),
                "the direction of {name} is {}: give all parameters one floating-point type",
                needs.dtype
            );
            ensure!(needs.sums <= MOST_SUMS, "{} sums over {name} pass the limit of {MOST_SUMS}", needs.sums);
            if let Some(bytes) = needs.workspace_bytes {
                ensure!(shape.len() >= 2, "the optimizer needs whole matrices of {name} {shape:?}, which has none");
                ensure!(bytes <= MOST_WORKSPACE_BYTES, "the workspace for {name} passes the limit of 2^48 bytes");
            }
        }
        Ok(())
    }

    /// What all ranks must agree on, beyond the optimizer's own settings.
    pub(crate) fn settings(&self, spec: &ModelSpec) -> Vec<(String, String)> {
        let describe = |param: &ParamSpec| {
            let Needs { workspace_bytes, sums, dtype } = self.of_param(param.index);
            let lacks = self.states.iter().filter(|state| !state.is_of(param.index)).count();
            let matrices = workspace_bytes.map_or("no matrices".into(), |bytes| format!("matrices with {bytes} bytes"));
            let is_plain = workspace_bytes.is_none() && sums + lacks == 0;
            let name = format!("the optimizer's needs of {}", param.name);
            (!is_plain).then(|| (name, format!("{matrices}, {sums} sums, {dtype}, without {lacks} states")))
        };
        spec.params().filter_map(describe).collect()
    }
}
