# The pre-activation ResNet that the paper trained. It exports to timm, not to torchvision.
base: imagenet-resnet18
model: {backbone: resnet18-preact}
