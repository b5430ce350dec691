# The paper's values.
base: imagenet-resnet50
epochs: 160
model: {backbone: alexnet}
clustering: {num_clusters: 30000, repeats: 3}
schedule: {milestones: [119, 142]}
