"""The samplers that both engines share, on tensors with a row for each sequence."""
