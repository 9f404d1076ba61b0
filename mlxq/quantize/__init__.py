"""Pure maths on arrays: packing, scale search, error feedback, bit allocation."""
