//! A model as the engine knows it: names and shapes, never values.

mod activation;
mod param;
mod settings;
mod unit;
mod validate;

use flatshard_checkpoints::hf::Lora;
use flatshard_kernels::{Error, Result};

use self::activation::ActivationSpec;
pub use self::activation::{Element, Lifetime};
pub(crate) use self::param::{Fill, Split, Stack};
pub use self::param::{Init, ParamSpec};
pub use self::unit::Visit;
use self::unit::{DeclaredCollective, UnitSpec};
pub(crate) use self::validate::MAX_ELEMENTS;
use crate::MeshAxis;
use crate::ids::{ActivationId, Handle, ParamId, Tag, UnitId, foreign};

/// The units, parameters and activations of a model, and the order in which a micro-batch visits the units.
///
/// It holds only shapes, so no rank ever has the whole model. Mistakes in it are reported when it is planned or built.
///
/// An id holds for the spec that returned it, and for later clones of that. With any other spec or its engine it is an
/// [`InvalidInput`](flatshard_kernels::ErrorKind::InvalidInput) error, even if the two were declared alike.
///
/// ```
/// # use flatshard_fsdp::*;
/// let mut spec = ModelSpec::new();
/// let [embed, block, head] = ["embed", "block", "head"].map(|name| spec.unit(name));
/// spec.param(embed, "embed.weight", [1000, 64], Init::normal(0.02));
/// spec.opens(head, embed); // a tied head
///
/// let parts = ["q", "k", "v"].map(|name| spec.param(block, format!("block.{name}"), [64, 64], Init::normal(0.02)));
/// let qkv = spec.adjacent(&parts); // one [192, 64] matrix, for one matmul
/// spec.learning_rate_factor(qkv, 0.5);
/// assert_eq!(spec.params().map(|param| param.elements()).sum::<usize>(), 1192 * 64);
/// ```
#[derive(Clone, Debug, Default)]
pub struct ModelSpec {
    pub(crate) units: Vec<UnitSpec>,
    pub(crate) params: Vec<ParamSpec>,
    pub(crate) stacks: Vec<Stack>,
    pub(crate) activations: Vec<ActivationSpec>,
    route: Option<Vec<Visit>>,
    lora: Option<Lora>,
    /// The caller's own settings, for the ranks to compare.
    shared_settings: Vec<(String, String)>,
    /// The first one made, such as the use of another spec's id.
    pub(crate) mistake: Option<Error>,
}

impl ModelSpec {
    /// An empty model.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a unit. Unless a [route](Self::route) is given, units run forward in this order, and then backward.
    pub fn unit(&mut self, name: impl Into<String>) -> UnitId {
        let id = UnitId(self.units.len(), Tag::new());
        let name = name.into();
        self.units.push(UnitSpec {
            id,
            name,
            opens: Vec::new(),
            backward_without_weights: false,
            collectives: Vec::new(),
            forward_only: false,
        });
        id
    }

    /// Adds a parameter. Operations see it as a matrix whose columns are its last dimension.
    pub fn param(&mut self, unit: UnitId, name: impl Into<String>, shape: impl AsRef<[usize]>, init: Init) -> ParamId {
        self.check_unit(unit);
        let index = self.params.len();
        let id = ParamId(Handle::Single(index), Tag::new());
        self.params.push(ParamSpec::new(id, index, name.into(), unit, shape.as_ref().to_vec(), init));
        id
    }

    /// Lays parameters of one unit out without a gap, and returns them as one: matrices stacked by rows, or vectors
    /// joined. They keep their own names in checkpoints.
    pub fn adjacent(&mut self, params: &[ParamId]) -> ParamId {
        self.adjacent_with_padding(&Vec::from_iter(params.iter().map(|&param| (param, 0))))
    }

