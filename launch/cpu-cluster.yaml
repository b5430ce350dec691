# Two nodes without GPUs.
# partition: cpu
nodes: 2
tasks_per_node: 2
cpus_per_task: 8
mem_gb: 32
timeout_min: 240
evaluation: {tasks_per_node: 1}
