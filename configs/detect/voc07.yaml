# VOC 2007 trainval and test, at Faster R-CNN's usual sizes. The schedule is ours, and has not been run on VOC.
data: {train_split: trainval, val_split: test}
epochs: 28
batch_size: 16
optimizer: {lr: 0.01}
schedule: {kind: step, milestones: [19, 25], ramp_epochs: 1}
detector: {min_side: 600, max_side: 1000, anchor_sizes: [128, 256, 512], region_size: 14}
