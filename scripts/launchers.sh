#!/bin/bash
# Trains a small model under real torchrun, Open MPI, MPICH and Slurm, on one node and on two, and compares every run with
# PyTorch's losses. The nodes are network namespaces of this machine, and vanish with the script, as its daemons do.
#
#   sudo apt install iproute2 openmpi-bin mpich slurmctld slurmd slurm-client munge
#   sudo PATH="$PATH" scripts/launchers.sh target/release/flatshard      # with torchrun on the PATH
set -euo pipefail
if [ $$ != 1 ]; then
    exec unshare --net --mount --uts --pid --fork --kill-child --mount-proc "$0" "$@"
fi

flatshard=$(realpath "$1")
root=$(realpath "$(dirname "$0")/..")
fixtures=$root/tests/fixtures/models
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
export HOME=$work
read -ra flags -d '' < "$fixtures/flags.txt" || true
train=("$flatshard" train --device cpu --model "$fixtures/llama" --data-path "$fixtures/tokens.npy" "${flags[@]}"
    --no-save --timeout 60 --metrics "$work/metrics.jsonl")

# This namespace is node1, and a second one is node2.
mount -t tmpfs none /run
printf '127.0.0.1 localhost\n10.77.0.1 node1\n10.77.0.2 node2\n' > hosts
mount --bind hosts /etc/hosts
hostname node1
ip netns add node2
ip link add eth1 type veth peer name eth2 netns node2
ip address add 10.77.0.1/24 dev eth1
ip -n node2 address add 10.77.0.2/24 dev eth2
for link in lo eth1; do ip link set $link up; done
for link in lo eth2; do ip -n node2 link set $link up; done
cat > node2 <<'END'
#!/bin/sh
exec nsenter --net=/run/netns/node2 unshare --uts sh -c 'hostname node2 && exec "$@"' sh "$@"
END
# What mpirun takes for ssh.
printf '#!/bin/sh\n[ "$1" != -x ] || shift\nshift\nexec %s/node2 sh -c "$*"\n' "$work" > remote-shell
chmod +x node2 remote-shell

failures=0
# report NAME COMMAND...
report() {
    local name=$1
    shift
    rm -f metrics.jsonl
    if "$@" > log 2>&1; then echo "ok      $name"; else echo "FAILED  $name" && tail -n 30 log && failures=1; fi
}

# trains RANKS COMMAND...
trains() {
    local ranks=$1
    shift
    "$@" > output 2>&1 || { cat output && return 1; }
    grep -q "^ranks: $ranks x" output || { cat output && return 1; }
    python3 "$root/scripts/same_losses.py" metrics.jsonl "$fixtures/llama/pytorch.jsonl"
}

# Runs a command on both nodes, with NODE replaced by 0 and 1.
on_both() {
    ./node2 "${@/#NODE/1}" &
    local status=0
    "${@/#NODE/0}" || status=$?
    wait $! && return $status
}

# says_once TEXT COMMAND...: the command fails, and exactly one error line is flatshard's, with this text.
says_once() {
    local text=$1
    shift
    ! "$@" > output 2>&1 && cat output && [ "$(grep -c '^error: ' output)" = 1 ] && grep -q "^error: $text" output
}

# As a rank: in a job's first attempt it trains on and on, and rank 1 is killed after the first step.
cat > doomed <<'END'
#!/bin/bash
[ "${TORCHELASTIC_RESTART_COUNT:-0}" = 0 ] || exec "$@"
if [ "${RANK:-${OMPI_COMM_WORLD_RANK:-${PMI_RANK:-$SLURM_PROCID}}}" = 1 ]; then
    (until [ -s metrics.jsonl ]; do sleep 0.1; done && kill -KILL $$) &
fi
exec "$1" train --device cpu --train-iters 100000 --metrics metrics.jsonl
END
chmod +x doomed
death='rank 1 (host node[12], pid [0-9]*) died at step'

