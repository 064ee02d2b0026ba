"""Matrix products, on weights that are kept as floats or quantized."""
