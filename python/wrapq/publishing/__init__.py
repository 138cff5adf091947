"""What `wrapq variants` does around the quantization: it finds, slims, checks and lays out the files."""
