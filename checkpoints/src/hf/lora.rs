//! LoRA's settings, and the names of its tensors, as PEFT has them.

use flatshard_base::ensure;

use crate::error::Result;

const MOST_RANK: usize = 1 << 14;
const MATRICES: [&str; 2] = [".lora_A.weight", ".lora_B.weight"];

/// Low-rank adapters on a frozen model: a linear layer computes `W·x + scale · B·A·x`. This is PEFT's `LoraConfig`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Lora {
    /// The rows of each `A`, and the columns of each `B`.
    pub rank: usize,
    /// The scale is this over the rank.
    pub alpha: f64,
    /// Whether the scale is `alpha` over the rank's square root instead.
    pub use_rslora: bool,
    /// The modules that get an adapter, by their names or the ends of those. Without any, all linear layers do.
    pub targets: Vec<String>,
    /// Those that get none, and train whole, such as a new head.
    pub modules_to_save: Vec<String>,
}

impl Lora {
    /// On all linear layers, with a scale of 1.
    pub fn new(rank: usize) -> Self {
        Self { rank, alpha: rank as f64, use_rslora: false, targets: Vec::new(), modules_to_save: Vec::new() }
    }

    /// Sets `alpha`.
    #[must_use]
    pub fn alpha(self, alpha: f64) -> Self {
        Self { alpha, ..self }
    }

    /// Sets whether the scale is that of rank-stabilised LoRA.
    #[must_use]
    pub fn use_rslora(self, use_rslora: bool) -> Self {
        Self { use_rslora, ..self }
    }

    /// Sets the modules that get an adapter, such as `q_proj`.
    #[must_use]
    pub fn targets<S: Into<String>>(self, targets: impl IntoIterator<Item = S>) -> Self {
        let mut targets = Vec::from_iter(targets.into_iter().map(Into::into));
        targets.sort();
        targets.dedup();
        Self { targets, ..self }
    }

    /// Sets the modules that train whole.
    #[must_use]
    pub fn modules_to_save<S: Into<String>>(self, modules: impl IntoIterator<Item = S>) -> Self {
        Self { modules_to_save: modules.into_iter().map(Into::into).collect(), ..self }
    }

    /// What an adapter's output is multiplied by.
    pub fn scale(&self) -> f64 {
        let rank = self.rank as f64;
        self.alpha / if self.use_rslora { rank.sqrt() } else { rank }
    }
}

/// Refuses settings that cannot work.
pub fn check(lora: &Lora) -> Result<()> {
    let Lora { rank, alpha, .. } = *lora;
    ensure!((1..=MOST_RANK).contains(&rank), "LoRA's rank must be from 1 to {MOST_RANK}, not {rank}");
    ensure!(alpha > 0.0 && (alpha as f32).is_finite(), "LoRA's alpha is {alpha}: give a positive, finite one");
    Ok(())
}

/// Whether `name` stands for a module, as its whole name or the end of that.
pub fn names(name: &str, module: &str) -> bool {
    module.strip_suffix(name).is_some_and(|start| start.is_empty() || start.ends_with('.'))
}

/// Whether a linear layer of this name gets an adapter.
pub fn adapts(lora: &Lora, module: &str) -> bool {
    let is_target = lora.targets.is_empty() || lora.targets.iter().any(|target| names(target, module));
    is_target && !is_saved_whole(lora, module)
}

/// Whether a parameter belongs to the frozen model.
pub fn is_base(lora: &Lora, param: &str) -> bool {
    module_of(param).is_none() && !is_saved_whole(lora, param)
}

fn is_saved_whole(lora: &Lora, name: &str) -> bool {
    lora.modules_to_save.iter().any(|module| is_part_of(name, module))
}

/// Whether a parameter lies in a module of this name, at any depth.
pub fn is_part_of(param: &str, module: &str) -> bool {
    format!(".{param}.").contains(&format!(".{module}."))
}

/// The names of a module's `A` and `B`.
pub fn matrices_of(module: &str) -> [String; 2] {
    MATRICES.map(|matrix| format!("{module}{matrix}"))
}

/// The module of an `A` or a `B`, and `None` for any other parameter.
pub fn module_of(param: &str) -> Option<&str> {
    MATRICES.iter().find_map(|matrix| param.strip_suffix(matrix))
}
