# The architecture that this checkpoint has.
pretrained: null  # a hub id, a Hugging Face folder, a run folder or a checkpoint folder
