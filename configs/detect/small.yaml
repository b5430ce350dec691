# A few hundred images on a CPU: small images, few regions, and each pooled to 4 × 4.
epochs: 5
batch_size: 2
optimizer: {lr: 0.01}
schedule: {kind: cosine, ramp_epochs: 0.3}
detector:
  min_side: 240
  max_side: 400
  anchor_sizes: [16, 32, 64, 96]
  region_size: 4
  regions_per_image: 48
  proposals: 100
