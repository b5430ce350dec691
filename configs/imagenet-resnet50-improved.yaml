# NOT YET RUN at this scale. `cifar10`'s method on ImageNet, for 8 to 32 GPUs. Four views of 128 px cost about
# 1.3 times one of 224. The MLP head and the higher τ did not win in short runs, but are published to pay in long ones.
epochs: 200
ir_epochs: 40
batch_size: 1024
image: {size: 176}
augment: {size: 128, min_area: 0.14, jitter: 0.8, hue: 0.1}
model: {backbone: resnet50, head: mlp, hidden: 2048, dim: 128}
second_view: {enabled: true, views: 4, temperature: 0.2}
bank: {mix: 0.8}
la: {loss: neighbours, views: all, k: 8192, search_share: 0.0625, temperature: 0.15}
clustering: {sizes: [50, 200, 800], repeats: 2, backend: sharded, warm_start: true}
optimizer: {kind: muon, lr: 0.01, weight_decay: 0.02}
schedule: {kind: linear, ramp_epochs: 2}
checkpoint: {every_steps: 500}
