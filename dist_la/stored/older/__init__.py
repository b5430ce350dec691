"""Convert what older formats hold, on loading, so that no other module has to know them."""
