# NOT YET RUN at this scale. A ViT-S/16 on ImageNet, for 8 to 32 GPUs, with the views and the optimiser that
# transformers usually get. If a GPU's share of the batch does not fit, add micro_batches=2 or recompute=true.
base: imagenet-resnet50-improved
image: {size: 224}
augment: {size: 160, min_area: 0.2, saturation: 0.2, blur: 0.5, solarise: 0.1}
model: {backbone: "timm:vit_small_patch16_224", dim: 256}
second_view: {views: 2}
optimizer: {kind: adamw, lr: 0.0006, weight_decay: 0.1, max_gradient_norm: 3}
schedule: {kind: cosine, ramp_epochs: 20}
