# The paper's values, on torchvision's ResNet. A batch of 128 suits up to 8 GPUs.
# The warm-up uses InfoNCE, which learns faster than the paper's NCE (ir.loss=nce).
epochs: 200
ir_epochs: 10
batch_size: 128
model: {backbone: resnet50, head: linear, dim: 128}
bank: {mix: 0.5}
ir: {loss: infonce, negatives: 4096, temperature: 0.07}
la: {k: 4096, temperature: 0.07}
clustering: {num_clusters: 30000, repeats: 10, iterations: 20}
optimizer: {kind: sgd, lr: 0.03, momentum: 0.9, weight_decay: 1e-4}
schedule: {kind: step, milestones: [152, 189], factor: 0.1}
