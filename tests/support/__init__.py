"""What the tests share: tiny models, scripted drafters, and a stand-in for a GPU."""
