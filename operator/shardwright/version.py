"""The package version, in a leaf module so that any layer can import it."""

__version__ = "0.4.0"
