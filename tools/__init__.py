"""What is done to a bundle: measuring it, comparing it and diagnosing it. Serving needs none of this."""
