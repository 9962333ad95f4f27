"""The GPU back end, and the runners that launch its graphs."""