    /// As [`adjacent`](Self::adjacent), with so many rows of zeros after each matrix, or elements after each vector. That
    /// gives fast kernels the sizes that they need, at no cost.
    ///
    /// Only visits see the padding, and only through the returned id. It is never updated or saved. But it counts in the
    /// gradient's norm, so a visit must give it no gradient but zeros.
    pub fn adjacent_with_padding(&mut self, params: &[(ParamId, usize)]) -> ParamId {
        let mut members = Vec::new();
        let mut padding = Vec::new();
        for &(param, zeros) in params {
            self.edit(param, |member| members.push(member.index));
            padding.resize(members.len(), 0);
            if let Some(last) = padding.last_mut() {
                *last = zeros;
            }
        }
        let id = ParamId(Handle::Stack(self.stacks.len()), Tag::new());
        self.stacks.push(Stack { id, members, padding });
        id
    }

    /// Excludes a parameter from training. It then has no gradient or optimizer memory, unless it is adjacent to a
    /// trained one.
    pub fn freeze(&mut self, param: ParamId) {
        self.edit(param, |param| param.frozen = true);
    }

    /// Freezes a parameter and leaves it out of checkpoints, as the model under an adapter is. They hold its fingerprint
    /// instead, so give it its values before [`Fsdp::load`](crate::Fsdp::load), which refuses any others.
    pub fn base_weight(&mut self, param: ParamId) {
        self.freeze(param);
        self.edit(param, |param| param.is_base = true);
    }

    /// Says which adapters the model has, under PEFT's names. Checkpoints and exports record them, and a load refuses
    /// a checkpoint whose adapters have another scale. A graph of layers says so itself.
    pub fn lora(&mut self, lora: &Lora) {
        if self.lora.get_or_insert_with(|| lora.clone()) != lora {
            let message = "a checkpoint records one `Lora`, and the spec is given two; give each model its own spec";
            self.mistake.get_or_insert(Error::invalid(message));
        }
    }

    /// What [`lora`](Self::lora) was given.
    pub fn adapters(&self) -> Option<&Lora> {
        self.lora.as_ref()
    }

    /// Has the ranks compare a setting of the model that no shape shows, such as an activation function. The engine is
    /// not built unless all have the same.
    pub fn same_on_all_ranks(&mut self, name: impl Into<String>, value: impl Into<String>) {
        self.shared_settings.push((name.into(), value.into()));
    }

    /// Says that a parameter is an embedding or a head, which [`Muon`](crate::Muon) leaves to AdamW.
    pub fn embedding_or_output(&mut self, param: ParamId) {
        self.edit(param, |param| param.is_embedding_or_output = true);
    }

    /// Lets a matrix load from a checkpoint in which it has fewer rows, as an embedding has before tokens are added. The
    /// old rows keep their weights and optimizer state. The new ones start as their mean, with a new state.
    pub fn allow_new_rows(&mut self, param: ParamId) {
        self.edit(param, |param| param.allows_new_rows = true);
    }

    /// Lets a checkpoint load that lacks this parameter, as one lacks a head that is added later. The parameter keeps
    /// its values, and its optimizer state starts anew.
    pub fn allow_missing(&mut self, param: ParamId) {
        self.edit(param, |param| param.allows_missing = true);
    }

    /// Keeps a parameter's compute weights in fp32 at every precision.
    pub fn keep_f32(&mut self, param: ParamId) {
        self.edit(param, |param| param.keep_f32 = true);
    }

    /// Lets [`Precision::Fp8`](crate::Precision::Fp8) keep and gather a trained parameter's compute weights in FP8, with
    /// one [scale](crate::Unit::weight_scale), or one for each of its [experts](Self::experts). Adjacent parameters share a
    /// scale, so all of them must allow this.
    pub fn allow_fp8(&mut self, param: ParamId) {
        self.edit(param, |param| param.allows_fp8 = true);
    }

    /// Says that a parameter's first dimension counts experts. Each [expert group](crate::Options::expert_groups) of
    /// ranks then holds and sees only its own equal share of them.
    pub fn experts(&mut self, param: ParamId) {
        self.edit(param, |param| param.experts = true);
    }

