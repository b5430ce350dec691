"""`dist-la report`: one page that shows what runs have learned."""
