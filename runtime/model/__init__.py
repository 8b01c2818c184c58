"""The trainer's model: loading, adapters, packing, log-probs, hardware and export."""