    /// Cuts a parameter along one dimension, across the [tensor axis](crate::Options::tensor_parallel). A rank then holds
    /// and sees only its [share](crate::DeviceMesh::share), and its gradient stays there. Checkpoints have it whole.
    pub fn split(&mut self, param: ParamId, dim: usize) {
        self.edit(param, |param| {
            param.split = Some(Split { dim, sections: Vec::from_iter(param.shape.get(dim).copied()) });
        });
    }

    /// The same for a dimension that consists of sections of these sizes, such as queries, keys and values. A rank sees
    /// its share of each, side by side.
    pub fn split_sections(&mut self, param: ParamId, dim: usize, sections: &[usize]) {
        self.edit(param, |param| param.split = Some(Split { dim, sections: sections.to_vec() }));
    }

    /// Says that the ranks which work on one micro-batch each write a part of a parameter's gradient, from their own
    /// tokens, as for a norm under sequence parallelism. Those parts are summed.
    ///
    /// Otherwise they are taken to write the same gradient for the same elements, which is counted once.
    pub fn partial_gradient(&mut self, param: ParamId) {
        self.edit(param, |param| param.has_partial_gradient = true);
    }

    /// Says whether kernels of one's own may write a parameter's gradient, through
    /// [`write_dense`](crate::MainGrad::write_dense) or [`write_sparse`](crate::MainGrad::write_sparse). By default they
    /// may, and [`Transport::Peer`](crate::Transport::Peer) plans a buffer of the parameter's size for them.
    pub fn gradient_kernels(&mut self, param: ParamId, are_used: bool) {
        self.edit(param, |param| param.has_gradient_kernels = are_used);
    }

    /// Multiplies the learning rate for one parameter.
    pub fn learning_rate_factor(&mut self, param: ParamId, factor: f64) {
        self.edit(param, |param| param.rate_factor = factor);
    }

    /// Sets one parameter's weight decay. Otherwise it is the optimizer's with two or more dimensions, and 0 with fewer.
    pub fn weight_decay(&mut self, param: ParamId, decay: f64) {
        self.edit(param, |param| param.weight_decay = Some(decay));
    }

    /// Makes every visit of `unit` open `other` too, as a head does with the embedding that it is tied to.
    pub fn opens(&mut self, unit: UnitId, other: UnitId) {
        self.check_unit(other);
        self.edit_unit(unit, |unit| unit.opens.push(other));
    }

    /// Says that the unit's backward visit reads no weights, as with an embedding. That saves a gather.
    pub fn backward_without_weights(&mut self, unit: UnitId) {
        self.edit_unit(unit, |unit| unit.backward_without_weights = true);
    }

    /// Leaves the unit's backward visit out of the default route, and so its gather. This suits frozen units that come
    /// before all trained ones.
    pub fn forward_only(&mut self, unit: UnitId) {
        self.edit_unit(unit, |unit| unit.forward_only = true);
    }

    /// Declares a collective that a visit runs, which lets all of the unit's visits use that [axis](crate::Unit::group).
    /// `len` counts the elements of its larger buffer, twice for an all-reduce. The plan takes its traffic from that, and
    /// the peer transport its buffers.
    ///
    /// Ranks that work on one micro-batch may skip such a visit together. None may skip one along the expert axis,
    /// unless it has [something to do instead](crate::Fsdp::when_idle).
    pub fn collective(&mut self, visit: Visit, axis: MeshAxis, element: Element, len: usize) {
        self.edit_unit(visit.unit(), |unit| unit.collectives.push(DeclaredCollective { visit, axis, element, len }));
    }

    /// Short for a [`collective`](Self::collective) along the expert axis whose traffic the plan does not count.
    pub fn communicates(&mut self, unit: UnitId) {
        self.collective(Visit::Forward(unit), MeshAxis::Expert, Element::Compute, 0);
    }

    /// Adds a buffer to the memory plan. It starts as zeros, and only the caller writes it.
    pub fn activation(&mut self, name: impl Into<String>, element: Element, rows: usize, cols: usize) -> ActivationId {
        let id = ActivationId(self.activations.len(), Tag::new());
        self.activations.push(ActivationSpec {
            id,
            name: name.into(),
            element,
            rows,
            cols,
            visits: None,
            lifetime: Lifetime::Always,
        });
        id
    }

