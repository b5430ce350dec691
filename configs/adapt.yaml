# Tune a pretrained backbone on unlabelled images. Its features already group them, so LA needs no warm-up.
# The sizes, the rate and the schedule are chosen at the start.
derive: adapt
init_from: timm:resnet18.a1_in1k
freeze_batchnorm: true
ir_epochs: 0
model: {head: linear}
augment: {min_area: 0.25, jitter: 0.8, hue: 0.1}
ir: {loss: infonce, temperature: 0.1}
la: {temperature: 0.1}
clustering: {repeats: 3, backend: sharded, warm_start: true}
optimizer: {kind: adamw, weight_decay: 0}
schedule: {kind: linear}
monitor: {images: 1000}
