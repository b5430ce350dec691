# The best recipe here for a short run on small images: three small views, Muon, and whitening at both ends.
epochs: 8
ir_epochs: 5
batch_size: 128
image: {size: 32, crop_fraction: 1.0}
augment: {size: 24, min_area: 0.3, jitter: 0.8, hue: 0.1}
model: {backbone: small-whitened, widths: [48, 128, 384], head: linear, whiten: 0.5, features: joined}
second_view: {enabled: true, views: 3, temperature: 0.11}
bank: {mix: 0.8}
la: {loss: neighbours, views: all, k: 8192, search_share: 0.0625, temperature: 0.15, weight: 2}
clustering: {sizes: [50, 200, 800], repeats: 2, backend: sharded, warm_start: true}
optimizer: {kind: muon, lr: 0.03, weight_decay: 0.05}
schedule: {kind: linear, ramp_epochs: 0.1}
monitor: {images: 2000}
