use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::nodelist::first_host;
use super::*;
use crate::rendezvous::{Endpoint, Rendezvous, Scope, Secret};

/// Reads `NAME=value` pairs.
fn read(pairs: &str) -> Result<Option<(Launcher, Rendezvous)>> {
    let find =
        |name: &str| pairs.split(' ').find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.to_owned()));
    let Some(launcher) = Launcher::read(Variables(&find))? else { return Ok(None) };
    launcher.rendezvous(Variables(&find)).map(|rendezvous| Some((launcher, rendezvous)))
}

fn direct(pairs: &str) -> (Vec<String>, Vec<u16>) {
    match read(pairs).unwrap().unwrap().1.endpoint {
        Endpoint::Direct { hosts, ports } => (hosts, ports),
        other => panic!("{other:?}"),
    }
}

const SRUN: &str = "SLURM_JOB_ID=77 SLURM_STEP_ID=0 SLURM_PROCID=5 SLURM_NTASKS=16 SLURM_STEP_NUM_TASKS=8 \
                    SLURM_LOCALID=1 SLURM_STEP_NUM_NODES=2 SLURM_STEP_NODELIST=gpu[007-008]";
const MPIRUN: &str = "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=1";
const TORCHRUN: &str =
    "RANK=1 WORLD_SIZE=2 MASTER_ADDR=node0 MASTER_PORT=29500 TORCHELASTIC_RUN_ID=id LOCAL_WORLD_SIZE=1";

#[test]
fn srun_meets_on_the_first_host_of_its_step_at_a_port_of_its_own() {
    let (launcher, rendezvous) = read(SRUN).unwrap().unwrap();
    assert_eq!((launcher.to_string(), launcher.local_rank), ("Slurm, rank 5 of 8".into(), Some(1)));
    assert!(rendezvous.scope == Scope::Network && direct(SRUN).0 == ["gpu007"]);
    assert_eq!(direct(SRUN).1, direct(&format!("SLURM_PROCID=0 {SRUN}")).1);
    assert_ne!(direct(SRUN).1, direct(&format!("SLURM_STEP_ID=1 {SRUN}")).1);
    assert_eq!(direct(&format!("MASTER_ADDR=[fd00::1] MASTER_PORT=9 {SRUN}")), (vec!["fd00::1".into()], vec![9]));
    assert_eq!(direct(&format!("SLURM_STEP_NUM_NODES=1 {SRUN}")).0, ["127.0.0.1"]);
}

#[test]
fn a_batch_script_or_a_shell_of_slurms_is_no_rank() {
    let shell = "SLURM_PROCID=0 SLURM_NTASKS=8";
    for step in ["", "SLURM_STEP_ID=4294967290", "SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=1"] {
        assert!(read(&format!("{shell} {step}")).unwrap().is_none());
    }
}

#[test]
fn the_innermost_launcher_wins() {
    let name = |inner| read(&format!("{inner} {SRUN} SLURM_JOB_NODELIST=a")).unwrap().unwrap().0.name();
    assert_eq!([name(TORCHRUN), name(MPIRUN)], ["torchrun", "Open MPI"]);
}

#[test]
fn torchruns_port_is_its_stores_when_the_agent_says_so() {
    assert_eq!(direct(&format!("{TORCHRUN} TORCHELASTIC_USE_AGENT_STORE=False")), (vec!["node0".into()], vec![29500]));
    let endpoint = read(&format!("{TORCHRUN} TORCHELASTIC_USE_AGENT_STORE=True TORCHELASTIC_RESTART_COUNT=7"));
    // The key does not hold the count of restarts, which differs between nodes.
    let expected = Endpoint::TorchStore { host: "node0".into(), port: 29500, key: "flatshard/id/2".into() };
    assert_eq!(endpoint.unwrap().unwrap().1.endpoint, expected);
}

#[test]
fn mpirun_meets_on_loopback_or_on_its_own_host() {
    assert_eq!(direct(&format!("{MPIRUN} OMPI_COMM_WORLD_LOCAL_SIZE=4")).0, ["127.0.0.1"]);
    let uri = "OMPI_MCA_orte_hnp_uri=12.0;tcp://10.0.0.1,10.1.0.1:4000;ud://1.2";
    assert_eq!(direct(&format!("{MPIRUN} OMPI_COMM_WORLD_LOCAL_SIZE=2 {uri}")).0, ["10.0.0.1", "10.1.0.1"]);
}

#[test]
fn every_kind_of_mpi_is_one_job() {
    for variables in [
        "PMI_RANK=1 PMI_SIZE=2",
        "PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2",
        "MV2_COMM_WORLD_RANK=1 MV2_COMM_WORLD_SIZE=2",
    ] {
        let (_, rendezvous) = read(&format!("{variables} MASTER_ADDR=localhost")).unwrap().unwrap();
        assert_eq!((rendezvous.rank, rendezvous.size), (1, 2));
    }
    // `srun --mpi=pmi2` sets both kinds.
    assert_eq!(read(&format!("PMI_RANK=5 PMI_SIZE=8 {SRUN}")).unwrap().unwrap().0.name(), "Slurm");
}

