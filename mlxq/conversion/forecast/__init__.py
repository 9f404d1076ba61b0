"""What a conversion will take of memory, disk and time."""
