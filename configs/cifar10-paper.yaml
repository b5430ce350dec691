# The paper's method, scaled down: one view, a linear head, IR and then LA alone, SGD with two drops.
# The warm-up is long because LA only sharpens what the features already group.
epochs: 20
ir_epochs: 14
batch_size: 128
image: {size: 32, crop_fraction: 1.0}
augment: {size: 24}
model: {backbone: small, widths: [48, 96, 192], head: linear}
la: {k: 512}
clustering: {num_clusters: 2500, repeats: 3}
schedule: {kind: step, milestones: [16, 19]}
monitor: {images: 2000}
