"""Speech recognition: from audio to windows of features, and from their tokens to a transcript."""
