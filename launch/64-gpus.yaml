# 8 nodes of 8 GPUs, for imagenet-resnet50-64gpu.
# partition: gpu
nodes: 8
tasks_per_node: 8
gpus_per_node: 8
cpus_per_task: 10
mem_gb: 256
timeout_min: 1440
signal_delay_s: 300
evaluation: {nodes: 1}
