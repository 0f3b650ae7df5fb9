"""Any other causal model, through `transformers`."""
