//! A spec in words, which the ranks compare before they start.

use super::{Fill, ModelSpec, ParamSpec, UnitSpec, Visit};
use crate::MeshAxis;

impl ModelSpec {
    /// What all ranks must agree on. Activations may differ, as micro-batch sizes may.
    pub(crate) fn settings(&self) -> Vec<(String, String)> {
        let mut settings = Vec::from_iter(self.lora.iter().map(|lora| ("LoRA".into(), format!("{lora:?}"))));
        for param in &self.params {
            settings.push((format!("parameter {}", param.name), param.setting()));
        }
        for (index, unit) in self.units.iter().enumerate() {
            settings.push((format!("unit {index}"), unit.setting()));
        }
        settings.push(("adjacent parameters".into(), list(self.stacks.iter().map(|stack| list(&stack.members)))));
        settings.push(("their padding".into(), list(self.stacks.iter().map(|stack| list(&stack.padding)))));
        let route = self.visits().into_iter().map(|visit| match visit {
            Visit::Forward(unit) => format!("forward {}", unit.0),
            Visit::Backward(unit) => format!("backward {}", unit.0),
        });
        settings.push(("route".into(), list(route)));
        settings.extend(self.shared_settings.iter().cloned());
        settings
    }
}

impl UnitSpec {
    fn setting(&self) -> String {
        let Self { id: _, name, opens, backward_without_weights, collectives: _, forward_only } = self;
        let flags = flags(&[
            (*backward_without_weights, "backward without weights"),
            (self.communicates_along(MeshAxis::Context), "context collectives"),
            (self.communicates_along(MeshAxis::Tensor), "tensor collectives"),
            (self.communicates_along(MeshAxis::Expert), "communicates"),
            (*forward_only, "forward only"),
        ]);
        format!("{name}, opens {}{flags}", list(opens.iter().map(|other| other.0)))
    }
}

impl ParamSpec {
    fn setting(&self) -> String {
        let flags = flags(&[
            (self.frozen, "frozen"),
            (self.is_base, "base"),
            (self.is_embedding_or_output, "embedding or output"),
            (self.keep_f32, "fp32"),
            (self.allows_fp8, "fp8"),
            (self.allows_new_rows, "new rows"),
            (self.allows_missing, "may be missing"),
            (self.experts, "experts"),
            (self.has_partial_gradient, "partial gradient"),
            (!self.has_gradient_kernels, "no gradient kernels"),
        ]);
        let init = match self.init.0 {
            Fill::Constant(value) => format!("constant {value}"),
            Fill::Normal(deviation) => format!("normal {deviation}"),
        };
        let decay = self.weight_decay.map_or("default".into(), |decay| decay.to_string());
        let mut shape = list(&self.shape);
        if let Some(split) = &self.split {
            shape += &format!(", dimension {} split as {}", split.dim, list(&split.sections));
        }
        let Self { index, unit, rate_factor, .. } = self;
        format!("{shape}{flags} (number {index}, unit {}, {init}, rate × {rate_factor}, decay {decay})", unit.0)
    }
}

fn list(items: impl IntoIterator<Item = impl ToString>) -> String {
    let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    format!("[{}]", items.join(", "))
}

/// The names of those that are set, each after a comma.
fn flags(flags: &[(bool, &str)]) -> String {
    flags.iter().filter(|(is_set, _)| *is_set).flat_map(|(_, name)| [", ", name]).collect()
}
