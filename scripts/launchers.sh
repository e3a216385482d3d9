#!/bin/bash
# Trains a small model under real torchrun, mpirun and Slurm, on one node and on two, and compares every run with
# PyTorch's losses. The nodes are network namespaces of this machine, and vanish with the script, as its daemons do.
#
#   sudo apt install iproute2 openmpi-bin slurmctld slurmd slurm-client munge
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
printf '#!/bin/sh\nshift\nexec %s/node2 sh -c "$*"\n' "$work" > remote-shell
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
if [ "${RANK:-${OMPI_COMM_WORLD_RANK:-$SLURM_PROCID}}" = 1 ]; then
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

mpirun=(mpirun --allow-run-as-root --oversubscribe --bind-to none --mca plm_rsh_agent "$work/remote-shell")
report "mpirun, one node" trains 3 "${mpirun[@]}" -n 3 "${train[@]}"
report "mpirun, a killed rank" says_once "$death" "${mpirun[@]}" -n 3 ./doomed "${train[@]}"
report "mpirun, itself killed" ends_with_launcher "${mpirun[@]}" -n 2
report "mpirun, two nodes" trains 4 "${mpirun[@]}" --host node1:2,node2:2 "${train[@]}"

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
report "srun, a killed rank" says_once "$death" "${srun[@]}" -N 2 -n 2 ./doomed "${train[@]}"
report "sbatch without srun is no launcher" trains 2 timeout 120 \
    sh -c 'sbatch --wait -N 1 -n 4 -o batch.out --wrap "$0" && cat batch.out' "${train[*]@Q} --nproc-per-node 2"
exit $failures