#[test]
fn the_network_is_used_only_if_something_names_several_nodes_and_then_with_a_secret() {
    let rendezvous = |more| read(&format!("RANK=0 WORLD_SIZE=2 MASTER_ADDR=node0 HOME=/h {more}")).unwrap().unwrap().1;
    assert_eq!(rendezvous("").scope, Scope::PresumedLoopback("node0".into()));
    assert_eq!(rendezvous("LOCAL_WORLD_SIZE=2 FLATSHARD_SECRET=s").scope, Scope::Loopback);
    for several in ["LOCAL_WORLD_SIZE=1", "NNODES=2", "PET_NNODES=2", "FLATSHARD_SECRET=s"] {
        assert_eq!(rendezvous(several).scope, Scope::Network);
    }
    let folders = vec!["/h/.cache/flatshard".into(), "/run".into()];
    assert_eq!(rendezvous("NNODES=2 FLATSHARD_SECRET_DIR=/run").secret, Secret::InFolders(folders));
}

#[test]
fn one_task_of_slurms_on_each_node_may_start_that_nodes_ranks() {
    let is_alone = |nodes| {
        read(&format!("SLURM_LOCALID=0 SLURM_STEP_NUM_NODES={nodes} {SRUN}")).unwrap().unwrap().0.is_alone_on_node()
    };
    assert_eq!([is_alone(8), is_alone(2)], [true, false]);
}

#[test]
fn values_from_a_script_saved_on_windows_read_like_clean_ones() {
    assert_eq!(
        direct("RANK=1\r WORLD_SIZE=2\r MASTER_ADDR=node0\r MASTER_PORT=7\r NNODES=2\r"),
        (vec!["node0".into()], vec![7])
    );
}

#[test]
fn a_broken_environment_is_explained() {
    for (pairs, expected) in [
        ("RANK=0", "WORLD_SIZE is not"),
        ("WORLD_SIZE=4", "RANK is not set"),
        ("RANK=-1 WORLD_SIZE=2", "RANK is \"-1\", not a whole number"),
        ("RANK=2 WORLD_SIZE=2", "ranks count from 0"),
        ("RANK=0 WORLD_SIZE=0", "1 to 1048576 ranks"),
        ("RANK=0 WORLD_SIZE=2 LOCAL_RANK=2", "LOCAL_RANK is 2"),
        ("RANK=0 WORLD_SIZE=2 LOCAL_WORLD_SIZE=3", "LOCAL_WORLD_SIZE is 3"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=65536", "1 to 65535"),
        ("PMI_RANK=1", "PMI_RANK is set, but PMI_SIZE is not"),
        ("PMI_RANK=1 PMI_SIZE=2", "the 2 ranks of PMI_RANK and PMI_SIZE cannot find each other"),
        ("PMIX_RANK=1", "set RANK=$PMIX_RANK, WORLD_SIZE"),
        (MPIRUN, "mpirun -x MASTER_ADDR=HOST"),
        (&format!("SLURM_STEP_NODELIST=gpu[1 {SRUN}"), "a bracket is not closed"),
    ] {
        let error = read(pairs).map(drop).unwrap_err().to_string();
        assert!(error.contains(expected), "{pairs}: {error}");
    }
}

/// The right-hand sides are what `scontrol show hostnames` prints first.
#[test]
fn node_lists_give_their_first_host() {
    for (list, first) in [
        ("node1", "node1"),
        ("a,b", "a"),
        ("gpu[007-010,12],login1", "gpu007"),
        ("gpu[9,10-12]", "gpu9"),
        ("rack[1-2]-node[01-16]", "rack1-node01"),
        ("ip-10-0-0-[5,7],ip-10-0-1-3", "ip-10-0-0-5"),
        ("login.example.org,n[1-2]", "login.example.org"),
    ] {
        assert_eq!(first_host(list).as_deref(), Ok(first));
    }
    for list in ["", ",", "n[]", "n[1-]", "n[a]", "n[[1]]", "n]", "n[1-2-3]", "n$(x)", "é"] {
        assert!(first_host(list).is_err(), "{list}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_text_gives_a_clean_host_name_and_a_possible_rank_or_an_error(text in r"([0-3]\n){0,3}([a-z0-9\[\],\- \n]|\PC){0,24}") {
        fuzz::fuzz_environment(&text);
    }

    #[test]
    fn a_generated_list_gives_the_host_that_it_was_made_from(
        parts in prop::collection::vec(("[a-z][a-z0-9-]{0,5}", "[0-9]{1,4}", "(-[0-9]{1,4})?(,[0-9]{1,3}){0,2}"), 1..4),
        others in r"(,[a-z]{1,4}(\[1-3\])?){0,2}",
    ) {
        let list: String = parts.iter().map(|(name, first, rest)| format!("{name}[{first}{rest}]")).collect();
        let host: String = parts.iter().map(|(name, first, _)| format!("{name}{first}")).collect();
        prop_assert_eq!(first_host(&(list + &others)), Ok(host));
    }
}
