//! The tensor-parallel, context-parallel and expert-parallel sizes that a job could have.

use flatshard_models::Config;

use crate::Job;

const TENSOR_SIZE: &str = "--tensor-model-parallel-size";
pub(crate) const EXPERT_SIZE: &str = "--expert-model-parallel-size";
const CONTEXT_SIZE: &str = "--context-parallel-size";

/// The most ranks on one micro-batch that are tried although they do not divide the heads.
const MOST_UNEVEN_RANKS: usize = 64;

/// The job with each pair of sizes that wastes no head, or has a power of two for its context, whatever its number of ranks.
/// The smallest products come first.
pub(crate) fn meshes(job: &Job) -> Vec<Job> {
    let heads = job.config.heads();
    let mut meshes = Vec::new();
    for tensor in (1..=heads).filter(|&tensor| heads.is_multiple_of(tensor)) {
        let is_even = |context: usize| (heads / tensor).is_multiple_of(context);
        let is_usual = |context: usize| context.is_power_of_two() && tensor * context <= MOST_UNEVEN_RANKS;
        for context in (1..=heads.max(MOST_UNEVEN_RANKS)).filter(|&context| is_even(context) || is_usual(context)) {
            let mut mesh = job.clone();
            mesh.settings.engine.tensor_model_parallel_size = tensor;
            mesh.settings.engine.context_parallel_size = context;
            meshes.push(mesh);
        }
    }
    meshes.sort_by_key(|mesh| mesh.settings.engine.model_parallel_size());
    meshes
}

/// The most groups that a replica of so many `ranks` can share a model's experts among.
pub(crate) fn most_expert_groups(config: &Config, ranks: usize) -> usize {
    let experts = config.experts().map_or(1, |experts| experts.num_experts);
    (1..=ranks.min(experts)).rfind(|&size| experts.is_multiple_of(size) && ranks.is_multiple_of(size)).unwrap_or(1)
}

/// Each parallel size of `job` that is above 1, with its flag.
pub(crate) fn parallel_sizes(job: &Job) -> impl Iterator<Item = (&'static str, usize)> {
    let engine = &job.settings.engine;
    let sizes = [
        (TENSOR_SIZE, engine.tensor_model_parallel_size),
        (CONTEXT_SIZE, engine.context_parallel_size),
        (EXPERT_SIZE, engine.expert_model_parallel_size),
    ];
    sizes.into_iter().filter(|&(_, size)| size > 1)
}

/// The tensor-parallel and context-parallel sizes of `job` that `other` does not have, each with its flag.
pub(crate) fn changed_sizes(job: &Job, other: &Job) -> Vec<(&'static str, usize)> {
    let ours = &job.settings.engine;
    let theirs = &other.settings.engine;
    let mut changed = Vec::new();
    if ours.tensor_model_parallel_size != theirs.tensor_model_parallel_size {
        changed.push((TENSOR_SIZE, ours.tensor_model_parallel_size));
    }
    if ours.context_parallel_size != theirs.context_parallel_size {
        changed.push((CONTEXT_SIZE, ours.context_parallel_size));
    }
    changed
}

/// Such as "data 2 x context 1 x tensor 4".
pub fn describe_mesh(job: &Job) -> String {
    let engine = &job.settings.engine;
    let data = job.data_parallel_size();
    let mesh = format!(
        "data {data} x context {} x tensor {}",
        engine.context_parallel_size, engine.tensor_model_parallel_size
    );
    match engine.expert_model_parallel_size {
        1 => mesh,
        groups => format!("{mesh}, with experts in {groups} groups"),
    }
}
