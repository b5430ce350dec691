"""`dist-la report`: one page that shows what runs and classifiers have learned."""