# ends_with_launcher LAUNCHER...: after its SIGKILL, no rank is left within 5 s.
ends_with_launcher() {
    "$@" "$flatshard" train --device cpu --train-iters 100000 --metrics metrics.jsonl &
    until [ -s metrics.jsonl ]; do kill -0 $! && sleep 0.1 || return 1; done
    kill -KILL $!
    timeout 5 sh -c 'while pgrep -f "train-iters 10000[0]"; do sleep 0.1; done'
}

report "flatshard launch, two nodes" trains 4 on_both \
    "$flatshard" launch --nnodes 2 --node-rank NODE --master-addr node1 --nproc-per-node 2 "${train[@]}"
report "flatshard train, two nodes with a secret" trains 2 on_both \
    env FLATSHARD_SECRET=open-sesame "${train[@]}" --nnodes 2 --node-rank NODE --master-addr 10.77.0.1

listens_on_one_address() {
    "${train[@]}" --nnodes 2 --master-addr node1 &
    sleep 4
    ss -Hltn | tee listening
    kill $!
    [ "$(awk '{print $4}' listening)" = 10.77.0.1:29500 ]
}
report "node 0 listens on its own address alone" listens_on_one_address
report "node 0 may call itself localhost" trains 2 on_both sh -c \
    'node=$1 && shift && exec "$@" --nnodes 2 --node-rank $node --master-addr $([ $node = 0 ] && echo localhost || echo node1)' \
    sh NODE "${train[@]}"

# Ranks tell hosts apart by the kernel's boot id, so node2 is given another.
cpu_refusal() {
    echo another-machine > boot_id
    local nodes=("${train[@]}" --nnodes 2 --master-addr node1)
    ./node2 unshare --mount sh -c 'mount --bind boot_id /proc/sys/kernel/random/boot_id && exec "$@"' sh \
        "${nodes[@]}" --node-rank 1 2> /dev/null &
    says_once "CPU ranks talk through shared memory, so they need one host" "${nodes[@]}" && ! wait $!
}
report "CPU ranks on two hosts are refused" cpu_refusal

torchrun=(torchrun --no-python --nproc-per-node 2)
report "torchrun, one node" trains 2 "${torchrun[@]}" "${train[@]}"
report "torchrun --standalone, with a restart" trains 2 "${torchrun[@]}" --standalone --max-restarts 1 ./doomed "${train[@]}"
report "torchrun, a killed rank" says_once "$death" "${torchrun[@]}" ./doomed "${train[@]}"
report "torchrun, itself killed" ends_with_launcher "${torchrun[@]}"
report "torchrun, two nodes" trains 4 on_both "${torchrun[@]}" --nnodes 2 --node-rank NODE --master-addr node1 "${train[@]}"
report "torchrun, two nodes through c10d" trains 4 on_both \
    "${torchrun[@]}" --nnodes 2 --rdzv-backend c10d --rdzv-endpoint node1:29400 --rdzv-id job "${train[@]}"

# waits_for COUNT TEXT
waits_for() {
    timeout 90 sh -c 'until [ "$(cat agents agents-2 | grep -ac "$2")" -ge "$1" ]; do sleep 0.2; done' sh "$@"
}

