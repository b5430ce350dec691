# UNTRIED. 32 images on each of 64 GPUs, with the paper's rate scaled linearly and ramped.
base: imagenet-resnet50
batch_size: 2048
optimizer: {lr: 0.48}
schedule: {ramp_epochs: 5}
# An epoch takes seconds here, so all 64 ranks share the clustering. faiss would leave 54 of them idle.
clustering: {backend: sharded, warm_start: true}
