"""The record of a conversion, and its verdict, table, page and card."""
