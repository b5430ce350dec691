# The paper's kNN on the set that it pre-trained on: embeddings against the saved bank.
gallery: bank
layer: embedding
