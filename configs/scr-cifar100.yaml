# Supervised Contrastive Replay as published: 10 tasks of 10 classes. Network, rate and views are the defaults.
method: scr
tasks: 10
memory: 1000
batch_size: 10
temperature: 0.1
image: {size: 32}
