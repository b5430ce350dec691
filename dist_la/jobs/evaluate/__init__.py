"""`dist-la eval`: one module per protocol."""
