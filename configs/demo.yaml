# Scattered digits in about a minute. Digits have no colour, and their mirror images are other shapes.
epochs: 36
ir_epochs: 24
batch_size: 128
image: {size: 24, crop_fraction: 1.0}
augment: {min_area: 0.6, flip: 0, grey: 0, jitter: 0}
model: {backbone: small, widths: [32, 64, 128], head: mlp, hidden: 256, dim: 64}
second_view: {enabled: true, temperature: 0.5}
la: {k: 512, temperature: 0.1}
clustering: {num_clusters: 60, repeats: 3}
optimizer: {kind: adamw, lr: 4e-3, weight_decay: 0.05}
schedule: {kind: cosine, ramp_epochs: 1}
monitor: {every_epochs: 6}
