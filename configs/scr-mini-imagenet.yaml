# 10 tasks of 10 classes, at 84 px.
base: scr-cifar100
image: {size: 84}
