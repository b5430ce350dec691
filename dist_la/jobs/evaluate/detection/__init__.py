"""`dist-la eval detect`: Faster R-CNN, fine-tuned on a PASCAL VOC tree."""
