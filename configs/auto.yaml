# `cifar10`'s method, for any images. The backbone, the sizes, the loss, the clusterings, the rate and the schedule
# are chosen at the start, and printed.
derive: auto
augment: {min_area: 0.3, jitter: 0.8, hue: 0.1}
model: {widths: [48, 128, 384], head: linear, whiten: 0.4}
second_view: {enabled: true, views: 4, temperature: 0.15}
bank: {mix: 0.8}
clustering: {repeats: 2, backend: sharded, warm_start: true}
optimizer: {kind: muon, weight_decay: 0.05}
schedule: {kind: linear}
monitor: {images: 2000}
