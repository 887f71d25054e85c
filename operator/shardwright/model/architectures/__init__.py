"""Parsers that turn the config.json of each supported architecture into layer specs."""
