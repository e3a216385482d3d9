//! The tensor-parallel, context-parallel and expert-parallel sizes that a job could have.

use crate::Job;

pub(crate) const TENSOR_SIZE: &str = "--tensor-model-parallel-size";
pub(crate) const EXPERT_SIZE: &str = "--expert-model-parallel-size";
pub(crate) const CONTEXT_SIZE: &str = "--context-parallel-size";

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

/// The most groups that a replica of so many `ranks` can share the job's experts among.
pub(crate) fn most_expert_groups(job: &Job, ranks: usize) -> usize {
    let experts = job.config.experts().map_or(1, |experts| experts.num_experts);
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

/// The flags for those sizes of `job` that `other` does not have.
pub(crate) fn mesh_flags(job: &Job, other: &Job) -> Vec<String> {
    let sizes = |job: &Job| {
        let engine = &job.settings.engine;
        [(TENSOR_SIZE, engine.tensor_model_parallel_size), (CONTEXT_SIZE, engine.context_parallel_size)]
    };
    let changed = sizes(job).into_iter().zip(sizes(other)).filter(|(ours, theirs)| ours != theirs);
    changed.map(|((flag, size), _)| format!("{flag} {size}")).collect()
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
