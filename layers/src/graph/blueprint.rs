//! A finished graph: a model as shapes only.

use std::collections::BTreeSet;
use std::fmt;
use std::ops::Range;

use flatshard_checkpoints::hf::{Lora, lora};
use flatshard_fsdp::{ActivationId, UnitId, Visit};
use flatshard_kernels::ops::TokenSpan;
use flatshard_kernels::{Result, ensure};

use super::Graph;
use super::fuse::fuse_residuals;
use super::memory::{Placement, place};
use super::node::{Node, ValueInfo, readers};
use crate::batch::Input;
use crate::builder::{Builder, Collective, FirstGraph, Parameter, U32};
use crate::context::LayoutBuffers;
use crate::handles::{GraphId, Rows};
use crate::layers::rope::Ropes;
use crate::options::ModelOptions;
use crate::parallel::{Pass, Scope};

pub(crate) struct UnitPlan {
    pub id: UnitId,
    pub nodes: Range<usize>,
    pub has_backward: bool,
}

/// A model that is declared and has no memory yet. [`Model::new`](crate::Model::new) joins it to the engine that was
/// built from its spec.
pub struct Blueprint {
    pub(crate) id: GraphId,
    pub(crate) options: ModelOptions,
    pub(crate) inputs: Vec<Input>,
    pub(crate) values: Vec<ValueInfo>,
    pub(crate) nodes: Vec<Node>,
    pub(crate) units: Vec<UnitPlan>,
    /// By value: the node that writes it, and those that read it.
    pub(crate) writers: Vec<Option<usize>>,
    pub(crate) readers: Vec<Vec<usize>>,
    pub(crate) placement: Placement,
    pub(crate) layout: LayoutBuffers,
    pub(crate) ropes: Ropes,
    pub(crate) activations: Vec<ActivationId>,
    pub(crate) parameters: Vec<Parameter>,
    pub(crate) tied_heads: Vec<[String; 2]>,
    pub(crate) as_first_graph: FirstGraph,
}

impl Graph<'_> {
    /// Ends the graph, and declares its memory. It returns the first mistake that was made in it.
    pub fn finish(self) -> Result<Blueprint> {
        let Self {
            id,
            mut builder,
            inputs,
            values,
            nodes,
            ropes,
            pools,
            positions,
            looks_ahead,
            has_own_layers,
            mistake,
            ..
        } = self;
        if let Some(mistake) = mistake {
            return Err(mistake);
        }
        check(&builder, &nodes, &values)?;
        let nodes = fuse_residuals(&mut builder, nodes, &values);
        let placement = place(&mut builder, &nodes, &values);
        let balance = pools.declare(&mut builder);
        let units = plan_units(&mut builder, &nodes, &placement);

        builder.rows = Rows::Tokens;
        builder.scope = Scope::Whole;
        let layout = LayoutBuffers {
            positions,
            balance,
            spans: builder.options.generation.map(|_| builder.unshared("token spans", U32, TokenSpan::WORDS)),
            sample_starts: builder.unshared("sample starts", U32, 1),
            sample_ends: (looks_ahead || has_own_layers).then(|| builder.unshared("sample ends", U32, 1)),
            attention_mask: has_own_layers.then(|| builder.unshared("attention mask", U32, 1)),
            dropout_keys: (builder.dropout_sites > 0).then(|| {
                [Rows::Tokens, Rows::Samples].map(|rows| {
                    builder.rows = rows;
                    builder.unshared("dropout keys", U32, 2)
                })
            }),
        };
        let mut writers = vec![None; values.len()];
        for (index, node) in nodes.iter().enumerate() {
            if let Some(output) = node.output() {
                writers[output] = Some(index);
            }
        }
        Ok(Blueprint {
            id,
            as_first_graph: builder.as_first_graph(),
            activations: builder.allocate(),
            options: builder.options,
            parameters: builder.parameters,
            tied_heads: builder.tied_heads,
            readers: readers(&nodes, values.len()),
            writers,
            inputs,
            values,
            nodes,
            units,
            placement,
            layout,
            ropes,
        })
    }
}

