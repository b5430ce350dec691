# The paper's kNN on another set: a gallery of centre-crop embeddings. Give the lists as
# data.train=train_places205.csv::images256/ data.val=val_places205.csv::images256/
gallery: images
layer: embedding
