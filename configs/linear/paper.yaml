# The paper's probe: a head on each flattened feature map, its training augmentation, one rate, ten crops.
solver: sgd
layers: [conv1, conv2, conv3, conv4, conv5]
epochs: 90
batch_size: 128
rates: [0.01]
weight_decay: 1e-4
schedule: {kind: step, milestones: [30, 60]}
crops: 10