fn check(builder: &Builder, nodes: &[Node], values: &[ValueInfo]) -> Result<()> {
    let Builder { options, parameters, .. } = builder;
    let has_result = nodes.iter().any(|node| node.output().is_none_or(|output| values[output].is_output));
    ensure!(has_result, "the graph has no result: give it a loss, or mark a layer's value with `Graph::output`");
    options.check_patterns(&Vec::from_iter(parameters.iter().map(|parameter| parameter.name.as_str())))?;
    if let Some(lora) = &options.lora {
        check_targets(lora, &builder.linear_modules)?;
        check_modules_to_save(lora, builder)?;
    }
    let all_are_frozen = !parameters.is_empty() && parameters.iter().all(|parameter| !parameter.is_trained);
    ensure!(options.forward_only || !all_are_frozen, "every parameter is frozen");
    Ok(())
}

fn check_targets(adapters: &Lora, modules: &[String]) -> Result<()> {
    let names = BTreeSet::from_iter(modules.iter().filter_map(|module| module.rsplit('.').next()));
    for target in &adapters.targets {
        ensure!(
            modules.iter().any(|module| lora::names(target, module)),
            "the model has no linear layer {target:?} that can take an adapter; those that can are called {}",
            Vec::from_iter(names).join(", ")
        );
    }
    ensure!(modules.iter().any(|module| lora::adapts(adapters, module)), "the model has no linear layer to adapt");
    Ok(())
}

fn check_modules_to_save(adapters: &Lora, builder: &Builder) -> Result<()> {
    let heads = builder.tied_heads.iter().map(|[head, _]| head);
    let names = builder.parameters.iter().map(|parameter| &parameter.name).chain(heads);
    for module in &adapters.modules_to_save {
        ensure!(
            names.clone().any(|name| lora::is_part_of(name, module)),
            "the model has no module {module:?} to train whole, which LoRA's modules_to_save name; give a part of a \
             parameter's name, such as of {}, or the model that those adapters are for",
            builder.parameters[0].name
        );
    }
    for [head, table] in &builder.tied_heads {
        ensure!(
            lora::is_base(adapters, head) || !lora::is_base(adapters, table),
            "{head} is tied to {table}, so it cannot train whole without that; name both, or merge such an adapter with PEFT"
        );
    }
    Ok(())
}

/// Tells the engine which gathers each unit's backward visit can do without, and which collectives its visits run.
fn plan_units(builder: &mut Builder, nodes: &[Node], placement: &Placement) -> Vec<UnitPlan> {
    let mut units = Vec::new();
    for (index, unit) in builder.units.iter().enumerate() {
        let range = nodes.partition_point(|node| node.unit < index)..nodes.partition_point(|node| node.unit <= index);
        let going_backward = || nodes[range.clone()].iter().filter(|node| node.has_backward);
        let has_backward = going_backward().next().is_some();
        units.push(UnitPlan { id: unit.id, nodes: range.clone(), has_backward });
        if builder.first_graph.is_some() {
            // The first has declared the same collectives, of the same sizes.
            continue;
        }
        if !has_backward {
            builder.spec.forward_only(unit.id);
        } else if !placement.is_recomputed[index] && going_backward().all(|node| !node.needs().reads_weights) {
            builder.spec.backward_without_weights(unit.id);
        }
        for &Collective { pass, axis, element, len } in &unit.collectives {
            if pass == Pass::Forward {
                builder.spec.collective(Visit::Forward(unit.id), axis, element, len);
            }
            if pass == Pass::Backward || placement.is_recomputed[index] {
                builder.spec.collective(Visit::Backward(unit.id), axis, element, len);
            }
        }
    }
    units
}

impl Blueprint {
    /// The elements of all parameters.
    pub fn parameter_count(&self) -> u64 {
        self.parameters.iter().map(elements).sum()
    }

    /// The elements of the parameters that are not frozen.
    pub fn trained_parameter_count(&self) -> u64 {
        self.parameters.iter().filter(|parameter| parameter.is_trained).map(elements).sum()
    }
}

fn elements(parameter: &Parameter) -> u64 {
    parameter.shape.iter().fold(1, |product, &size| product.saturating_mul(size as u64))
}

impl fmt::Debug for Blueprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Blueprint")
            .field("options", &self.options)
            .field("units", &self.units.len())
            .field("parameter_count", &self.parameter_count())
            .finish_non_exhaustive()
    }
}
