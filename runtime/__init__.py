"""What transformers and vLLM lack for training. No method lives here."""
