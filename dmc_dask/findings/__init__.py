"""What a paper prints: checks, tables and outcomes, as sums at the sites and a finishing step."""
