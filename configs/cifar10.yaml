# The best recipe here for a short run on small images: two views, a whitened stem, AdamW.
epochs: 18
ir_epochs: 14
batch_size: 256
image: {size: 32, crop_fraction: 1.0}
augment: {size: 20, min_area: 0.3, jitter: 0.8, hue: 0.1}
model: {backbone: small-whitened, widths: [48, 96, 192], head: mlp, hidden: 512}
second_view: {enabled: true, temperature: 0.2}
la: {k: 512, temperature: 0.07}
clustering: {num_clusters: 3000, repeats: 2, iterations: 8}
optimizer: {kind: adamw, lr: 4e-3, weight_decay: 0.05}
schedule: {kind: cosine, ramp_epochs: 0.5}
monitor: {images: 2000}
