# 5 tasks of 2 classes.
base: scr-cifar100
tasks: 5
