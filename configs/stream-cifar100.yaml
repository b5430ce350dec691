# The best learner here, in 10 tasks of 10 classes: `patches` from scratch, or `means` with a pretrained `init_from`.
tasks: 10
batch_size: 10
checkpoint: {every_steps: 1000}
