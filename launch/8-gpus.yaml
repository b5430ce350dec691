# One node of 8 GPUs, which suits the paper's batch of 128.
# partition: gpu
# account: my-lab
# constraint: a100
# setup: [module load cuda]
nodes: 1
tasks_per_node: 8
gpus_per_node: 8
cpus_per_task: 10
mem_gb: 256
timeout_min: 1440
evaluation: {tasks_per_node: 2, gpus_per_node: 2, mem_gb: 96}
