"""Making the model say something else: by a concept, by channels, or by a transplant."""
