#!/bin/bash
# Two nodes of eight GPUs, with vLLM in each rank. From the project's root: sbatch configs/two_nodes.slurm
# Not yet run on a cluster. The project and the output folder must be on a shared file system.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=24:00:00
#SBATCH --requeue

MAIN_NODE=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MAIN_NODE

# Single quotes, so that each node fills in its own SLURM_NODEID. With --resume a requeued job continues.
# A node whose name resolves to loopback takes the interface of its default route, unless you set another.
srun --kill-on-bad-exit bash -c '
if [[ -z $GLOO_SOCKET_IFNAME && $(hostname -i) =~ ^(127\.|::1|$) ]]; then
    export GLOO_SOCKET_IFNAME=$(ip route show default | grep -oP -m 1 "dev \K\S+")
fi
exec .venv/bin/accelerate launch --config_file configs/accelerate/two_nodes.yaml \
    --num_machines "$SLURM_NNODES" --num_processes $((8 * SLURM_NNODES)) \
    --machine_rank "$SLURM_NODEID" --main_process_ip "$MAIN_NODE" \
    grpo_multistep.py --config configs/grpo_multistep/gsm8k.yaml --output-dir "runs/gsm8k-$SLURM_JOB_ID" --resume'
