# The pre-activation ResNet that the paper trained. It exports to timm, not to torchvision.
base: imagenet-resnet50
model: {backbone: resnet50-preact}