    /// Adds a buffer that only these `visits` touch: the forward ones write it, and the backward ones use it up. So it
    /// can be [offloaded](crate::Offload::Activations) in between, and then holds anything before and after.
    pub fn saved_activation(
        &mut self,
        name: impl Into<String>,
        element: Element,
        rows: usize,
        cols: usize,
        visits: &[Visit],
    ) -> ActivationId {
        for visit in visits {
            self.check_unit(visit.unit());
        }
        let id = self.activation(name, element, rows, cols);
        self.activations[id.0].visits = Some(visits.to_vec());
        id
    }

    pub(crate) fn generates(&self) -> bool {
        self.activations.iter().any(|activation| activation.lifetime == Lifetime::Generation)
    }

    /// Sets the visits of a micro-batch. A unit may come any number of times, and a micro-batch may skip any visit.
    ///
    /// A call of `forward` or `backward` goes to the next such visit. An evaluation has only the forward visits.
    pub fn route(&mut self, visits: impl IntoIterator<Item = Visit>) {
        let visits: Vec<_> = visits.into_iter().collect();
        for visit in &visits {
            self.check_unit(visit.unit());
        }
        self.route = Some(visits);
    }

    /// All parameters, in the order of their declaration.
    pub fn params(&self) -> impl ExactSizeIterator<Item = &ParamSpec> {
        self.params.iter()
    }

    pub(crate) fn visits(&self) -> Vec<Visit> {
        let forward = self.units.iter().map(|unit| Visit::Forward(unit.id));
        let backward = self.units.iter().rev().filter(|unit| !unit.forward_only).map(|unit| Visit::Backward(unit.id));
        self.route.clone().unwrap_or_else(|| forward.chain(backward).collect())
    }

    /// The indices of the parameters that an id stands for.
    pub(crate) fn members(&self, param: ParamId) -> Result<&[usize]> {
        let found = match param.0 {
            Handle::Single(index) => self.params.get(index).map(|own| (own.id, std::slice::from_ref(&own.index))),
            Handle::Stack(index) => self.stacks.get(index).map(|own| (own.id, &own.members[..])),
        };
        found.filter(|(id, _)| *id == param).map(|(_, members)| members).ok_or_else(|| foreign(param))
    }

    pub(crate) fn unit_spec(&self, id: UnitId) -> Result<&UnitSpec> {
        self.units.get(id.0).filter(|unit| unit.id == id).ok_or_else(|| foreign(id))
    }

    pub(crate) fn activation_spec(&self, id: ActivationId) -> Result<&ActivationSpec> {
        self.activations.get(id.0).filter(|activation| activation.id == id).ok_or_else(|| foreign(id))
    }

    pub(crate) fn describe(&self, visit: Visit) -> String {
        let name = self.unit_spec(visit.unit()).map_or("a unit of another model", |unit| &unit.name);
        match visit {
            Visit::Forward(_) => format!("the forward visit of {name}"),
            Visit::Backward(_) => format!("the backward visit of {name}"),
        }
    }

    fn edit(&mut self, param: ParamId, mut change: impl FnMut(&mut ParamSpec)) {
        match self.members(param).map(<[usize]>::to_vec) {
            Ok(members) => {
                for index in members {
                    change(&mut self.params[index]);
                }
            }
            Err(error) => _ = self.mistake.get_or_insert(error),
        }
    }

    /// Notes the mistake if it is another spec's.
    fn check_unit(&mut self, unit: UnitId) {
        self.edit_unit(unit, |_| ());
    }

    fn edit_unit(&mut self, unit: UnitId, change: impl FnOnce(&mut UnitSpec)) {
        match self.unit_spec(unit) {
            Ok(_) => change(&mut self.units[unit.0]),
            Err(error) => _ = self.mistake.get_or_insert(error),
        }
    }
}
