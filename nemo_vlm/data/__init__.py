"""From users' files to packs: formats, conversations, tokens and patches, steps, packs."""
