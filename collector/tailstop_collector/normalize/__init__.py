"""What spans mean: each convention's keys, which run a span belongs to, and which spans count."""
