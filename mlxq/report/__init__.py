"""What a conversion lost: statistics, evaluation, page and model card."""
