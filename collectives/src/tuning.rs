//! The variables through which NCCL and CUDA take their settings.
//!
//! flatshard's launcher sets them for its ranks. Under another launcher, each rank sets its own.

use flatshard_kernels::cuda;

use crate::Launcher;
use crate::environment::change::set_variables;
use crate::environment::{Kind, Variables};

/// Lets several processes of a job compute on one GPU.
pub(crate) const SHARE_GPUS: &str = "FLATSHARD_SHARE_GPUS";
pub(crate) const HOST_ID: &str = "NCCL_HOSTID";
const INTERFACE: &str = "NCCL_SOCKET_IFNAME";
const LAUNCH_ORDER: &str = "NCCL_LAUNCH_ORDER_IMPLICIT";

/// What a rank's environment needs besides what `vars` hold. A user's own setting stays.
pub(crate) fn nccl_variables(
    vars: Variables,
    rank: usize,
    one_node: bool,
    has_one_gpu: bool,
) -> Vec<(&'static str, String)> {
    let shares_gpus = vars.is_on(SHARE_GPUS) || (one_node && has_one_gpu);
    let defaults = [
        // NVLS mostly speeds up all-reduces, and its buffers take GPU memory that no plan counts.
        ("NCCL_NVLS_ENABLE", "0", true),
        // With it, a model's own collectives can run beside those of weights and gradients.
        (LAUNCH_ORDER, "1", true),
        // NCCL's sockets have no secret.
        (INTERFACE, "lo", one_node),
        ("NCCL_IB_DISABLE", "1", one_node && shares_gpus),
    ];
    let needed = defaults.into_iter().filter(|&(name, _, applies)| applies && vars.text(name).is_none());
    let mut variables: Vec<_> = needed.map(|(name, value, _)| (name, value.to_owned())).collect();
    if shares_gpus {
        // NCCL refuses two ranks of one host on one GPU, so each poses as a host, and they talk over sockets.
        variables.push((HOST_ID, format!("flatshard-rank-{rank}")));
        variables.push((SHARE_GPUS, "1".into()));
    }
    variables
}

/// Does for a rank of another launcher what flatshard's own does for its ranks.
pub(crate) fn prepare_rank(launcher: &Launcher) {
    let vars = Variables::PROCESS;
    // Asking the driver would start it, also for a job on the CPU. Slurm may show each task only its own GPU's file.
    let has_one_gpu = launcher.kind != Kind::Slurm && cuda::gpu_files() == 1;
    set_variables(&nccl_variables(vars, launcher.rank, !launcher.spans_nodes(vars), has_one_gpu));
}

pub(crate) fn asks_for_launch_order() -> bool {
    Variables::PROCESS.text(LAUNCH_ORDER).as_deref() == Some("1")
}

pub(crate) fn warn_of_one_chain() {
    tracing::warn!(
        "the model's collectives take turns with those of weights and gradients, which is slower: use NCCL 2.26 or later, \
         and set {LAUNCH_ORDER}=1"
    );
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(given: &[&str], one_node: bool, has_one_gpu: bool) -> Vec<&'static str> {
        let value = |name: &str| given.contains(&name).then(|| "1".to_owned());
        nccl_variables(Variables(&value), 3, one_node, has_one_gpu).into_iter().map(|(name, _)| name).collect()
    }

    #[test]
    fn one_node_keeps_nccl_on_loopback_and_a_users_own_settings_stay() {
        assert_eq!(names(&[], true, false), ["NCCL_NVLS_ENABLE", LAUNCH_ORDER, INTERFACE]);
        assert_eq!(names(&[], false, false), ["NCCL_NVLS_ENABLE", LAUNCH_ORDER]);
        assert!(names(&["NCCL_NVLS_ENABLE", LAUNCH_ORDER, INTERFACE], true, false).is_empty());
    }

    #[test]
    fn ranks_pose_as_hosts_only_on_a_jobs_single_gpu_or_when_asked_to() {
        assert!(names(&[], true, true).contains(&HOST_ID) && names(&[SHARE_GPUS], false, false).contains(&HOST_ID));
        assert!(!names(&[], false, true).contains(&HOST_ID));
    }
}
