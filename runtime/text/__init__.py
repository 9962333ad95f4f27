"""From the user's text and files to token ids, and back."""
