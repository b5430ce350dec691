# The probe of later papers: pooled features, crops and flips, one test crop.
# The best rate differs a thousandfold between encoders, so it is chosen on held-out training images.
solver: sgd
layers: [pooled]
epochs: 90
batch_size: 256
rates: [0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30]
held_out: 0.02
weight_decay: 0
schedule: {kind: cosine}
augment: {min_area: 0.08, grey: 0, jitter: 0}
crops: 1