# elastic NNODES RANKS...: the second node comes late, and then one of its ranks is killed. The job must start with each
# of these numbers of ranks in turn, and have the losses of an unbroken run.
elastic() {
    local run=("$flatshard" train --device cpu --threads 1 --model "$fixtures/llama" --data-path "$fixtures/tokens.npy"
        --seq-length 16 --train-iters 1000000 --deterministic-mode --timeout 60)
    local agent=("${torchrun[@]}" --nnodes "$1" --max-restarts 3 --rdzv-backend c10d --rdzv-endpoint node1:29401
        --rdzv-id elastic --rdzv-conf last_call_timeout=3 "${run[@]}" --save "elastic-$#" --save-interval 20
        --keep-last 2 --metrics metrics.jsonl)
    shift
    "${agent[@]}" > agents 2>&1 &
    local first=$! status=0
    sleep 15
    ./node2 "${agent[@]}" > agents-2 2>&1 &
    local second=$!
    waits_for 1 '^ranks: 4' && sleep 5 && kill -KILL "$(pgrep -P $second | head -n 1)" || status=1
    waits_for 2 '^ranks: 4' && sleep 3 && cp metrics.jsonl elastic.jsonl || status=1
    kill $first $second
    wait $first $second || true
    grep -ah '^ranks:\|^resuming\|^error' agents agents-2
    [ $status = 0 ] && [ "$(grep -ah '^ranks:' agents agents-2 | cut -d ' ' -f 2 | sort | xargs)" = "$*" ] &&
        [ "$(cat agents agents-2 | grep -ac '^resuming after step')" = $(($# - 1)) ] &&
        "${run[@]}" --no-save --exit-interval "$(wc -l < elastic.jsonl)" --metrics unbroken.jsonl > /dev/null &&
        python3 "$root/scripts/same_losses.py" elastic.jsonl unbroken.jsonl
}
report "torchrun, a late node and a killed rank" elastic 2 4 4
# Without it, torchrun's own agents wait for each other until they time out.
TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 report "torchrun, a node that joins late while the job runs" elastic 1:2 2 4 4

mpirun=(mpirun.openmpi --allow-run-as-root --oversubscribe --bind-to none --mca plm_rsh_agent "$work/remote-shell")
report "mpirun, one node" trains 3 "${mpirun[@]}" -n 3 "${train[@]}"
report "mpirun, a killed rank" says_once "$death" "${mpirun[@]}" -n 3 ./doomed "${train[@]}"
report "mpirun, itself killed" ends_with_launcher "${mpirun[@]}" -n 2
report "mpirun, two nodes" trains 4 "${mpirun[@]}" --host node1:2,node2:2 "${train[@]}"

mpich=(mpiexec.mpich -launcher ssh -launcher-exec "$work/remote-shell")
report "MPICH, one node" trains 3 "${mpich[@]}" -n 3 "${train[@]}"
report "MPICH, two nodes" trains 4 "${mpich[@]}" -hosts node1:2,node2:2 -n 4 -genv MASTER_ADDR node1 "${train[@]}"
report "MPICH, ranks dealt to two nodes in turn" trains 4 \
    "${mpich[@]}" -hosts node1,node2 -n 4 -genv MASTER_ADDR node1 "${train[@]}"

mkdir -p /run/munge state
mungekey --create --keyfile munge.key
munged --force --key-file "$work/munge.key" --log-file "$work/munge.log" --seed-file "$work/munge.seed" 2> /dev/null
export SLURM_CONF=$work/slurm.conf
cat > slurm.conf <<END
ClusterName=test
SlurmctldHost=node1
SlurmUser=root
StateSaveLocation=$work/state
SlurmdSpoolDir=$work/spool-%n
SlurmdPidFile=$work/%n.pid
SlurmctldPidFile=$work/controller.pid
ProctrackType=proctrack/linuxproc
MpiDefault=none
SlurmdParameters=config_overrides
NodeName=node[1-2] CPUs=4
PartitionName=all Nodes=ALL Default=YES
END
mkdir spool-node1 spool-node2
slurmctld
slurmd
./node2 slurmd
srun=(timeout 120 srun)
report "srun, one node" trains 3 "${srun[@]}" -N 1 -n 3 "${train[@]}"
report "srun, two nodes" trains 4 "${srun[@]}" -N 2 -n 4 "${train[@]}"
report "srun, one task a node that starts two ranks" trains 4 "${srun[@]}" -N 2 -n 2 "${train[@]}" --nproc-per-node 2
report "srun, a killed rank" says_once "$death" "${srun[@]}" -N 2 -n 2 ./doomed "${train[@]}"
report "sbatch without srun is no launcher" trains 2 timeout 120 \
    sh -c 'sbatch --wait -N 1 -n 4 -o batch.out --wrap "$0" && cat batch.out' "${train[*]@Q} --nproc-per-node 2"
exit $failures
