# submitit's local executor: two ranks on this machine, in the background.
executor: local
tasks_per_node: 2
timeout_min: 10080
evaluation: {tasks_per_node: 1}
