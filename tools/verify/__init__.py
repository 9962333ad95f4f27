"""`specdec verify`: a bundle against transformers, on the user's text."""

import specdec.export  # noqa: F401 (without the extra, this raises the error that names it)
