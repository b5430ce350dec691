# NOT YET RUN at this scale. `auto` on ImageNet, for 8 to 32 GPUs. Three views of 128 px cost about as much as one of
# 224. The features are the backbone's own, so that probes compare with published ones.
base: auto
epochs: 200
batch_size: 1024
image: {size: 176}
augment: {size: 128, min_area: 0.14}
model: {backbone: resnet50, features: backbone, whiten: 0}
optimizer: {weight_decay: 0.02}
checkpoint: {every_steps: 500}
monitor: {images: 10000}
