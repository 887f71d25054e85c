"""Factories for the remedy handlers that most decoders share, parameterized by module and config names.

Padding is exact because the output projection has zero columns for every added head or channel.
"""
