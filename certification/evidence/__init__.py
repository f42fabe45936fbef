"""The sources of evidence. Each is a module that is named as in `spar.settings.SOURCES`."""
