"""These are defined in sources.py."""

from specdec.runtime.text.sources import any_languages, english, source_marks, translates

__all__ = ["any_languages", "english", "source_marks", "translates"]
