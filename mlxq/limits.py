"""Limits on untrusted input, each well above what real models need."""

TEXT_FILE_BYTES = 256 * 2**20
JSON_DEPTH = 64
