# The paper's values, on torchvision's ResNet.
base: imagenet-resnet50
model: {backbone: resnet18}
schedule: {milestones: [160, 187]}
