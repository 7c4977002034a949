"""Vision encoders, connectors and the decoder, and the model that they make together."""
