# The paper's values. The epochs of its two drops are not known, so they are ResNet-50's.
base: imagenet-resnet50
batch_size: 256
model: {backbone: vgg16}
clustering: {num_clusters: 10000, repeats: 6}
