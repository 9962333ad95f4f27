"""`specdec verify`: compare a bundle with transformers on the user's inputs."""

import specdec.export  # noqa: F401 (if the export extra is missing, this raises the error that says so)
