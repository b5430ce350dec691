# The paper's probe, on scenes. Give the lists as
# data.train=train_places205.csv::images256/ data.val=val_places205.csv::images256/
base: paper
